"""Which column of ``X`` is which: names in fit, ``categorical_features``, and names at predict."""

import reprlib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gbtrees.data.accepts import is_listing
from gbtrees.data.cells import kind_of, level_text
from gbtrees.data.schema import Schema


def learn_names(labels: Sequence[Any] | None, width: int) -> tuple[list[str], bool]:
    """The columns' names, and whether they are the user's own."""
    if labels is None or not all(isinstance(label, str) for label in labels):
        return [f"x{j}" for j in range(width)], False
    _refuse_duplicates(labels)
    return [str(label) for label in labels], True


def label_texts(labels: Sequence[Any] | None) -> tuple[str, ...]:
    """Labels of any type as text, by which a schema can match them; none if two are alike."""
    texts = tuple(map(_label_text, labels or ()))
    return texts if len(set(texts)) == len(texts) else ()


def _label_text(label: Any) -> str:
    if isinstance(label, tuple):
        return f"({', '.join(map(_label_text, label))})"
    return level_text(label) if kind_of(label) and label == label else str(label)


def categorical_positions(features: Any, names: Sequence[str], named: bool) -> set[int]:
    """The positions that ``categorical_features`` lists."""
    if features is None or (isinstance(features, str) and features in ("auto", "from_dtype")):
        return set()
    if not is_listing(features):
        raise ValueError(
            'categorical_features must be "auto", or a list of names, positions or booleans; '
            f"found {features!r}."
        )
    entries = list(features)
    if not entries or not all(isinstance(entry, bool | np.bool_) for entry in entries):
        return set(column_positions(entries, names, named, "categorical_features"))
    if len(entries) != len(names):
        raise ValueError(
            f"categorical_features is a mask of {len(entries)} booleans, "
            f"but X has {len(names)} columns."
        )
    return {j for j, chosen in enumerate(entries) if chosen}


def column_positions(
    entries: Iterable[Any], names: Sequence[str], named: bool, parameter: str
) -> list[int]:
    """The position of each column that `parameter` gives by name or by position."""
    positions = {name: j for j, name in enumerate(names)} if named else {}
    return [_position(entry, positions, len(names), parameter) for entry in entries]


def _position(entry: Any, positions: dict[str, int], width: int, parameter: str) -> int:
    if isinstance(entry, str):
        if entry in positions:
            return positions[entry]
        known = f"the columns {_listed(positions)}" if positions else "no names; give positions"
        raise ValueError(f"{parameter} names {entry!r}, but X has {known}.")
    if isinstance(entry, int | np.integer) and not isinstance(entry, bool) and 0 <= entry < width:
        return int(entry)
    raise ValueError(
        f"{parameter} holds {entry!r}, which is neither a column name "
        f"nor a position from 0 to {width - 1}."
    )


def match_columns(
    labels: Sequence[Any] | None, width: int, schema: Schema, owner: str
) -> Sequence[int]:
    """The position in ``X`` of each of the schema's columns."""
    if schema.named and labels is not None and any(isinstance(label, str) for label in labels):
        return _match_names(labels, schema.names, owner)
    if labels is not None and _goes_by_label(labels, schema):
        return _match_names([*map(_label_text, labels)], schema.labels, owner)
    if width != len(schema.columns):
        raise ValueError(
            f"X has {width} features, but {owner} is expecting {len(schema.columns)} features "
            "as input."
        )
    return range(width)


def _goes_by_label(labels: Sequence[Any], schema: Schema) -> bool:
    texts = tuple(map(_label_text, labels)) if schema.labels else ()
    if texts == schema.labels or set(texts).isdisjoint(schema.labels):
        return False
    if texts != tuple(map(str, range(len(texts)))):
        return True
    # pandas numbers the columns of a frame that was given no labels.
    if set(texts) == set(schema.labels):
        raise ValueError(
            f"The columns of X are numbered from 0, but in fit their order was "
            f"{_listed(schema.labels)}. Put them in that order, or pass an array."
        )
    return False


def _match_names(labels: Sequence[Any], names: Sequence[str], owner: str) -> list[int]:
    _refuse_duplicates(labels)
    positions = {label: j for j, label in enumerate(labels)}
    if absent := [name for name in names if name not in positions]:
        known = set(names)
        extra = [label for label in labels if label not in known]
        fix = f"Add them, or rename its other columns: {_listed(extra)}." if extra else "Add them."
        raise ValueError(f"X lacks columns that {owner} saw in fit: {_listed(absent)}. {fix}")
    return [positions[name] for name in names]


def _refuse_duplicates(labels: Sequence[Any]) -> None:
    if len(set(labels)) < len(labels):
        repeated = [label for label, count in Counter(labels).items() if count > 1]
        raise ValueError(f"X has duplicate column names: {_listed(repeated)}. Rename or drop them.")


def _listed(names: Iterable[Any]) -> str:
    shortener = reprlib.Repr()
    shortener.maxlist, shortener.maxstring = 20, 200
    return shortener.repr(list(names))
