"""An MLflow flavour: logging, loading and serving models, and logging every fit.

It needs the "mlflow" extra, which is imported only when one of these functions is called.
"""

import json
import os
import sys
import time
import warnings
from contextlib import suppress
from functools import cache, partial
from importlib import metadata as installed
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

import numpy as np
import pandas as pd
import yaml

from gbtrees import __version__
from gbtrees.estimators.base import GBTrees, model_of
from gbtrees.estimators.loading import load
from gbtrees.model.model import Model
from gbtrees.model.offsets import offset_columns
from gbtrees.ops.runtime.modules import require
from gbtrees.serving import load_predictor

__all__ = [
    "autolog",
    "get_default_conda_env",
    "get_default_pip_requirements",
    "load_model",
    "log_model",
    "save_model",
]

FLAVOR_NAME = "gbtrees"

_FILE = "model.gbt"
_METHODS = ("predict", "predict_proba", "decision_function", "predict_interval", "reasons")
_MOST_POINTS = 500  # of a curve


def __dir__() -> list[str]:
    return __all__


def _mlflow(module: str = "") -> Any:
    return require(f"mlflow.{module}".rstrip("."), "mlflow")


def get_default_pip_requirements() -> list[str]:
    """Return what a saved model needs: gbtrees, from where this install of it came.

    The name alone would be looked up on a public index, where it is not ours. So if the source is
    unknown or gone, a saved model holds a copy of the package, and these are its dependencies.
    """
    if (source := _source_of_install()) is not None:
        return [f"gbtrees @ {source}"]
    return [line for line in installed.requires("gbtrees") or () if "extra ==" not in line]


def get_default_conda_env() -> dict[str, Any]:
    """Return the conda environment of `get_default_pip_requirements`."""
    make = _mlflow("utils.environment")._mlflow_conda_env
    return dict(make(additional_pip_deps=get_default_pip_requirements()))


def _source_of_install() -> str | None:
    """Return the URL that the installer recorded, which it does unless it used an index."""
    record = json.loads(installed.distribution("gbtrees").read_text("direct_url.json") or "{}")
    if "url" not in record:
        return None
    url = urlparse(record["url"])
    if url.scheme == "file" and not Path(url2pathname(url.path)).exists():
        return None
    source = record["url"]
    if repository := record.get("vcs_info"):
        source = f"{repository['vcs']}+{source}@{repository['commit_id']}"
    fragments = record.get("archive_info", {}).get("hashes", {}) | {
        "subdirectory": record.get("subdirectory")
    }
    fragment = "&".join(f"{name}={value}" for name, value in fragments.items() if value)
    return f"{source}#{fragment}" if fragment else str(source)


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
    pip_requirements: str | list[str] | None = None,
    extra_pip_requirements: str | list[str] | None = None,
    conda_env: str | dict[str, Any] | None = None,
    code_paths: list[str] | None = None,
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
        By default it lists the model's columns, which may be blank, and its output. The columns
        have the types of `input_example`, or else may have any.
    input_example : frame or array, optional
    pip_requirements, extra_pip_requirements : list of str or the path of a file, optional
        In place of `get_default_pip_requirements`, or beside them.
    conda_env : dict or the path of a file, optional
        In place of either.
    code_paths : list of str, optional
        Files and folders to store, which are put on ``sys.path`` when the model is loaded.
    metadata : dict, optional
    mlflow_model : mlflow.models.Model, optional
        The description to add the flavour to. `log_model` passes it.
    """
    if not isinstance(model, GBTrees):
        raise TypeError(f"model must be a gbtrees estimator; found {type(model).__name__}.")
    environment = _mlflow("utils.environment")
    files = _mlflow("utils.model_utils")
    environment._validate_env_arguments(conda_env, pip_requirements, extra_pip_requirements)
    folder = Path(path).absolute()
    if folder.exists() and any(folder.iterdir()):
        raise FileExistsError(f"{str(folder)!r} exists, and is not empty.")
    if conda_env is None:
        needs = environment._process_pip_requirements(
            get_default_pip_requirements(), pip_requirements, extra_pip_requirements
        )
    else:
        needs = environment._process_conda_env(conda_env)
    if conda_env is None and pip_requirements is None and _source_of_install() is None:
        code_paths = [*(code_paths or ()), str(Path(__file__).parent)]

    described = mlflow_model or _mlflow("models").Model()
    if signature is None:
        signature = _signature(model_of(model), input_example)
    described.signature = signature or None
    described.metadata = metadata or described.metadata
    folder.mkdir(parents=True, exist_ok=True)
    code = files._validate_and_copy_code_paths(code_paths, str(folder))
    model.save(folder / _FILE)
    _mlflow("models.utils")._save_example(described, input_example, str(folder))
    _write_environment(folder, *needs)
    described.add_flavor(FLAVOR_NAME, gbtrees_version=__version__, data=_FILE, code=code)
    _mlflow("pyfunc").add_to_model(
        described,
        loader_module=__name__,
        data=_FILE,
        code=code,
        conda_env="conda.yaml",
        python_env="python_env.yaml",
    )
    described.model_size_bytes = _mlflow("utils.file_utils").get_total_file_size(str(folder))
    described.save(folder / "MLmodel")


def _write_environment(
    folder: Path, conda_env: dict[str, Any], requirements: list[str], constraints: list[str]
) -> None:
    (folder / "conda.yaml").write_text(yaml.safe_dump(conda_env), encoding="utf-8")
    (folder / "requirements.txt").write_text("\n".join(requirements), encoding="utf-8")
    if constraints:
        (folder / "constraints.txt").write_text("\n".join(constraints), encoding="utf-8")
    _mlflow("utils.environment")._PythonEnv.current().to_yaml(folder / "python_env.yaml")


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
    flavor = _mlflow("models").Model.load(folder).flavors.get(FLAVOR_NAME)
    if flavor is None:
        raise ValueError(f"The model at {model_uri!r} was not logged by gbtrees.mlflow.")
    _mlflow("utils.model_utils")._add_code_from_conf_to_system_path(folder, flavor)
    return load(Path(folder, _FILE))


def _offset_names(model: Model) -> list[str]:
    """Return the columns that stand for the argument `offset`, which MLflow has no way to pass."""
    if not model.record.has_offset or offset_columns(model.task):
        return []
    name = "offset"
    while any(column.startswith(name) for column in model.schema.names):
        name += "_"
    n_targets = model.task.n_targets
    return [name] if n_targets == 1 else [f"{name}_{k}" for k in range(n_targets)]


def _signature(model: Model, example: Any) -> Any:
    types = _mlflow("types.schema")
    task = model.task
    offsets = _offset_names(model) + [source.name for source in offset_columns(task)]
    if model.schema.named or offsets:
        is_required = {column.name: not column.may_be_absent for column in model.schema.columns}
        is_required |= dict.fromkeys(offsets, True)
        inputs = types.Schema([_column_spec(*item, example) for item in is_required.items()])
    elif isinstance(example, np.ndarray) and example.dtype.kind in "biuf":
        inputs = _mlflow("models").infer_signature(example).inputs
    else:
        inputs = types.Schema([types.ColSpec(types.AnyType()) for _ in model.schema.columns])
    if task.classes is None or task.is_multilabel:
        dtype = np.dtype(np.int64 if task.is_multilabel else np.float64)
        has_columns = task.n_predictions > 1 or task.output.sorts_logits
        output = types.TensorSpec(dtype, (-1, task.n_predictions) if has_columns else (-1,))
    else:
        kind = {"b": "boolean", "i": "long", "u": "long", "f": "double", "M": "datetime"}
        output = types.ColSpec(kind.get(task.classes.dtype.kind, "string"))
    method = types.ParamSchema([types.ParamSpec("method", "string", "predict")])
    return _mlflow("models").ModelSignature(inputs, types.Schema([output]), method)


def _column_spec(name: str, is_required: bool, example: Any) -> Any:
    """Return the type of the example's column, if MLflow has one that takes it as it is.

    A schema does not say whether numbers were integers, which MLflow refuses for doubles. So a
    column without an example is of any type, and the model checks it as `predict` does.
    """
    types = _mlflow("types.schema")
    if isinstance(example, pd.DataFrame) and name in example and example[name].notna().any():
        column = example[[name]].dropna()
        with suppress(_mlflow().MlflowException), warnings.catch_warnings(action="ignore"):
            schema = _mlflow("types.utils")._infer_schema(column)
            _mlflow("models.utils")._enforce_schema(example[[name]].dropna(), schema)
            # Only a column of integers that is optional may have blanks.
            is_required = is_required and column[name].dtype.kind not in "iu"
            return types.ColSpec(schema.inputs[0].type, name, required=is_required)
    return types.ColSpec(types.AnyType(), name, required=is_required)


class _Served:
    """What ``mlflow.pyfunc`` calls."""

    def __init__(self, path: str) -> None:
        self._estimator: GBTrees = load(path)
        self._predictor = load_predictor(path, self._estimator.n_jobs)

    def get_raw_model(self) -> GBTrees:
        return self._estimator

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        method = (params or {}).get("method", "predict")
        known = [name for name in _METHODS if hasattr(self._estimator, name)]
        if method not in known:
            raise ValueError(f"method must be one of {known}; found {method!r}.")
        model = model_of(self._estimator)
        offsets = _offset_names(model)
        needed = [column.name for column in model.schema.columns if not column.is_id]
        needed = needed + offsets if model.schema.named and hasattr(data, "columns") else offsets
        if absent := [name for name in needed if name not in getattr(data, "columns", ())]:
            message = f"The input lacks the columns {absent}."
            raise _mlflow().MlflowException.invalid_parameter_value(message)
        if not offsets:
            return getattr(self._predictor, method)(data)
        offset = data[offsets].squeeze(axis=1)
        return getattr(self._predictor, method)(data.drop(columns=offsets), offset=offset)


def _load_pyfunc(path: str) -> _Served:
    _offer_probabilities()
    return _Served(path)


@cache
def _offer_probabilities() -> None:
    """Let ``mlflow.models.evaluate`` compute log loss and the area under the ROC curve.

    It asks for probabilities only of three flavours that it lists, and has no hook for others.
    """
    with suppress(AttributeError, ImportError):
        evaluator = _mlflow("models.evaluation.evaluators.classifier")
        extract = evaluator._extract_predict_fn_and_predict_proba_fn

        def extract_ours_too(model: Any) -> Any:
            served = getattr(model, "_model_impl", None)
            if isinstance(served, _Served) and hasattr(served.get_raw_model(), "predict_proba"):
                return model.predict, partial(served.predict, params={"method": "predict_proba"})
            return extract(model)

        evaluator._extract_predict_fn_and_predict_proba_fn = extract_ours_too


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
    for name, curve in model.history_.items():
        rounds = np.unique(np.linspace(1, len(curve), _MOST_POINTS).astype(int)).tolist()
        key = name if name == "score" else f"{name}_loss"
        metrics += [mlflow.entities.Metric(key, float(curve[r - 1]), now, r) for r in rounds]
    mlflow.MlflowClient().log_batch(mlflow.active_run().info.run_id, metrics)
    mlflow.log_metric("n_trees", model.n_trees_)
    if logs_model:
        log_model(model)
    # Last, since MLflow refuses them if an earlier fit of this run had others.
    mlflow.log_params(model.get_params() | model.params_)
