"""Opening a model file."""

import os
from pathlib import Path
from typing import Any

from gbtrees.estimators.base import adopt
from gbtrees.estimators.classifier import GBTreesClassifier
from gbtrees.estimators.cross_fit import CrossFit, read_cross_fit
from gbtrees.estimators.ranker import GBTreesRanker
from gbtrees.estimators.regressor import GBTreesRegressor
from gbtrees.estimators.survival import GBTreesSurvival
from gbtrees.model.file import container
from gbtrees.model.file.format import CROSS_FIT, Stored, blaming, from_file, from_parts

ESTIMATORS: dict[str, Any] = {
    cls._PROBLEM.estimator: cls
    for cls in (GBTreesClassifier, GBTreesRegressor, GBTreesRanker, GBTreesSurvival)
}


def load(path: str | os.PathLike[str]) -> Any:
    """Return the fitted estimator, or the result of `cross_fit`, that `save` wrote.

    The file is checked in full and no code in it is run. One that is truncated, damaged, of
    another kind or from a newer release raises ValueError. Its `cluster` and `checkpoint_dir` are
    None, since a file does not choose where to connect or write.

    Parameters
    ----------
    path : str or path

    Examples
    --------
    >>> import gbtrees
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> model = gbtrees.GBTreesRegressor(n_estimators=30).fit(X, y)
    >>> model.save("diabetes.gbt")
    >>> bool((gbtrees.load("diabetes.gbt").predict(X) == model.predict(X)).all())
    True
    """
    name = repr(os.fspath(path))
    with Path(path).open("rb") as file, blaming(name):
        header, arrays = container.unpack(file)
        if header["estimator"] == CROSS_FIT:
            return read_cross_fit(
                header, arrays, lambda one: _estimator(from_file(one, "a fold"), "a fold")
            )
        stored = from_parts(header, arrays)
    return _estimator(stored, name)


def load_estimator(path: str) -> Any:
    """As `load`, for callers that need a single model."""
    if isinstance(model := load(path), CrossFit):
        raise ValueError(f"{path!r} holds the result of cross_fit. Save one of its models instead.")
    return model


def _estimator(stored: Stored, name: str) -> Any:
    kind, arguments, model = stored[:3]
    cls = ESTIMATORS.get(kind)
    unknown = {kind} if cls is None else arguments.keys() - cls._DEFAULTS.keys()
    if cls is None or unknown:
        raise ValueError(f"{name} uses {sorted(unknown)}, so it may need a newer gbtrees.")
    estimator = cls(**arguments)
    adopt(estimator, model, name)
    return estimator
