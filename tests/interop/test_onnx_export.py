"""onnxruntime gives what the estimator gives, from the raw columns."""

import json
import sys
from dataclasses import replace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from inside import blocks_of, model_of, table_of
from numpy.testing import assert_allclose, assert_array_equal
from onnx_runs import run_onnx, session_of
from sample_tasks import KINDS, task
from samples import TASKS, estimator_for, fitted, mixed_frame, numbers
from scipy import sparse
from sklearn.exceptions import NotFittedError

from gbtrees import GBTreesClassifier, GBTreesRegressor
from gbtrees.features.block import NewFeatures
from gbtrees.features.bucketizer import Bucketizer
from gbtrees.features.kinds.arithmetic import Arithmetic
from gbtrees.features.kinds.calendar import PART_NAMES, CalendarParts
from gbtrees.features.kinds.statistic import Statistics
from gbtrees.interop.export.onnx.export import GraphExpressions
from gbtrees.interop.export.onnx.graph import Graph
from gbtrees.interop.export.onnx.inputs import input_names, read_columns
from gbtrees.ops import features as kinds
from gbtrees.ops.trees.ensemble import FEATURE, HIGH, LOW


def assert_agrees(model, X, threads=1):
    outputs = run_onnx(model.to_onnx(), X, threads)
    if isinstance(model, GBTreesClassifier):
        assert_array_equal(outputs[0], model.predict(X))
        assert_allclose(outputs[1], model.predict_proba(X), rtol=1e-12)
    else:
        assert_array_equal(outputs[0], model.predict(X)[:, None], strict=True)


def by_level(column, seed=0):
    """A target that tells every level, and the blanks, from all others."""
    codes = pd.factorize(column, use_na_sentinel=False)[0]
    return np.random.default_rng(seed).permutation(codes.max() + 1)[codes].astype(float)


@pytest.mark.parametrize("task", TASKS)
def test_default_model_agrees_on_a_raw_frame_with_unseen_levels_and_new_blanks(task):
    model = fitted(task, *mixed_frame(), preset="auto", n_estimators=60)
    X = mixed_frame(300, seed=1)[0].astype({"shop": object, "noise": float})
    X.loc[::7, ["town", "shop", "plan"]] = "new"
    X.loc[::11, ["shop", "plan", "noise"]] = None
    assert_agrees(model, X)
    assert_agrees(model, X[:1])


@pytest.mark.parametrize("kind", KINDS)
def test_every_loss_ends_in_its_own_link_after_any_offset(kind):
    model, X, y, more = task(kind)
    model.fit(X, y, **more)
    width = 1 if kind == "quantiles" else len(model_of(model).link.base)
    offset = np.random.default_rng(0).normal(size=(len(X), width))
    outputs = run_onnx(model.to_onnx(offset=True), X, offset=offset)
    methods = [model.predict, *([model.predict_proba] if len(outputs) > 1 else [])]
    for found, method in zip(outputs, methods, strict=True):
        expected = method(X, offset=offset.squeeze())
        assert_allclose(found.reshape(expected.shape) * 1.0, expected * 1.0, rtol=1e-12)


def test_a_model_agrees_after_learning_new_levels_and_after_compression():
    X, y = mixed_frame()
    model = fitted("regression", X, y, preset="auto", n_estimators=20)
    later = X[:100].assign(town="aden", shop="a")
    both = pd.concat([X, later])
    assert_agrees(model.partial_fit(later, y[:100] + 3, n_new_trees=2), both)
    assert_agrees(model.compress(X, y, size=0.2), both)


@pytest.mark.parametrize(("scale", "shift"), [(1e-300, 3e-300), (1e300, 0), (1 + 1e-9, 1e-3)])
def test_a_target_of_any_scale_agrees_to_the_bit(scale, shift):
    X, y = numbers()
    assert_agrees(fitted("regression", X, (y - y.mean()) / y.std() * scale + shift), X)


def test_quantiles_that_cross_are_sorted():
    model, X, y, _ = task("quantiles", n_estimators=30, learning_rate=0.5)
    model.set_params(quantile=[0.49, 0.5, 0.51]).fit(X, y)
    assert (np.diff(model_of(model).raw(table_of(model, X))) < 0).any()
    assert_array_equal(run_onnx(model.to_onnx(), X)[0], model.predict(X))


@pytest.mark.parametrize("threads", [1, 3])
def test_many_trees_add_up_to_the_same_bits_on_any_number_of_threads(threads):
    X, y = numbers(300, missing=0.1)
    assert_agrees(fitted("regression", X, np.exp(y), n_estimators=400, max_depth=3), X, threads)


@pytest.mark.parametrize("task", ["regression", "multiclass"])
def test_ridge_scores_agree(task):
    X = numbers(900, 10, missing=0.02)[0]
    model = fitted(task, X[:600], np.nansum(X[:600], axis=1), preset="auto")
    inside = model_of(model)
    tested = inside.trees.nodes[:, FEATURE]
    assert tested.max() >= inside.features.n_direct
    assert_agrees(model, X[600:])


def test_every_kind_of_feature_has_the_kernels_value():
    rng = np.random.default_rng(0)
    odd = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e308, 5e-324, 1 / 3, -7.0]
    X = pd.DataFrame({name: rng.choice(odd, 2000) for name in "ab"})
    X["when"] = rng.integers(-2 * 10**10, 2 * 10**10, 2000).astype("M8[s]")
    X.loc[:4, "when"] = np.array(["2000-02-29", "1900-03-01", "2400-02-29", "1969", "NaT"], "M8[s]")
    for name, n_levels in {"c": 3, "d": 9, "e": 20}.items():
        X[name] = rng.choice([None, *(f"l{i}" for i in range(n_levels))], 2000)
    model = fitted("regression", X[:150], rng.normal(size=150))
    features, last = model_of(model).features, blocks_of(model_of(model).features, Statistics)[-1]
    keys = np.unique(rng.integers(0, 4 * 10 * 21, 400))
    statistics = rng.random((2, len(keys) + 1), np.float32)
    combined = replace(last, columns=(3, 4, 5), keys=keys, statistics=statistics)
    parts = CalendarParts.of([(2, part) for part in PART_NAMES])
    more = [Arithmetic.of_pairs(features.schema, [(0, 1)]), parts, combined]
    features = features.extended(NewFeatures(x, [np.empty(0)] * len(x)) for x in more)
    kinds_used = {"values", "indicators", "statistics", "groups", "calendar", "arithmetic"}
    assert {block.kind for block in features.blocks} == kinds_used
    X.loc[::13, "d"] = X.loc[::17, "c"] = "new"

    graph, wanted = Graph(input_names(features.schema)), Bucketizer(features).wanted
    ops = GraphExpressions(features.schema, read_columns(graph, features.schema))
    inputs = ops.express_features(features, wanted)
    graph.output("values", inputs.values.take(inputs.places, axis=1), [len(features)])
    expected = np.empty((len(features), len(X)))
    kinds.compute_features(
        features.formulas, wanted, table_of(model, X).block(slice(None)), expected
    )
    assert_array_equal(run_onnx(graph.finish("features", {}), X)[0], expected.T)


def test_several_ensembles_in_one_graph_each_keep_their_own_features():
    X, y = mixed_frame()
    first = fitted("regression", X, y, preset="auto")
    second = model_of(fitted("regression", X, -y, max_bins=7))
    second = replace(second, features=replace(second.features, schema=model_of(first).schema))
    graph = Graph(input_names(second.schema))
    ops = GraphExpressions(second.schema, read_columns(graph, second.schema))
    graph.output("logits", ops.concatenate([ops.logits(model_of(first)), ops.logits(second)]), [2])
    table = table_of(first, X)
    expected = [ensemble.predictor.logits(table, 1) for ensemble in (model_of(first), second)]
    assert_allclose(run_onnx(graph.finish("two", {}), X)[0], np.hstack(expected), atol=1e-6)


def test_values_on_and_beside_an_edge_go_the_same_way():
    x = 1e9 + np.arange(200) * 1e-3  # one float32
    model = fitted("regression", x[:, None], np.sin(np.arange(200)), n_estimators=40)
    edges = model_of(model).features.edges
    probes = [edges, np.nextafter(edges, np.inf), np.nextafter(edges, 0), [np.inf, -np.inf, np.nan]]
    assert_agrees(model, np.concatenate(probes)[:, None])


@pytest.mark.parametrize("high", ["first", "last"])
def test_a_split_of_missing_from_present_values_holds_for_infinities(high):
    x = np.tile([np.nan, -np.inf, 1, 2, np.inf], 40)[:, None]
    model = fitted("regression", x, np.isnan(x[:, 0]) * 1.0, max_depth=1)
    inside = model_of(model)
    roots = inside.trees.starts[:-1]
    last = inside.features.n_buckets[0] - 1
    inside.trees.nodes[roots, LOW : HIGH + 1] = (0, 0) if high == "first" else (1, last)
    vars(inside).pop("predictor")  # of the trees as they were
    assert len(set(model.predict(x))) == 2
    assert_agrees(model, x)


@pytest.mark.parametrize(
    "values",
    [
        pd.Series(["?", "None", "blå", "東京", "nan ", np.nan], dtype="str"),
        pd.Series(["a", "b", None], dtype="string"),
        pd.Series([3, 10, -1], dtype="category"),
        pd.Series([3.0, 0.1, 1e20, None], dtype="category"),
        pd.Series([True, False], dtype="category"),
        pd.Series([True, False, None], dtype="boolean"),
        pd.Series([1, 2, None], dtype="Int8"),
        pd.Series([2**62, 2**62 + 1, 2**62 + 2, 2**62 + 3, -(2**63) + 1, None], dtype="Int64"),
        pd.Series(pd.to_timedelta([1, 2, 3, -5, None], unit="ns")),
        pd.Series(pd.date_range("2024-03-31", periods=5, freq="h", tz="Europe/Oslo")),
    ],
    ids=lambda values: str(values.dtype),
)
def test_each_type_of_column_is_told_apart_as_in_predict(values):
    X = pd.concat([values] * 30, ignore_index=True).to_frame("value")
    model = fitted("regression", X, by_level(X["value"]))
    assert len(set(model.predict(X))) == len(values)
    assert_agrees(model, X)


def test_a_time_half_way_between_two_others_goes_the_same_way():
    X = pd.DataFrame({"when": pd.date_range("2024-01-01", periods=400, freq="ms")})
    assert_agrees(fitted("regression", X[::2], np.sin(np.arange(200)), n_estimators=40), X)


@pytest.mark.parametrize("levels", [["a", "b"], ["", "nan", "None", "<NA>", "NaT", "<missing>"]])
def test_an_input_names_the_text_for_a_missing_level(levels):
    X = pd.DataFrame({"text": [*levels, None] * 30})
    model = fitted("regression", X, by_level(X["text"]))
    proto = model.to_onnx()
    blank = proto.graph.input[0].doc_string.split('"')[1]
    assert_array_equal(run_onnx(proto, X.fillna(blank))[0][:, 0], model.predict(X))


def test_no_root_has_sides_of_one_number_which_older_runtimes_misread():
    X = pd.DataFrame({"text": ["a", "b", None] * 30})
    for y in (by_level(X["text"]), np.ones(90)):
        graph = fitted("regression", X, y).to_onnx().graph
        (node,) = (node for node in graph.node if node.op_type == "TreeEnsemble")
        lists = {attribute.name: np.array(attribute.ints) for attribute in node.attribute}
        assert (lists["nodes_truenodeids"] != lists["nodes_falsenodeids"])[
            lists["tree_roots"]
        ].all()


def test_inputs_are_the_columns_by_name_even_if_unused_or_named_like_an_output():
    X, y = mixed_frame()
    X = X.set_axis(["label", "t0", "probabilities", "a b/ü", "offset", "t1"], axis=1).assign(one=1)
    model = fitted("binary", X, y)
    session = session_of(model.to_onnx(offset=True))
    assert [(i.name, i.shape) for i in session.get_inputs()] == [
        (name, ["N", 1]) for name in [*X, "offset_"]
    ]
    assert [output.name for output in session.get_outputs()] == ["label_", "probabilities_"]
    assert_agrees(model, X)


def test_a_matrix_model_takes_one_matrix_with_categories_as_numbers():
    X, y = numbers(missing=0.05)
    X[:, 0], X[:, 2] = np.round(X[:, 0] * 3) / 2, np.sign(X[:, 2])
    model = fitted("regression", X, y, categorical_features=[0, 2])
    assert [i.shape for i in session_of(model.to_onnx()).get_inputs()] == [["N", 5]]
    X[::9, 0] = X[::8, 2] = 77
    assert_agrees(model, X)


def test_a_sparse_model_takes_the_dense_matrix():
    X = sparse.random_array((400, 60), density=0.05, random_state=0).tocsr()
    model = fitted("regression", X, X @ np.arange(60))
    assert_array_equal(run_onnx(model.to_onnx(), X.toarray())[0][:, 0], model.predict(X))


def test_unnamed_columns_with_text_are_separate_inputs():
    X, y = mixed_frame()
    model = fitted("regression", X.set_axis(range(6), axis=1), y)
    assert_agrees(model, X.set_axis([f"x{j}" for j in range(6)], axis=1))


@pytest.mark.parametrize(
    "classes",
    [
        np.array(["no", "sí"]),
        np.array([False, True]),
        np.array([-1, 5, 7], np.int8),
        np.array([1, 2], np.uint16),
        np.array([1.0, 2.0]),
        np.array([1, 2], object),
    ],
    ids=lambda classes: str(classes.dtype),
)
def test_labels_keep_their_values(classes):
    X, y = numbers()
    model = estimator_for("binary").fit(X, classes[np.digitize(y, [0, 1][: len(classes) - 1])])
    assert_agrees(model, X)
    assert json.loads(model.to_onnx().metadata_props[0].value) == classes.tolist()


def test_a_model_without_splits_gives_its_constant():
    X = numbers(50)[0]
    assert_agrees(fitted("regression", X, np.full(50, 2.5)), X)


@pytest.mark.parametrize("task", TASKS)
def test_an_empty_batch_gives_empty_outputs(task):
    X, y = mixed_frame()
    assert {len(output) for output in run_onnx(fitted(task, X, y).to_onnx(), X[:0])} == {0}


def test_what_cannot_be_exported_is_explained(monkeypatch):
    with pytest.raises(NotFittedError):
        GBTreesRegressor().to_onnx()
    X, y = mixed_frame()
    with pytest.raises(ValueError, match="Column 1 has an empty name"):
        fitted("regression", X.rename(columns={"town": ""}), y).to_onnx()
    model = fitted("regression", X, y)
    with pytest.raises(ValueError, match="offset"):
        model.to_onnx(offset=y)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match='"onnx" extra'):
        model.to_onnx()


def test_one_long_text_does_not_widen_the_other_rows():
    X = pd.DataFrame({"note": [f"a {'fine' if i % 2 else 'poor'} visit {i}" for i in range(300)]})
    model = fitted("regression", X, np.arange(300) % 2, text_features=["note"])
    X.loc[7, "note"] = "fine 1 " * 1000
    assert_agrees(model, X)
    proto = model.to_onnx()
    for node in proto.graph.node:
        if node.op_type == "Tokenizer":
            proto.graph.output.add(name=node.output[0])
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    tokens = session.run(None, {"note": X.to_numpy(object)})[1:]
    assert sum(part.size for part in tokens) < 3 * X["note"].str.len().sum()
