"""Opening a model file."""

import os
from pathlib import Path
from typing import Any

from gbtrees.estimators.classifier import GBTreesClassifier
from gbtrees.estimators.ranker import GBTreesRanker
from gbtrees.estimators.regressor import GBTreesRegressor
from gbtrees.estimators.state import from_file
from gbtrees.estimators.survival import GBTreesSurvival

_CLASSES = {
    cls._KIND: cls for cls in (GBTreesClassifier, GBTreesRegressor, GBTreesRanker, GBTreesSurvival)
}


def load(path: str | os.PathLike[str]) -> Any:
    """The fitted estimator that `save` wrote to `path`.

    The file is checked in full and no code in it is run. One that is truncated, damaged, of
    another kind or from a newer release raises ValueError. Its `cluster` and `checkpoint_dir` are
    None, since a file does not choose where to connect or write.
    """
    name = repr(os.fspath(path))
    with Path(path).open("rb") as file:
        kind, arguments, fitted = from_file(file, name)[:3]
    cls = _CLASSES.get(kind)
    if cls is None:
        unknown = {kind}
    else:
        unknown = arguments.keys() - cls._DEFAULTS.keys()
        unknown |= {fitted.loss} - set(cls._LOSSES)
    if cls is None or unknown:
        raise ValueError(f"{name} uses {sorted(unknown)}, so it may need a newer gbtrees.")
    model = cls(**arguments)
    model._adopt(fitted, name)
    return model
