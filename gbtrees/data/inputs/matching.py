"""Which column of ``X`` is which: names in fit, ``categorical_features``, and names at predict."""

import re
import reprlib
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gbtrees.data.accepts import is_listing
from gbtrees.data.cells import kind_of, level_text
from gbtrees.data.libraries import is_pandas
from gbtrees.data.schema import Heading, Schema, positional_names

_RENAMED = re.compile(r"_\d+")  # a named tuple's field, if its column's name is not an identifier


def heading_of(labels: Sequence[Any] | None, width: int) -> Heading:
    if labels is not None and all(isinstance(label, str) for label in labels):
        _refuse_duplicates(labels)
        return Heading(names := tuple(map(str, labels)), names)
    texts = tuple(map(_label_text, labels or ()))
    are_distinct = len(set(texts)) == len(texts)
    return Heading(names=positional_names(width), labels=texts if are_distinct else ())


def _label_text(label: Any) -> str:
    if type(label) is str:
        return label
    if isinstance(label, tuple):
        return f"({', '.join(map(_label_text, label))})"
    return level_text(label) if kind_of(label) and label == label else str(label)


def categorical_positions(features: Any, heading: Heading) -> set[int]:
    """Return the positions that ``categorical_features`` lists."""
    return _listed_positions(features, heading, "categorical_features")


def text_positions(features: Any, heading: Heading) -> set[int]:
    """Return the positions that ``text_features`` lists."""
    return _listed_positions(features, heading, "text_features")


def _listed_positions(features: Any, heading: Heading, parameter: str) -> set[int]:
    if features is None or (isinstance(features, str) and features == "auto"):
        return set()
    if not is_listing(features) or isinstance(features, Mapping):
        raise ValueError(
            f'{parameter} must be "auto", or a list of names, positions or booleans; '
            f"found {features!r}."
        )
    entries = list(features)
    if entries and all(isinstance(entry, bool | np.bool_) for entry in entries):
        entries = _chosen_by(features, heading, parameter)
    positions = column_positions(entries, heading, parameter)
    if len(positions) == len(heading.names) > 2 >= len(set(positions)):
        raise ValueError(f"{parameter} repeats a column. A mask must hold True and False.")
    return set(positions)


def _chosen_by(mask: Any, heading: Heading, parameter: str) -> list[Any]:
    if len(mask) != len(heading.names):
        raise ValueError(
            f"{parameter} is a mask of {len(mask)} booleans, "
            f"but X has {len(heading.names)} columns."
        )
    if is_pandas(mask, "Series") and set(mask.index) == set(heading.labels):
        return list(mask.index[mask.to_numpy(bool)])
    return [(heading.labels or range(len(mask)))[j] for j, chosen in enumerate(mask) if chosen]


def column_positions(entries: Iterable[Any], heading: Heading, parameter: str) -> list[int]:
    """Return the position of each column that `parameter` gives by name or by position."""
    positions = {label: j for j, label in enumerate(heading.labels)}
    return [_position(entry, positions, heading, parameter) for entry in entries]


def _position(entry: Any, positions: dict[str, int], heading: Heading, parameter: str) -> int:
    if isinstance(entry, str):
        if entry in positions:
            return positions[entry]
        known = f"the columns {_listed(positions)}" if positions else "no names; give positions"
        raise ValueError(f"{parameter} names {entry!r}, but X has {known}.")
    is_integer = isinstance(entry, int | np.integer) and not isinstance(entry, bool)
    if not (is_integer and 0 <= entry < len(heading.names)):
        raise ValueError(
            f"{parameter} holds {entry!r}, which is neither a column name "
            f"nor a position from 0 to {len(heading.names) - 1}."
        )
    if not heading.named and positions.get(str(entry), entry) != entry:
        warnings.warn(
            f"In {parameter}, {entry} is a position: that of the column labelled "
            f'{heading.labels[entry]}. For the one labelled {entry}, write "{entry}".',
            stacklevel=2,
        )
    return int(entry)


def match_columns(
    labels: Sequence[Any] | None, width: int, schema: Schema, owner: str
) -> Sequence[int | None]:
    """Return the position in ``X`` of each of the schema's columns, or None for absent ids."""
    if labels is not None and schema.named and are_the_same(labels, schema.names):
        return range(width)
    if labels is not None and _goes_by_label(labels, schema):
        return _match_names([*map(_label_text, labels)], schema, owner)
    if width != schema.n_columns:
        raise ValueError(
            f"X has {width} features, but {owner} is expecting {len(schema.columns)} features "
            "as input."
        )
    return range(width)


def are_the_same(labels: Sequence[Any], names: Collection[str]) -> bool:
    """Return whether a frame's labels are these very names, in their order."""
    try:
        return tuple(labels) == names
    except (TypeError, ValueError):  # a label such as pandas.NA is neither equal nor unequal
        return False


def _goes_by_label(labels: Sequence[Any], schema: Schema) -> bool:
    if schema.named and any(isinstance(label, str | tuple) for label in labels):
        return True
    known = schema.heading.labels
    texts = tuple(map(_label_text, labels)) if known else ()
    if texts == known or set(texts).isdisjoint(known):
        return False
    if texts != tuple(map(str, range(len(texts)))):
        return True
    # pandas numbers the columns of a frame that was given no labels.
    if set(texts) == set(known):
        raise ValueError(
            f"The columns of X are numbered from 0, but in fit their order was {_listed(known)}. "
            "Put them in that order, or pass an array."
        )
    return False


def _match_names(labels: Sequence[Any], schema: Schema, owner: str) -> Sequence[int | None]:
    _refuse_duplicates(labels)
    names = schema.heading.labels
    positions = {label: j for j, label in enumerate(labels)}
    if not positions.keys() >= set(names):  # LightGBM writes an underscore for each space
        positions = {label.replace(" ", "_"): j for label, j in positions.items()} | positions
    columns = zip(names, schema.columns, strict=True)
    needed = (name for name, column in columns if not column.may_be_absent)
    if absent := [name for name in needed if name not in positions]:
        pairs = zip(labels, names, strict=False)
        if len(labels) == len(names) and all(a == b or _RENAMED.fullmatch(a) for a, b in pairs):
            return list(range(len(names)))
        known = set(names)
        extra = [label for label in labels if label not in known]
        fix = f"Add them, or rename its other columns: {_listed(extra)}." if extra else "Add them."
        raise ValueError(f"X lacks columns that {owner} saw in fit: {_listed(absent)}. {fix}")
    return [positions.get(name) for name in names]


def _refuse_duplicates(labels: Sequence[Any]) -> None:
    if len(set(labels)) < len(labels):
        repeated = [label for label, count in Counter(labels).items() if count > 1]
        raise ValueError(f"X has duplicate column names: {_listed(repeated)}. Rename or drop them.")


def _listed(names: Iterable[Any]) -> str:
    shortener = reprlib.Repr()
    shortener.maxlist = 20
    shortener.maxstring = 200
    return shortener.repr(list(names))
