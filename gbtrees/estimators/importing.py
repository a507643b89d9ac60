"""Another library's model as a fitted estimator."""

from dataclasses import replace
from typing import Any

import numpy as np

from gbtrees.data.inputs.targets import learn_labels
from gbtrees.data.profile import learn_profile
from gbtrees.estimators.base import GBTrees, adopt, settings_of
from gbtrees.estimators.loading import ESTIMATORS
from gbtrees.features.constraints import read_constraints
from gbtrees.interop.importers.assembly import assemble
from gbtrees.interop.importers.dialects import CLASSIFIER
from gbtrees.interop.importers.foreign import Foreign, refuse
from gbtrees.interop.importers.sources import read_foreign
from gbtrees.model.parameters import PLAIN, read_parameters
from gbtrees.model.record import CURVES, TrainingRecord
from gbtrees.ops.arrays import Array
from gbtrees.ops.grow.growth import MAX_LEAVES
from gbtrees.tasks.problems import RawTarget
from gbtrees.tasks.targets import Target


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
    foreign = _with_names_of(X, read_foreign(model_or_path, X))
    foreign, classes = _with_sorted_classes(foreign)
    parameters = foreign.parameters | {"n_estimators": max(len(foreign.trees), 1)}
    if len(foreign.base) > 1 or not isinstance(parameters.get("random_state", 0), int):
        parameters.pop("monotonic_cst" if len(foreign.base) > 1 else "random_state", None)
    estimator = ESTIMATORS[foreign.estimator](**parameters)
    target = _target_of(estimator, classes, len(foreign.base))
    model = assemble(foreign, target.loss)
    if np.diff(model.trees.starts).max() >= 2 * MAX_LEAVES:
        raise refuse(foreign.library, f"a tree has more than {MAX_LEAVES:,} leaves")
    schema = model.features.schema
    if isinstance(directions := estimator.monotonic_cst, list):  # the last ones may be left out
        estimator.monotonic_cst = directions + [0] * (len(schema.columns) - len(directions))
    record = TrainingRecord(
        parameters=read_parameters(PLAIN | parameters),
        constraints=read_constraints(
            estimator.monotonic_cst, estimator.interaction_cst, schema, len(foreign.base)
        ),
        seed=parameters.get("random_state", 0) if isinstance(estimator.random_state, int) else 0,
        fingerprint=0,
        has_unseen_folds=False,
        mean_weight=1.0,
        curves={name: np.empty((1, 0)) for name in CURVES},
    )
    profile = None
    if X is not None:
        profile = learn_profile(settings_of(estimator).reader.read(X, schema), model.column_gains())
    adopt(
        estimator,
        model.annotated(task=target.task(len(foreign.base)), training=record, profile=profile),
    )
    return estimator


def _with_names_of(X: Any, foreign: Foreign) -> Foreign:
    """LightGBM writes an underscore for each space in a name."""
    labels = list(getattr(X, "columns", ()))
    written = [label.replace(" ", "_") if isinstance(label, str) else None for label in labels]
    return replace(foreign, names=labels) if written == foreign.names else foreign


def _with_sorted_classes(foreign: Foreign) -> tuple[Foreign, Array | None]:
    if foreign.estimator != CLASSIFIER:
        return foreign, None
    n_outputs = len(foreign.base)
    if foreign.is_multilabel:
        return foreign, np.arange(0)
    labels = (
        np.arange(max(n_outputs, 2)) if foreign.classes is None else np.asarray(foreign.classes)
    )
    classes, places = learn_labels(labels, len(labels))
    if len(classes) != max(n_outputs, 2):
        raise refuse(foreign.library, f"it has {len(classes)} labels for {n_outputs} outputs")
    # From their outputs to ours. Two classes share one logit, which is that of the second.
    mixing = np.eye(len(classes))[places]
    if len(classes) == 2:
        mixing = (mixing @ [[-1], [1]])[-n_outputs:]
    if np.array_equal(mixing, np.eye(n_outputs)):
        return foreign, classes
    trees = [
        replace(tree, values=tree.values @ mixing[tree.output :][: tree.values.shape[1]], output=0)
        for tree in foreign.trees
    ]
    return replace(foreign, trees=trees, base=foreign.base @ mixing), classes


def _target_of(estimator: GBTrees, classes: Array | None, n_outputs: int) -> Target:
    """Return the target that `fit` would have read, from a small `y` of the same kind."""
    y = np.ones((2, n_outputs)) if classes is None or not len(classes) else classes
    y = y[:, 0] if y.shape[1:] == (1,) else y
    settings = settings_of(estimator)
    listed = classes if classes is not None and len(classes) else None
    raw = RawTarget.of(y, len(y))
    return settings.problem.read_target(settings.values, raw, classes=listed)[0]
