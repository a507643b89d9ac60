"""Another library's model as a fitted estimator."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from gbtrees.data.inputs.targets import learn_labels
from gbtrees.data.profile import learn_profile
from gbtrees.estimators.base import GBTrees, adopt
from gbtrees.estimators.loading import ESTIMATORS
from gbtrees.estimators.parameters import config_of
from gbtrees.features.constraints import read_constraints
from gbtrees.interop.importers import catboost, lightgbm, sklearn, ubjson, xgboost
from gbtrees.interop.importers.assembly import assemble
from gbtrees.interop.importers.foreign import Foreign, refuse
from gbtrees.interop.parameter_names import CLASSIFIER
from gbtrees.model.model import Model
from gbtrees.model.parameters import PLAIN, read_parameters
from gbtrees.model.record import CURVES, TrainingRecord
from gbtrees.ops.arrays import Array
from gbtrees.ops.grow.growth import MAX_LEAVES
from gbtrees.ops.runtime.modules import require
from gbtrees.tasks.conventions import Conventions
from gbtrees.tasks.targets import RawTarget, Target

_READERS = {"lightgbm": lightgbm, "xgboost": xgboost, "catboost": catboost}
_KINDS = "an XGBoost, LightGBM, CatBoost or scikit-learn HistGradientBoosting model"


def import_model(model_or_path: Any, X: Any = None) -> Any:
    """Return another library's model as a fitted gbtrees estimator with the same predictions.

    It then saves, explains, exports and takes `partial_fit` like any other. A model that cannot be
    imported exactly raises ValueError with the reason.

    Parameters
    ----------
    model_or_path : fitted model or path
        An XGBoost, LightGBM or CatBoost model or booster, the file that its ``save_model`` wrote,
        or a scikit-learn HistGradientBoosting model. CatBoost's must have only numbers.
    X : frame or array, optional
        Training rows, which `drift` then compares new ones with. A few models do not store the
        names of their columns or levels whole, and ask for these.

    Examples
    --------
    >>> import gbtrees
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.ensemble import HistGradientBoostingRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> theirs = HistGradientBoostingRegressor(max_iter=20).fit(X, y)
    >>> ours = gbtrees.import_model(theirs)
    >>> bool(abs(ours.predict(X) - theirs.predict(X)).max() < 1e-4)
    True
    """
    foreign = _with_names_of(X, _read_foreign(model_or_path, X))
    foreign, classes = _with_sorted_classes(foreign)
    parameters = foreign.parameters | {"n_estimators": len(foreign.trees.sizes)}
    n_outputs = len(foreign.base)
    if n_outputs > 1:
        parameters.pop("monotonic_cst", None)
    elif not isinstance(parameters.get("random_state", 0), int):
        del parameters["random_state"]
    estimator = ESTIMATORS[foreign.estimator](**parameters)
    target = _target_of(estimator, classes, n_outputs)
    ensemble = assemble(foreign, target.loss)
    if np.diff(ensemble.trees.starts).max() >= 2 * MAX_LEAVES:
        raise refuse(foreign.library, f"a tree has more than {MAX_LEAVES:,} leaves")
    schema = ensemble.schema
    record = TrainingRecord(
        parameters=read_parameters(PLAIN | parameters),
        constraints=read_constraints(
            estimator.monotonic_cst, estimator.interaction_cst, schema, n_outputs
        ),
        seed=parameters.get("random_state", 0) if isinstance(estimator.random_state, int) else 0,
        fingerprint=0,
        has_unseen_folds=False,
        mean_weight=1.0,
        curves={name: np.empty((1, 0)) for name in CURVES},
    )
    task = target.task(n_outputs)._replace(conventions=foreign.conventions)
    model = Model.from_ensemble(ensemble, task, record)
    if X is not None:
        profile = learn_profile(config_of(estimator).reader.read(X, schema), model.column_gains())
        model = replace(model, profile=profile)
    adopt(estimator, model)
    return estimator


def _read_foreign(source: Any, X: Any) -> Foreign:
    """Tell which library a model or a file comes from, and read it."""
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(source), X)
    for base in type(source).__mro__:
        package = base.__module__.partition(".")[0]
        is_sklearn = (package, base.__name__) == ("sklearn", "BaseHistGradientBoosting")
        if is_sklearn or package in _READERS:
            if package == "catboost" and not source.is_fitted():
                raise ValueError(f"This {type(source).__name__} is not fitted yet.")
            if package != "catboost" and hasattr(source, "get_params"):
                check_is_fitted(source)
            foreign: Foreign = _READERS.get(package, sklearn).from_object(source, X)
            return foreign
    raise TypeError(
        f"import_model takes {_KINDS}, or the path of its file; found {type(source).__name__}. Of "
        "a Pipeline, import the last step."
    )


@contextmanager
def _blaming(path: Path, *kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise ValueError(f"{str(path)!r} is cut short or damaged ({error!r:.100}).") from error


def _read_file(path: Path, X: Any) -> Foreign:
    content = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    with _blaming(path, LookupError, RecursionError, TypeError, json.JSONDecodeError, UnicodeError):
        if content.startswith(b"tree"):
            return lightgbm.from_text(content, X)
        if content.startswith(b"CBM1"):
            library = require("catboost", "catboost")
            with _blaming(path, library.CatBoostError):
                model = library.CatBoost().load_model(blob=content)
            return catboost.from_object(model, X)
        if content.startswith(b"{") and content[1:4096].lstrip().startswith(b'"'):
            data = xgboost.parse_json(content)
            if "learner" in data:
                return xgboost.from_json(data, X)
            if "features_info" in data:
                return catboost.from_json(data)
        elif content.startswith(b"{"):  # XGBoost's binary form of JSON
            return xgboost.from_json(ubjson.loads(content), X)
    if content.startswith(b"PK"):
        raise ValueError(f"{str(path)!r} is a zip archive. If gbtrees wrote it, use gbtrees.load.")
    if content.startswith(b"\x80"):
        raise ValueError(
            f"{str(path)!r} is a pickle, which can run any code. If you trust it, load it "
            "yourself and import the object."
        )
    raise ValueError(f"{str(path)!r} is not the file that save_model writes for {_KINDS}.")


def _with_names_of(X: Any, foreign: Foreign) -> Foreign:
    """LightGBM writes an underscore for each space in a name."""
    labels = list(getattr(X, "columns", ()))
    written = [label.replace(" ", "_") if isinstance(label, str) else None for label in labels]
    return replace(foreign, names=labels) if written == foreign.names else foreign


def _with_sorted_classes(foreign: Foreign) -> tuple[Foreign, Array | None]:
    if foreign.estimator != CLASSIFIER or foreign.is_multilabel:
        return foreign, None
    n_outputs = len(foreign.base)
    n_classes = max(n_outputs, 2)
    labels = np.arange(n_classes) if foreign.classes is None else np.asarray(foreign.classes)
    classes, places = learn_labels(labels, len(labels))
    if len(classes) != n_classes:
        raise refuse(foreign.library, f"it has {len(classes)} labels for {n_outputs} outputs")
    # From their outputs to ours. Two classes share one logit, which is that of the second.
    mixing = np.eye(len(classes))[places]
    if len(classes) == 2:
        mixing = (mixing @ [[-1], [1]])[-n_outputs:]
    if np.array_equal(mixing, np.eye(n_outputs)):
        return foreign, classes
    trees = foreign.trees._replace(values=foreign.trees.values_by_output(n_outputs) @ mixing)
    threshold, replaced_base = foreign.conventions
    conventions = Conventions(
        threshold=float(threshold * mixing[-1, -1]),
        replaced_base=tuple((replaced_base @ mixing).tolist()) if replaced_base else (),
    )
    mixed = replace(foreign, trees=trees, base=foreign.base @ mixing, conventions=conventions)
    return mixed, classes


def _target_of(estimator: GBTrees, classes: Array | None, n_outputs: int) -> Target:
    """Return the target that `fit` would have read, from a small `y` of the same kind."""
    y = np.ones((2, n_outputs)).squeeze() if classes is None else classes
    config = config_of(estimator)
    raw = RawTarget.of(y, len(y))
    return config.problem.read_target(config.arguments, raw, classes=classes)[0]
