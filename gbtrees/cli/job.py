"""The job file: `trainingInput` in Cloud ML Engine's words, and the model's `parameters`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gbtrees.backends.cluster.spec import ClusterSpec
from gbtrees.cli.documents import MAX_BYTES, parse_json, parse_yaml
from gbtrees.cli.files import to_utf8
from gbtrees.cli.messages import brief, nearest
from gbtrees.cli.tasks import TASKS
from gbtrees.estimators.foreign_names import translation

_SPEC_FIELDS = {
    "scaleTier": "scale_tier",
    "workerCount": "workers",
    "parameterServerCount": "parameter_servers",
    "masterType": "master_type",
    "workerType": "worker_type",
    "parameterServerType": "parameter_server_type",
    "masterConfig.imageUri": "image",
}
_JOB_KEYS = {name: key for key, name in _SPEC_FIELDS.items()}
_PARAMETERS = {name for task in TASKS.values() for name in task.estimator._DEFAULTS}
# trainingInput and --groups give the first two, and `train` has no fitted model to start from.
_PARAMETERS -= {"cluster", "group_column", "warm_start"}
_KEYS = {
    "": ("trainingInput", "parameters"),
    "trainingInput": tuple(key.partition(".")[0] for key in _SPEC_FIELDS),
    "trainingInput.masterConfig": ("imageUri",),
    "parameters": tuple(sorted(_PARAMETERS)),
}


@dataclass(frozen=True)
class Job:
    cluster: ClusterSpec | None = None
    parameters: dict[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """The job as a file would give it, apart from the image."""
        keys = {key: getattr(self.cluster, name, None) for key, name in _SPEC_FIELDS.items()}
        given = {key: value for key, value in keys.items() if value is not None and "." not in key}
        return {"trainingInput": given, "parameters": self.parameters}


def read_job(source: str | None, settings: Sequence[str] = ()) -> Job:
    """The job in the file `source`, or in that JSON text, with NAME=VALUE `settings` on top."""
    job = Job()
    if source is not None:
        is_inline = source.lstrip().startswith("{")
        try:
            job = _from_data(parse_json(source) if is_inline else _read_document(source))
        except ValueError as error:
            where = "--config" if is_inline else f"the job file {source!r}"
            raise ValueError(f"In {where}: {str(error).rstrip('.')}.") from None
    return Job(job.cluster, job.parameters | dict(map(_read_setting, settings)))


def _read_document(path: str) -> Any:
    with Path(path).open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES // 1024} KiB")
    text = to_utf8(data, path)[0].decode()
    document = parse_json(text) if path.lower().endswith(".json") else parse_yaml(text)
    if document is None:
        raise ValueError("it is empty")
    return document


def _read_setting(setting: str) -> tuple[str, Any]:
    name, equals, text = setting.partition("=")
    try:
        if not (equals and text.strip()):
            raise ValueError("it must look like learning_rate=0.05")
        return next(iter(_block({name.strip(): parse_yaml(text)}, "parameters").items()))
    except ValueError as error:
        raise ValueError(f"In --set {brief(setting)}: {str(error).rstrip('.')}.") from None


def _from_data(data: Any) -> Job:
    blocks = _block(data, "")
    cluster = _cluster(blocks["trainingInput"]) if "trainingInput" in blocks else None
    return Job(cluster, _block(blocks.get("parameters"), "parameters"))


def _block(data: Any, path: str) -> dict[str, Any]:
    if data is None:
        return {}
    if not isinstance(data, dict):
        raise ValueError(f"{path or 'the top level'} must hold keys; found {brief(data)}")
    for key in data:
        if key not in _KEYS[path]:
            place = f" in {path}" if path else ""
            raise ValueError(f"unknown key {brief(key)}{place}. {_suggestion(key, path)}")
    return dict(data)


def _suggestion(key: str, path: str) -> str:
    for other, keys in _KEYS.items():
        if key in keys:
            return f"It belongs in {other or 'the top level'}"
    if path == "parameters" and (advice := translation(key)):
        return advice
    meant = "parameters" if (path, key) == ("", "model") else nearest(key, _KEYS[path])
    return f"The nearest valid one is {meant!r}"


def _cluster(data: Any) -> ClusterSpec:
    block = _block(data, "trainingInput")
    master = _block(block.pop("masterConfig", None), "trainingInput.masterConfig")
    block |= {f"masterConfig.{key}": value for key, value in master.items()}
    arguments = {}
    for key, value in block.items():
        if key.endswith("Count") and isinstance(value, str) and re.fullmatch(r"\d{1,9}", value):
            value = int(value)  # Google's JSON writes every int64 as text
        if isinstance(value, list | dict) or len(str(value)) > 500:
            raise ValueError(f"{key} must be one short value; found {brief(value)}")
        arguments[_SPEC_FIELDS[key]] = value
    try:
        return ClusterSpec(**arguments)
    except ValueError as error:
        names = rf"(?<!')\b({'|'.join(_JOB_KEYS)})\b"
        raise ValueError(re.sub(names, lambda name: _JOB_KEYS[name[0]], str(error))) from None
