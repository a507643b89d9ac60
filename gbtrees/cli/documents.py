"""A small YAML or JSON document as plain data, in bounded time and memory whatever it holds."""

import json
import re
from typing import Any

import yaml

from gbtrees.cli.messages import brief

MAX_BYTES = 2**17
_MAX_DEPTH = 8
_MAX_DIGITS = 40
_TOO_DEEP = f"it is nested more than {_MAX_DEPTH} deep"


class _Loader(yaml.SafeLoader):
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
            raise _fault(
                event, f"its aliases stand for more than the limit of {MAX_BYTES >> 10} KiB"
            )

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
_Loader.yaml_implicit_resolvers = {}
for _tag, _pattern in {
    "null": "|~|null|none",
    "bool": "true|false|yes|no",
    "int": rf"[-+]?(0|[1-9][0-9_]{{0,{_MAX_DIGITS}}})",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=e))(e[-+]?[0-9]+)?",
}.items():
    _Loader.add_implicit_resolver(
        f"tag:yaml.org,2002:{_tag}", re.compile(rf"({_pattern})\Z", re.I | re.A), None
    )


def parse_yaml(text: str) -> Any:
    """The data, or a ValueError whose message completes a sentence."""
    try:
        return yaml.load(text, _Loader)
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
    if isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            _check_depth(item, room - 1)
