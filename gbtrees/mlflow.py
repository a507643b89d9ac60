"""An MLflow flavour: logging, loading and serving models, and logging every fit.

It needs the "mlflow" extra, which is imported only when one of these functions is called.
"""

import os
import sys
import time
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gbtrees.estimators.base import GBTrees, model_of
from gbtrees.estimators.loading import load
from gbtrees.ops.runtime.modules import require

__all__ = ["autolog", "load_model", "log_model", "save_model"]

FLAVOR_NAME = "gbtrees"

_FILE = "model.gbt"
_METHODS = ("predict", "predict_proba", "decision_function", "predict_interval")
_MOST_POINTS = 500  # of a curve


def __dir__() -> list[str]:
    return __all__


def _mlflow(module: str = "") -> Any:
    return require(f"mlflow.{module}".rstrip("."), "mlflow")


def log_model(model: Any, name: str = "model", **options: Any) -> Any:
    """Log a fitted estimator in the active MLflow run, and return its ``ModelInfo``.

    Parameters
    ----------
    model : a fitted gbtrees estimator
    name : str, default="model"
    **options
        Those of `save_model`, and of ``mlflow.models.Model.log``, such as `registered_model_name`.
    """
    return _mlflow("models").Model.log(
        artifact_path=None, name=name, flavor=sys.modules[__name__], model=model, **options
    )


def save_model(
    model: Any,
    path: str | os.PathLike[str],
    *,
    signature: Any = None,
    input_example: Any = None,
    pip_requirements: list[str] | None = None,
    metadata: dict[str, Any] | None = None,
    mlflow_model: Any = None,
) -> None:
    """Write a fitted estimator as an MLflow model, in a new folder.

    It holds the model's own file and no pickle. Served, it answers with `predict`, or with the
    method that ``params={"method": "predict_proba"}`` names.

    Parameters
    ----------
    model : a fitted gbtrees estimator
    path : path
    signature : ModelSignature or False, optional
        By default it lists the model's columns, which may be blank, and its output.
    input_example : frame or array, optional
    pip_requirements : list of str, optional
        By default this version of gbtrees.
    metadata : dict, optional
    mlflow_model : mlflow.models.Model, optional
        The description to add the flavour to. `log_model` passes it.
    """
    if not isinstance(model, GBTrees):
        raise TypeError(f"model must be a gbtrees estimator; found {type(model).__name__}.")
    described = mlflow_model or _mlflow("models").Model()
    folder = Path(path)
    described.signature = _signature(model) if signature is None else signature or None
    if folder.exists() and any(folder.iterdir()):
        raise FileExistsError(f"{str(folder)!r} exists, and is not empty.")
    folder.mkdir(parents=True, exist_ok=True)
    model.save(folder / _FILE)
    if input_example is not None:
        _mlflow("models.utils")._save_example(described, input_example, str(folder))
    requirements = pip_requirements or [
        f"gbtrees=={version('gbtrees')}",
        f"mlflow=={_mlflow().__version__}",
    ]
    (folder / "requirements.txt").write_text("\n".join(requirements) + "\n", encoding="utf-8")
    _mlflow("utils.environment")._PythonEnv.current().to_yaml(folder / "python_env.yaml")
    described.metadata = metadata or described.metadata
    described.add_flavor(FLAVOR_NAME, gbtrees_version=version("gbtrees"), data=_FILE)
    _mlflow("pyfunc").add_to_model(
        described, loader_module=__name__, data=_FILE, python_env="python_env.yaml"
    )
    described.save(folder / "MLmodel")


def load_model(model_uri: str, dst_path: str | None = None) -> Any:
    """Return an estimator that was logged or saved.

    Parameters
    ----------
    model_uri : str
        Such as ``ModelInfo.model_uri`` or ``models:/name/1``.
    dst_path : str, optional
        The folder to download it to.
    """
    folder = _mlflow("artifacts").download_artifacts(
        artifact_uri=os.fspath(model_uri), dst_path=dst_path
    )
    if FLAVOR_NAME not in _mlflow("models").Model.load(folder).flavors:
        raise ValueError(f"The model at {model_uri!r} was not logged by gbtrees.mlflow.")
    return load(Path(folder, _FILE))


def _signature(model: GBTrees) -> Any:
    """MLflow refuses a column whose dtype is not the signature's, such as integers for doubles.

    So the columns are of any type, and the model reads and checks them as `predict` does.
    """
    types = _mlflow("types.schema")
    task = model_of(model).task
    schema = model_of(model).schema
    inputs = [types.ColSpec(types.AnyType(), c.name, required=not c.is_id) for c in schema.columns]
    if not schema.named:
        inputs = [types.ColSpec(types.AnyType()) for _ in schema.columns]
    if task.classes is None or task.is_multilabel:
        dtype = np.dtype(np.int64 if task.is_multilabel else np.float64)
        output = types.TensorSpec(dtype, (-1, task.n_logits) if task.has_output_axis else (-1,))
    else:
        kind = {"b": "boolean", "i": "long", "u": "long", "f": "double", "M": "datetime"}
        output = types.ColSpec(kind.get(task.classes.dtype.kind, "string"))
    method = types.ParamSchema([types.ParamSpec("method", "string", "predict")])
    return _mlflow("models").ModelSignature(types.Schema(inputs), types.Schema([output]), method)


class _Served:
    """What ``mlflow.pyfunc`` calls."""

    def __init__(self, model: GBTrees) -> None:
        self._model = model

    def get_raw_model(self) -> GBTrees:
        return self._model

    def predict(self, data: pd.DataFrame, params: dict[str, Any] | None = None) -> Any:
        method = (params or {}).get("method", "predict")
        known = [name for name in _METHODS if hasattr(self._model, name)]
        if method not in known:
            raise ValueError(f"method must be one of {known}; found {method!r}.")
        return getattr(self._model, method)(data)


def _load_pyfunc(path: str) -> _Served:
    return _Served(load(path))


def autolog(*, log_models: bool = True, disable: bool = False, silent: bool = False) -> None:
    """Log the parameters, learning curves and model of every later `fit`.

    A fit outside an active run gets a run of its own.

    Parameters
    ----------
    log_models : bool, default=True
    disable : bool, default=False
        Stop logging.
    silent : bool, default=False
        Hide MLflow's own notes and warnings.
    """
    _integration()(log_models=log_models, disable=disable, silent=silent)


@cache
def _integration() -> Any:
    tools = _mlflow("utils.autologging_utils")

    def start(log_models: bool = True, disable: bool = False, silent: bool = False) -> None:
        def fit(original: Any, model: GBTrees, *args: Any, **keywords: Any) -> Any:
            result = original(model, *args, **keywords)
            _log_fit(model, log_models)
            return result

        tools.safe_patch(FLAVOR_NAME, GBTrees, "fit", fit, manage_run=True)

    start.__name__ = "autolog"
    return tools.autologging_integration(FLAVOR_NAME)(start)


def _log_fit(model: GBTrees, logs_model: bool) -> None:
    mlflow = _mlflow()
    now = int(time.time() * 1000)
    metrics = []
    mlflow.log_params(model.get_params() | model.params_)
    for name, curve in model.history_.items():
        rounds = np.unique(np.linspace(1, len(curve), _MOST_POINTS).astype(int)).tolist()
        key = name if name == "score" else f"{name}_loss"
        metrics += [mlflow.entities.Metric(key, float(curve[r - 1]), now, r) for r in rounds]
    mlflow.MlflowClient().log_batch(mlflow.active_run().info.run_id, metrics)
    mlflow.log_metric("n_trees", model.n_trees_)
    if logs_model:
        log_model(model)
