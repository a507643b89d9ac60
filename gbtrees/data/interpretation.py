"""What a frame's columns of text hold: values, levels, or words to learn from.

Such a column is first read as a category. Its levels are then its distinct texts, in memory and on
a cluster alike, and they decide what it is.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gbtrees.data import matching
from gbtrees.data.inference import learn_column
from gbtrees.data.schema import LONGEST_SCALE, Column, Schema
from gbtrees.data.spelling import BLANK_WORDS, composed

_FEWEST_TEXTS = 20  # distinct ones, for their words to be looked at
_SIGN_OF_A_VALUE = re.compile(r"(?i)\d|true|false")


def interpreted(schema: Schema, text_features: Any, n_rows: int) -> Schema:
    """Return `schema`, whose categories have all their texts as levels, with those read."""
    listed = matching.text_positions(text_features, schema.heading)
    texts = {j: c for j, c in enumerate(schema.columns) if c.source == "text"}
    changed = _parsed(texts, n_rows)
    for j, column in enumerate(schema.columns):
        if j in listed or (text_features is not None and column.source == "tags"):
            changed[j] = replace(column, awaits_text="surely", order=())
        elif 0 < len(column.order) <= LONGEST_SCALE:
            changed[j] = replace(column, levels=tuple(sorted(column.order)))
        elif j in texts and j not in changed:
            changed[j] = column = replace(column, levels=_tidied(column.levels))
            if text_features is not None and len(column.levels) >= _FEWEST_TEXTS:
                changed[j] = replace(column, awaits_text="perhaps")
    return schema.with_columns(changed)


def _parsed(columns: dict[int, Column], n_rows: int) -> dict[int, Column]:
    """Return those of the columns that hold numbers, dates or durations."""
    columns = {j: c for j, c in columns.items() if any(map(_SIGN_OF_A_VALUE.search, c.levels))}
    if not columns:
        return {}
    from gbtrees.data.parsing.strings import find_values

    return {
        j: replace(column, origin=learn_column(column.name, values, None).origin)
        for j, (column, values) in find_values(columns, n_rows).items()
    }


def _tidied(levels: Sequence[str]) -> tuple[str, ...]:
    """A level is not tidied into a word that ONNX runtimes put in place of a missing value."""
    pairs = zip(levels, map(composed, levels), strict=True)
    tidy = tuple(old if new in BLANK_WORDS else new for old, new in pairs)
    return tidy if tidy == levels else tuple(sorted(set(tidy)))
