"""What a notebook shows: a model's HTML, and the progress of a fit."""

import pickle
import sys
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
import sklearn
from inside import adopt, model_of
from samples import estimator_for, fitted, mixed_frame

X, Y = mixed_frame()


class Page(HTMLParser):
    def __init__(self, model):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(model._repr_mimebundle_()["text/html"])

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def test_the_view_shows_the_task_parameters_curve_and_top_columns():
    model = fitted("binary", X, Y, early_stopping=True, n_estimators=200, n_iter_no_change=3)
    page = Page(model)
    assert "2 classes" in page.text
    assert f"Stopped at round {model.n_iter_}" in page.text
    assert f"income{model.importances()['income']:.1%}" in page.text
    assert "learning_rate0.1" in page.text
    assert all(name in page.text for name in model.params_)
    assert page.tags.count("polyline") == 2
    assert "Warnings" not in page.text


def test_names_and_labels_are_escaped():
    tag, quote = "<img src=x>", '"onload="x'
    rows = pd.DataFrame({tag: Y, quote: 1})
    page = Page(estimator_for("binary").fit(rows, np.where(Y > 2, "<script>", "<iframe>")))
    assert not {"img", "script", "iframe"} & set(page.tags)
    assert not {"src", "onload"} & page.attributes
    assert tag in page.text
    assert quote in page.text


def test_names_of_settings_in_a_model_file_are_escaped():
    model = fitted("regression", X, Y, n_estimators=1)
    adopt(
        model,
        replace(model_of(model), task=model_of(model).task._replace(settings={"<script>": 1})),
    )
    assert "script" not in Page(pickle.loads(pickle.dumps(model))).tags


@pytest.mark.parametrize("preset", ["plain", "auto"])
@pytest.mark.parametrize("n_rows", [120, 3000])
def test_ids_and_constants_are_warned_of_even_after_a_round_trip(n_rows, preset):
    rng = np.random.default_rng(0)
    y = rng.normal(size=n_rows)
    suspect = {
        "position": np.arange(n_rows),
        "after a split": 10**6 + rng.permutation(n_rows * 4 // 3)[:n_rows],
        "email": [f"u{i}" for i in range(n_rows)],
        "storeId": rng.integers(0, 40, n_rows),
        "one": 1,
        "word": "same",
        "blank": np.nan,
    }
    sound = {
        "weight": rng.normal(size=n_rows),
        "paid": np.rint(rng.lognormal(5, 1, n_rows)),
        "age": rng.integers(18, 70, n_rows),
        "town": rng.integers(0, 30, n_rows).astype(str),
        "flag": np.where(y > 0, 1, np.nan),
        "day": pd.date_range("2020-01-01", periods=n_rows, freq="s"),
    }
    model = estimator_for(preset=preset, n_estimators=2, derived_features=False)
    model = pickle.loads(pickle.dumps(model.fit(pd.DataFrame(suspect | sound), y)))
    warnings = Page(model).text.partition("Warnings about the data")[2].partition("Automatic")[0]
    said = [line.split(" looks like")[0].split(" is ")[0] for line in warnings.split(".")[:-1]]
    assert said == list(suspect)


def test_scikit_learns_own_display_rules_hold():
    assert "sk-" in estimator_for()._repr_html_()
    model = estimator_for(n_estimators=1).fit(np.ones((5, 1)), np.ones(5))
    assert "No tree has a split" in model._repr_html_()
    with sklearn.config_context(display="text"):
        assert model._repr_mimebundle_() == {"text/plain": repr(model)}


def test_progress_in_jupyter_is_one_output_that_ends_full():
    import nbformat
    from nbclient import NotebookClient

    source = f"""
import sys
sys.path[:0], sys.modules["ipywidgets"] = {sys.path!r}, None
from samples import fitted, numbers
fitted("regression", *numbers(), n_bags=2, n_jobs=2, early_stopping=True, verbose=1)
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    NotebookClient(notebook, timeout=300).execute()
    outputs = notebook.cells[0].outputs
    texts = [output.text for output in outputs if "text" in output]
    assert all("compiling" in text or text.startswith("Automatic choices") for text in texts)
    bar, view = (output.data["text/html"] for output in outputs if "data" in output)
    assert '<progress value="20" max="20"' in bar
    assert "validation=" in bar
    assert "GBTreesRegressor" in view
