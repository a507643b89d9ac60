"""The job file: `trainingInput` in Cloud ML Engine's words, and the model's `parameters`.

It is YAML or JSON, and is read in bounded time and memory whatever it holds.
"""

import io
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from gbtrees.backends.dask.spec import ClusterSpec
from gbtrees.cli.files import open_text
from gbtrees.cli.output import brief, nearest
from gbtrees.estimators.parameters import ARGUMENTS
from gbtrees.interop.parameter_names import translation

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
_PARAMETERS = {name for cls in ARGUMENTS.values() for name in vars(cls())}
# trainingInput and --groups give the first two, and `train` has no fitted model to start from.
_PARAMETERS -= {"cluster", "group_column", "warm_start"}

MAX_BYTES = 2**17
_MAX_SIZE = f"{MAX_BYTES >> 10} KiB"
_MAX_DEPTH = 8
_MAX_DIGITS = 40
_TOO_DEEP = f"it is nested more than {_MAX_DEPTH} deep"
_KEYS = {
    "": ("trainingInput", "parameters"),
    "trainingInput": tuple(key.partition(".")[0] for key in _SPEC_FIELDS),
    "trainingInput.masterConfig": ("imageUri",),
    "parameters": tuple(sorted(_PARAMETERS)),
}
_CLOUD_ONLY = {  # Cloud ML Engine's keys that mean nothing here, by what to do instead
    "Set the model's own in parameters": "args hyperparameters",
    "Name the model file with --model": "jobDir",
    "Every process uses masterConfig.imageUri": "workerConfig parameterServerConfig",
    "For an accelerator, set backend: jax in parameters": "acceleratorConfig tpuTfVersion",
    "Remove it": "containerArgs containerCommand diskConfig enableWebAccess encryptionConfig "
    "evaluatorConfig evaluatorCount evaluatorType jobId labels network packageUris pythonModule "
    "pythonVersion region runtimeVersion scheduling serviceAccount useChiefInTfConfig",
}


@dataclass(frozen=True)
class JobFile:
    """What a job file asks for: where to train, and the estimator's parameters."""

    cluster: ClusterSpec | None = None
    parameters: dict[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Return the job as a file would give it, apart from the image."""
        keys = {key: getattr(self.cluster, name, None) for key, name in _SPEC_FIELDS.items()}
        given = {key: value for key, value in keys.items() if value is not None and "." not in key}
        return {"trainingInput": given, "parameters": self.parameters}


def read_job(source: str | None, settings: Sequence[str] = ()) -> JobFile:
    """Return the job in a file or in JSON text, with NAME=VALUE `settings` on top."""
    job = JobFile()
    if source is not None:
        is_inline = source.lstrip().startswith("{")
        try:
            job = _from_data(parse_json(source) if is_inline else _read_document(source))
        except ValueError as error:
            where = "--config" if is_inline else f"the job file {source!r}"
            raise ValueError(f"In {where}: {str(error).rstrip('.')}.") from None
    for setting in settings:
        job.parameters.update(_read_setting(setting))
    return job


def _read_document(path: str) -> Any:
    with Path(path).open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {_MAX_SIZE}")
    with open_text(io.BytesIO(data)) as decoded:
        text = decoded.read()
    document = parse_json(text) if path.lower().endswith(".json") else parse_yaml(text)
    if document is None:
        raise ValueError("it is empty")
    return document


def _read_setting(setting: str) -> dict[str, Any]:
    name, equals, text = setting.partition("=")
    try:
        if not (equals and text.strip()):
            raise ValueError("it must look like learning_rate=0.05")
        return _block({name.strip(): parse_yaml(text)}, "parameters")
    except ValueError as error:
        raise ValueError(f"In --set {brief(setting)}: {str(error).rstrip('.')}.") from None


def _from_data(data: Any) -> JobFile:
    blocks = _block(data, "")
    cluster = _cluster(blocks["trainingInput"]) if "trainingInput" in blocks else None
    return JobFile(cluster, _block(blocks.get("parameters"), "parameters"))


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
    for advice, names in _CLOUD_ONLY.items():
        if path != "parameters" and key in names.split():
            return f"Only Cloud ML Engine uses it. {advice}"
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
    if type(arguments.get("workers")) is int and arguments["workers"] == 0:
        # In Cloud ML Engine, the master then trains alone.
        arguments |= {"workers": 1, "worker_type": arguments.get("master_type")}
    try:
        return ClusterSpec(**arguments)
    except ValueError as error:
        names = rf"(?<!')\b({'|'.join(_JOB_KEYS)})\b"
        raise ValueError(re.sub(names, lambda name: _JOB_KEYS[name[0]], str(error))) from None


class _JobLoader(yaml.SafeLoader):
    """Keys are always text, so that the classes Yes and No keep their names."""

    depth = 0
    n_aliased = 0  # the characters that aliases have stood for

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            self._count_alias(event)
        elif event.tag is not None:
            raise _fault(event, f"the tag {brief(event.tag)} is not allowed")
        if self.depth > _MAX_DEPTH:
            raise _fault(event, _TOO_DEEP)
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def _count_alias(self, event: Any) -> None:
        """An alias of a collection, or many of a text, stand for far more than the file holds."""
        if (node := self.anchors.get(event.anchor)) is None:
            return
        if not (isinstance(node, yaml.ScalarNode) and len(node.value) < 1000):
            raise _fault(event, "an alias may stand for one short value only")
        self.n_aliased += len(node.value)
        if self.n_aliased > MAX_BYTES:
            raise _fault(event, f"its aliases stand for more than the limit of {_MAX_SIZE}")

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        mapping = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _fault(key, "a key must be a name")
            if key.value in mapping:
                raise _fault(key, f"the key {brief(key.value)} appears twice")
            mapping[key.value] = self.construct_object(value, deep=True)
        return mapping


def _fault(where: Any, problem: str) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=where.start_mark)


# YAML 1.1 would read 1e-3 as text, 010 as eight, 1:30 as ninety and 2024-01-01 as a date.
_JobLoader.yaml_implicit_resolvers = {}
for _tag, _pattern in {
    "null": "|~|null|none",
    "bool": "true|false|yes|no",
    "int": rf"[-+]?(0|[1-9][0-9_]{{0,{_MAX_DIGITS}}})",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=e))(e[-+]?[0-9]+)?",
}.items():
    _JobLoader.add_implicit_resolver(
        f"tag:yaml.org,2002:{_tag}", re.compile(rf"({_pattern})\Z", re.I | re.A), None
    )


def parse_yaml(text: str) -> Any:
    """Return the data, or a ValueError whose message completes a sentence."""
    try:
        return yaml.load(text, _JobLoader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise ValueError(f"{line}{problem[:200]}") from None
    except (yaml.YAMLError, OverflowError) as error:
        raise ValueError(str(error).splitlines()[0]) from None


def parse_json(text: str) -> Any:
    """As `parse_yaml`, which would turn down JSON's tabs and misread its surrogate pairs."""
    try:
        data = json.loads(text, object_pairs_hook=_without_repeats, parse_int=_short_integer)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}: {error.msg}") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    _check_depth(data, _MAX_DEPTH)
    return data


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {brief(key)} appears twice")
        mapping[key] = value
    return mapping


def _short_integer(digits: str) -> int:
    if len(digits) > _MAX_DIGITS:
        raise ValueError(f"the number {brief(digits)} is too long")
    return int(digits)


def _check_depth(data: Any, room: int) -> None:
    if room < 0:
        raise ValueError(_TOO_DEEP)
    if isinstance(data, dict):
        data = list(data.values())
    if isinstance(data, list):
        for item in data:
            _check_depth(item, room - 1)
