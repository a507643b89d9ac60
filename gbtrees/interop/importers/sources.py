"""Telling which library a model or a file comes from."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sklearn.utils.validation import check_is_fitted

from gbtrees.interop.importers import catboost, lightgbm, sklearn, xgboost
from gbtrees.interop.importers.foreign import Foreign
from gbtrees.ops.runtime.modules import require

_READERS = {"lightgbm": lightgbm, "xgboost": xgboost, "catboost": catboost}
_KINDS = "an XGBoost, LightGBM, CatBoost or scikit-learn HistGradientBoosting model"


def read_foreign(source: Any, X: Any) -> Foreign:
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
        "a "
        "Pipeline, import the last step."
    )


@contextmanager
def _blaming(path: Path, *kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise ValueError(f"{str(path)!r} is cut short or damaged ({error!r:.100}).") from error


def _read_file(path: Path, X: Any) -> Foreign:
    content = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    with _blaming(path, LookupError, TypeError, json.JSONDecodeError, UnicodeError):
        if content.startswith(b"tree"):
            return lightgbm.from_text(content.decode(), X)
        if content.startswith(b"CBM1"):
            library = require("catboost", "catboost")
            with _blaming(path, library.CatBoostError):
                model = library.CatBoost().load_model(blob=content)
            return catboost.from_object(model, X)
        if content.startswith(b"{") and content[1:].lstrip().startswith(b'"'):
            data = json.loads(content)
            if "learner" in data:
                return xgboost.from_json(data, X)
            if "features_info" in data:
                return catboost.from_json(data)
        elif content.startswith(b"{"):  # XGBoost's binary form of JSON
            library = require("xgboost", "xgboost")
            with _blaming(path, library.core.XGBoostError):
                booster = library.Booster(model_file=bytearray(content))
            return xgboost.from_json(json.loads(booster.save_raw("json")), X)
    if content.startswith(b"PK"):
        raise ValueError(f"{str(path)!r} is a zip archive. If gbtrees wrote it, use gbtrees.load.")
    if content.startswith(b"\x80"):
        raise ValueError(
            f"{str(path)!r} is a pickle, which can run any code. If you trust it, load it "
            "yourself and import the object."
        )
    raise ValueError(f"{str(path)!r} is not the file that save_model writes for {_KINDS}.")
