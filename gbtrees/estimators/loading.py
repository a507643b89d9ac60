"""Opening a model file."""

from typing import Any

from gbtrees.estimators.base import adopt
from gbtrees.estimators.classifier import GBTreesClassifier
from gbtrees.estimators.cross_fit import read_cross_fit
from gbtrees.estimators.ranker import GBTreesRanker
from gbtrees.estimators.regressor import GBTreesRegressor
from gbtrees.estimators.survival import GBTreesSurvival
from gbtrees.model.file import container
from gbtrees.model.file.format import CROSS_FIT, blaming
from gbtrees.model.file.places import PathOrFile, name_of, open_for_reading
from gbtrees.model.model import Model, SavedModel

ESTIMATORS: dict[str, Any] = {
    cls._PROBLEM.estimator: cls
    for cls in (GBTreesClassifier, GBTreesRegressor, GBTreesRanker, GBTreesSurvival)
}


def load(path: PathOrFile) -> Any:
    """Return the fitted estimator, or the result of `cross_fit`, that `save` wrote.

    The file is checked in full and no code in it is run. One that is truncated, damaged, of
    another kind or from a newer release raises ValueError. Its `cluster` and `checkpoint_dir` are
    None, since a file does not choose where to connect or write.

    Parameters
    ----------
    path : str, path or binary file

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
    name = name_of(path)
    with open_for_reading(path) as file, blaming(name):
        header, arrays = container.unpack(file)
        if header["estimator"] == CROSS_FIT:
            return read_cross_fit(header, arrays, _read_fold)
        saved = Model.from_file_contents(header, arrays)
    return _estimator(saved, name)


def load_estimator(path: str) -> Any:
    """As `load`, for callers that need a single model."""
    return _estimator(Model.load(path), repr(path))


def _read_fold(file: bytes) -> Any:
    return _estimator(Model.from_bytes(file, "a fold"), "a fold")


def _estimator(saved: SavedModel, name: str) -> Any:
    cls = ESTIMATORS.get(saved.estimator)
    unknown = {saved.estimator} if cls is None else saved.arguments.keys() - cls._DEFAULTS.keys()
    if cls is None or unknown:
        raise ValueError(f"{name} uses {sorted(unknown)}, so it may need a newer gbtrees.")
    estimator = cls(**saved.arguments)
    adopt(estimator, saved.model, name)
    return estimator
