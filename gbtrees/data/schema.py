"""What a model remembers about its input columns. This is a stored format: never change a meaning.

A column turns each value into one float64:

==========  ===========================================================================
number      ``value - origin``. The origin is 0 unless the integers pass 2**53.
datetime    Seconds after ``origin``, which is whole seconds since 1970-01-01, by the clock of
            ``zone``. No zone is UTC.
duration    Seconds, less ``origin`` seconds.
category    The index in ``levels`` of the value's text, else ``MISSING`` or ``UNSEEN``.
==========  ===========================================================================

``gbtrees.data.cells.level_text`` defines the text of a level. Levels are sorted by code point.

A number, date or duration may also come as text. The column keeps the ``convention`` and ``unit``
that its text had in fit (see ``gbtrees.data.parsing``).

A category may give more floats than its code: the number in its text or the items of a vector (see
``gbtrees.data.numbers``), and those of a ``text`` model of its words. In a table, the columns' own
floats are followed by all such numbers, and then by the floats of all text models.

A column of ids has no levels and no features, and may be left out wherever columns go by name.
That stays so if a stream makes it a category.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import accumulate, compress, count, filterfalse, pairwise, repeat
from operator import is_, itemgetter, lt
from typing import Any, Literal, NamedTuple, get_args

from gbtrees.data.accepts import MAX_COLUMNS
from gbtrees.data.array_rules import ArrayRules
from gbtrees.data.disk.packed_texts import PackedTexts
from gbtrees.data.text import Text
from gbtrees.data.times import is_zone

Kind = Literal["number", "category", "datetime", "duration"]
# How a text that is not a level is read. It is the one level that it matches in another spelling,
# which under "cased" does not take in another letter case. Failing that, it is missing if it is one
# of the `MARKERS`, and else unseen. Under "open", which tags and earlier releases have, no text is
# missing. Under "exact" no other spelling is tried either.
Vocabulary = Literal["caseless", "cased", "open", "exact"]

# What a column of numbers or dates takes for a blank, and does not refuse: nothing, any text that
# it cannot read, or any value that it cannot read.
Tolerance = Literal["", "text", "anything"]

# What a category was made of: undeclared text, lists of tags, declared numbers, or anything else.
LevelSource = Literal["text", "tags", "numbers", "other"]

_MARKS = ("", ".", ",")
_CONVENTIONS = {"number": _MARKS, "category": _MARKS, "datetime": ("", "dmy", "mdy", "ymd")}
# A stored column leaves these out where they have their defaults.
_OPTIONAL_FIELDS = {
    "is_id": bool,
    "was_id": bool,
    "vocabulary": str,
    "convention": str,
    "unit": str,
    "zone": str,
    "tolerance": str,
    "has_number": bool,
    "vector_length": int,
}

MISSING = -1.0
UNSEEN = -2.0
LONGEST_SCALE = 255  # an ordered category of up to so many levels keeps all, with or without rows

_PLAIN_LEVELS = re.compile(r"[\0!-@\[-~]*")  # ASCII, with no space and no capital
_WHOLE_NUMBER = re.compile(r"[1-9][0-9]{0,99}")

BLANK_WORDS = ("nan", "None", "<NA>", "NaT")  # what `str` makes of missing values
_WORDS = ["NA", "N/A", "N.A.", "NaN", "NaT", "<NA>", "Null", "None", "Missing", "Unknown"]
_ERRORS = ["#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!"]
MARKERS = frozenset(  # what people and programs write for a missing value
    [spell(word) for word in _WORDS for spell in (str, str.lower, str.upper)]
    + [*_ERRORS, "", "-nan", "\\N", "?", ".", "-", "--", "\N{EN DASH}", "\N{EM DASH}"]
)
TRUTHS = {"false": 0, "true": 1}
# Levels that a database or a reader of CSV may turn into booleans on their way to a model.
_TRUTH_WORDS = TRUTHS | {"no": 0, "yes": 1, "n": 0, "y": 1, "f": 0, "t": 1}

# Marks of no width that editors and web pages leave at the ends of a text.
_INVISIBLE = "\ufeff\u200b\u200e\u200f\u2060"


def composed(text: str) -> str:
    """Return the text without padding, in the form that most programs would have written it.

    macOS stores an accent apart from its letter, and web pages have no-break spaces.
    """
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").strip()


def unpadded(text: str) -> str:
    """Return the text in Unicode's form NFKC, without spaces or invisible marks at its ends."""
    if text.isascii():
        return text.strip()
    return unicodedata.normalize("NFKC", text).strip().strip(_INVISIBLE).strip()


def caseless(text: str) -> str:
    """Return a form that is the same for the text and for its upper and lower case."""
    if text.isascii():
        return text.strip().lower()
    # Through capitals, since the dotless i of Turkish does not come back from them.
    return unicodedata.normalize("NFKC", unpadded(text).upper().casefold())


def number_level(text: str) -> str | None:
    """Return the level that the text would be, had it been read as a number."""
    if "_" in text:  # Python would read "1_2" as twelve
        return None
    with suppress(KeyError):
        return str(TRUTHS[text.lower()])
    with suppress(ValueError):
        return str(int(text))
    with suppress(ValueError):
        number = float(text)
        return str(int(number)) if number.is_integer() else repr(number)
    return None


class Spellings:
    """An index of some levels by their other spellings.

    A text is first compared without its padding and in one Unicode form. Only if that finds no
    level is its letter case ignored too, so "Aa " is "Aa" in a column that also has "AA".
    """

    def __init__(self, levels: Sequence[str]) -> None:
        self._by_unpadded: dict[str, list[int]] = defaultdict(list)
        self._by_caseless: dict[str, list[int]] = defaultdict(list)
        # Most long lists are of codes that have no other form, and a stream indexes them often.
        if _PLAIN_LEVELS.fullmatch("\0".join(levels)):
            self._plain = dict(zip(levels, range(len(levels)), strict=True))
            return
        self._plain = {}
        for code, level in enumerate(levels):
            self._by_unpadded[unpadded(level)].append(code)
            self._by_caseless[caseless(level)].append(code)

    def matches(self, text: str, folds_case: bool) -> list[int]:
        """Return the position of each level that is closest to `text`, if any is close."""
        codes = self._find(unpadded(text), self._by_unpadded)
        return self._find(caseless(text), self._by_caseless) if folds_case and not codes else codes

    def _find(self, form: str, index: dict[str, list[int]]) -> list[int]:
        return [self._plain[form]] if form in self._plain else index.get(form, [])


@dataclass(frozen=True)
class Column:
    """One input column, and how its values become floats."""

    name: str
    kind: Kind
    origin: int = 0
    levels: Sequence[str] = ()  # a tuple, or during a fit `PackedTexts`
    is_id: bool = False
    vocabulary: Vocabulary = "open"
    convention: str = ""
    unit: str = ""
    zone: str = ""  # see `gbtrees.data.times`
    text: Text | None = None
    order: tuple[str, ...] = ()  # of an ordered category's levels, from the least
    tolerance: Tolerance = ""
    was_id: bool = False  # until a stream brought repeats of its values
    has_number: bool = False  # a category that also gives the number in each text
    vector_length: int = 0  # of each cell, whose items are then numbers by position
    # These are known only during the fit. Until its text model is learned, a column that awaits one
    # has every text as a level.
    source: LevelSource = field(default="other", compare=False)
    awaits_text: Literal["", "perhaps", "surely"] = field(default="", compare=False)
    has_blanks: bool = field(default=False, compare=False)

    @property
    def was_all_blank(self) -> bool:
        """Whether `fit` saw only NaN in it, so that it is taken for numbers but refuses nothing."""
        return self.tolerance == "anything"

    @cached_property
    def level_codes(self) -> dict[str, int]:
        return dict(zip(self.levels, range(len(self.levels)), strict=True))

    @cached_property
    def _spellings(self) -> Spellings:
        return Spellings(self.levels)

    @cached_property
    def _are_levels_numbers(self) -> bool:
        others = filterfalse(_WHOLE_NUMBER.fullmatch, self.levels)
        return bool(self.levels) and all(number_level(level) == level for level in others)

    @cached_property
    def boolean_codes(self) -> dict[str, int]:
        """If the levels are a yes and a no: their codes, by the text of a boolean in lower case."""
        if not self.knows_markers or len(self.levels) > 2:
            return {}
        codes = {_TRUTH_WORDS.get(caseless(level)): code for code, level in enumerate(self.levels)}
        if None in codes or len(codes) < len(self.levels):
            return {}
        truths = TRUTHS | {"0": 0, "1": 1}
        return {text: codes[truth] for text, truth in truths.items() if truth in codes}

    def code_of(self, text: str) -> float:
        """Return the code of the one level that `text` means, or else `MISSING` or `UNSEEN`."""
        if self.is_id:
            return MISSING
        if text in self.level_codes or self.vocabulary == "exact":
            return self.level_codes.get(text, UNSEEN)
        if self.source == "text" and text.strip() in self.level_codes:
            return self.level_codes[text.strip()]
        # What `str` makes of a blank must stay one, even beside the level "none".
        is_blank_word = self.knows_markers and text.strip() in BLANK_WORDS
        folds_case = self.vocabulary != "cased" and not is_blank_word
        if self.levels and len(codes := self._spellings.matches(text, folds_case)) == 1:
            return codes[0]
        if self.is_marker(text):
            return MISSING
        if self.knows_markers and self._are_levels_numbers:
            return self.level_codes.get(number_level(text) or text, UNSEEN)
        return self.boolean_codes.get(text.strip().lower(), UNSEEN)

    def codes_of(self, texts: Sequence[str]) -> list[float]:
        """Return `code_of` each text. Most are levels, or else are plainly like none of them."""
        if self.is_id:
            return [MISSING] * len(texts)
        codes: list[float]
        if isinstance(self.levels, PackedTexts):
            codes = [UNSEEN if code < 0 else code for code in self.levels.find(texts).tolist()]
        else:
            codes = list(map(self.level_codes.get, texts, repeat(UNSEEN)))
        if UNSEEN not in codes:
            return codes
        may_be_number = self.knows_markers and self._are_levels_numbers
        forms = self._caseless_forms
        for i in compress(count(), map(is_, codes, repeat(UNSEEN))):
            text = texts[i]
            if may_be_number or not text.isascii() or text.strip().lower() in forms:
                codes[i] = self.code_of(text)
        return codes

    @cached_property
    def _caseless_forms(self) -> frozenset[str]:
        return frozenset(map(caseless, (*self.levels, *MARKERS, *self.boolean_codes)))

    @property
    def knows_markers(self) -> bool:
        return self.vocabulary in ("caseless", "cased")

    def is_marker(self, text: str) -> bool:
        """Return whether a text is missing, unless it is a level."""
        return self.knows_markers and text.strip() in MARKERS

    @cached_property
    def levels_by_number(self) -> dict[float, str]:
        """The levels that a parser would have taken for numbers."""
        numbers = {}
        for level in self.levels:
            with suppress(ValueError):
                numbers[float(level)] = level
        return numbers

    @property
    def role(self) -> str:
        """What the column is to the model: its kind, or what else a category is read as."""
        if self.is_id:
            return "id"
        if self.vector_length:
            return "vector"
        if self.text:
            return "text"
        return "category and number" if self.has_number else self.kind

    @property
    def may_be_absent(self) -> bool:
        return self.is_id or self.was_id

    @cached_property
    def n_numbers(self) -> int:
        """How many numbers a category gives beside its code."""
        return self.vector_length or int(self.has_number)

    @cached_property
    def is_plain(self) -> bool:
        """Whether numbers pass through unchanged."""
        return self.kind == "number" and self.origin == 0


class Columns(Sequence[Column]):
    """The columns of a table. A wide one's are nearly all plain numbers, known by name alone.

    A `Column` is made for those only when one is asked for, so opening a model or predicting a
    sparse row takes no time for each column.
    """

    def __init__(self, names: Sequence[str] | int, described: Mapping[int, Column]) -> None:
        """`names` may be a count, of "x0", "x1" and so on. `described` are by position."""
        self.described = dict(sorted(described.items()))
        self._length = names if isinstance(names, int) else len(names)
        self._names = None if isinstance(names, int) else tuple(names)

    @classmethod
    def of(cls, columns: Sequence[Column]) -> "Columns":
        if isinstance(columns, Columns):
            return columns
        return cls([column.name for column in columns], dict(enumerate(columns)))

    @cached_property
    def names(self) -> tuple[str, ...]:
        return positional_names(self._length) if self._names is None else self._names

    @property
    def has_positional_names(self) -> bool:
        return self._names is None or self._names == positional_names(self._length)

    def changed(self, columns: Mapping[int, Column]) -> "Columns":
        """Return these with other columns, of the same names, at some positions."""
        return Columns(self._names or self._length, self.described | dict(columns))

    @cached_property
    def _all(self) -> tuple[Column, ...]:
        described = self.described
        return tuple(described.get(j) or _plain(name) for j, name in enumerate(self.names))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Column]:
        return iter(self._all)

    def __getitem__(self, j: Any) -> Any:
        return self._all[j]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Columns | tuple) and self._all == tuple(other)

    def __hash__(self) -> int:
        return hash(self._all)

    def __repr__(self) -> str:
        return repr(self._all)

    def __reduce__(self) -> tuple[Any, ...]:
        return Columns, (self._names or self._length, self.described)


def _plain(name: str) -> Column:
    """Return ``Column(name, "number")``. Its constructor would set every default, one by one."""
    column = object.__new__(Column)
    vars(column).update(name=name, kind="number", is_plain=True)
    return column


@lru_cache(maxsize=2)
def positional_names(n_columns: int) -> tuple[str, ...]:
    return tuple([f"x{j}" for j in range(n_columns)])


class Heading(NamedTuple):
    """How a table's columns are known."""

    names: tuple[str, ...]
    labels: tuple[str, ...]  # the user's own, of any type, as text; none for an array

    @property
    def named(self) -> bool:
        return self.names == self.labels


@dataclass(frozen=True)
class Schema:
    """The columns seen in fit. Unless ``named``, their names are "x0", "x1", ..."""

    columns: Sequence[Column]
    named: bool
    labels: tuple[str, ...] = ()  # as text, if a frame's were not all text already
    absent_is_blank: bool = False  # in a sparse matrix, as XGBoost has it; otherwise it is 0
    array_rules: ArrayRules | None = None  # of an imported model

    def __post_init__(self) -> None:
        object.__setattr__(self, "columns", Columns.of(self.columns))

    @cached_property
    def names(self) -> tuple[str, ...]:
        return Columns.of(self.columns).names

    @cached_property
    def n_columns(self) -> int:
        return len(self.columns)

    @cached_property
    def described(self) -> dict[int, Column]:
        """Some columns by position, ascending. Any others are numbers with nothing to be said."""
        return Columns.of(self.columns).described

    def positions_of(self, *kinds: Kind) -> list[int]:
        """Return the positions of the columns of some kinds other than numbers."""
        return [j for j, column in self.described.items() if column.kind in kinds]

    @property
    def heading(self) -> Heading:
        return Heading(self.names, self.names if self.named else self.labels)

    @cached_property
    def is_plain(self) -> bool:
        """Whether a matrix of numbers passes through unchanged."""
        return all(column.is_plain for column in self.described.values())

    @cached_property
    def texts(self) -> dict[int, Text]:
        """The text models, by their columns."""
        return {j: column.text for j, column in self.described.items() if column.text}

    @cached_property
    def number_places(self) -> dict[int, range]:
        """Where in a table the numbers of some categories are."""
        sizes = {j: c.n_numbers for j, c in self.described.items() if c.n_numbers}
        return _places(sizes, first=len(self.columns))

    @cached_property
    def text_places(self) -> dict[int, range]:
        """Where in a table the floats of each column's text model are."""
        first = len(self.columns) + sum(map(len, self.number_places.values()))
        return _places({j: text.width for j, text in self.texts.items()}, first)

    @cached_property
    def width(self) -> int:
        """How many floats a row of a table has."""
        further = (*self.number_places.values(), *self.text_places.values())
        return len(self.columns) + sum(map(len, further))

    def by_number(self, j: int) -> tuple[Column, int]:
        """Return a column and its place in a table; or if it has numbers, the first of those."""
        if j not in self.number_places:
            return self.columns[j], j
        return Column(self.names[j], "number"), self.number_places[j][0]

    def without_texts(self) -> "Schema":
        return self.with_columns({j: replace(self.columns[j], text=None) for j in self.texts})

    @cached_property
    def has_lists(self) -> bool:
        """Whether the cells of some column are vectors or lists of tags."""
        has_tags = any(text.style == "tags" for text in self.texts.values())
        return has_tags or any(column.vector_length for column in self.described.values())

    @cached_property
    def awaits_texts(self) -> bool:
        return any(column.awaits_text for column in self.described.values())

    @cached_property
    def id_names(self) -> frozenset[str]:
        return frozenset(c.name for c in self.described.values() if c.may_be_absent)

    @cached_property
    def pick(self) -> Callable[[Mapping[Any, Any]], Any]:
        """Take the columns' values from a dict: a tuple, or the bare value of a lone column."""
        return itemgetter(*self.names)

    def with_columns(self, changed: Mapping[int, Column]) -> "Schema":
        """Return this schema with other columns at some positions."""
        if not changed:
            return self
        return replace(self, columns=Columns.of(self.columns).changed(changed))

    def to_dict(self, is_compact: bool = True) -> dict[str, Any]:
        """Unless it `is_compact`, every column is written out, as the checksums of rows have it."""
        columns = Columns.of(self.columns)
        if is_compact:
            stored = _compacted(columns)
        else:
            stored = {"columns": list(map(_column_to_dict, columns))}
        labels = {"labels": list(self.labels)} if self.labels else {}
        absent = {"absent_is_blank": True} if self.absent_is_blank else {}
        rules = {"array_rules": self.array_rules.to_dict()} if self.array_rules else {}
        return {"named": self.named, **stored, **labels, **absent, **rules}

    @classmethod
    def from_dict(cls, data: Any) -> "Schema":
        """Rebuild a schema from ``to_dict``'s data; raise ValueError on anything else."""
        _require_fields(data, {"named": bool, "columns": list})
        columns = _columns_from_dict(data)
        labels = data.get("labels", [])
        _require(bool(columns), "it has no columns")
        _require(_are_texts(labels), "a label is not text")
        _require(len(set(labels)) == len(labels) in (0, len(columns)), "its labels do not fit")
        schema = cls(columns, data["named"], tuple(labels), data.get("absent_is_blank") is True)
        if "array_rules" in data:
            return replace(schema, array_rules=ArrayRules.from_dict(data["array_rules"]))
        return schema


def _places(sizes: Mapping[int, int], first: int) -> dict[int, range]:
    ends = accumulate(sizes.values(), initial=first)
    return {j: range(*pair) for j, pair in zip(sizes, pairwise(ends), strict=True)}


def _compacted(columns: Columns) -> dict[str, Any]:
    """Plain numbers are stored by their names alone, or if those are positions, by their count."""
    described = {j: c for j, c in columns.described.items() if c != _plain(c.name)}
    stored = list(map(_column_to_dict, described.values()))
    if len(described) == len(columns):
        return {"columns": stored}
    names = len(columns) if columns.has_positional_names else list(columns.names)
    return {"columns": stored, "positions": list(described), "names": names}


def _columns_from_dict(data: Mapping[str, Any]) -> Columns:
    described = list(map(_column_from_dict, data["columns"]))
    names = data.get("names", [column.name for column in described])
    positions = data.get("positions", list(range(len(described))))
    if type(names) is int:
        _require(0 <= names <= MAX_COLUMNS, "its number of columns is out of range")
    else:
        _require(_are_texts(names), "a column's name is not text")
        _require(len(set(names)) == len(names), "column names repeat")
    are_whole = type(positions) is list and set(map(type, positions)) <= {int}
    _require(are_whole and len(set(positions)) == len(described), "its positions do not fit")
    columns = Columns(names, dict(zip(positions, described, strict=True)))
    for j, column in columns.described.items():
        is_in_place = 0 <= j < len(columns) and columns.names[j] == column.name
        _require(is_in_place, f"column {column.name!r} is misplaced")
    return columns


def _column_to_dict(column: Column) -> dict[str, Any]:
    data = {"name": column.name, "kind": column.kind, "origin": column.origin}
    optional = {name: getattr(column, name) for name in _OPTIONAL_FIELDS} | {
        "vocabulary": column.vocabulary != "open" and column.vocabulary,
        "text": column.text and column.text.to_dict(),
        "order": list(column.order),
    }
    return {**data, "levels": list(column.levels), **{k: v for k, v in optional.items() if v}}


def _column_from_dict(data: Any) -> Column:
    _require_fields(data, {"name": str, "kind": str, "origin": int, "levels": list})
    name, kind, origin, levels = itemgetter("name", "kind", "origin", "levels")(data)
    where = f"column {name!r} has"
    _require(kind in get_args(Kind), f"{where} the unknown kind {kind!r}")
    _require(-(2**63) <= origin < 2**63, f"{where} an origin outside int64")
    _require(_are_texts(levels), f"{where} a level that is not text")
    _require(all(map(lt, levels, levels[1:])), f"{where} unsorted or repeated levels")
    _require(kind == "category" or not levels, f"{where} levels but is not a category")
    _require(kind != "category" or not origin, f"{where} an origin but is a category")
    order = data.get("order", [])
    is_order = _are_texts(order) and len(set(order) & set(levels)) == len(order)
    _require(is_order, f"{where} a bad order")
    text = Text.from_dict(data["text"]) if "text" in data else None
    optional = {key: data[key] for key in _OPTIONAL_FIELDS if key in data}
    _require_fields(optional, {key: _OPTIONAL_FIELDS[key] for key in optional})
    if optional.get("vocabulary") == "complete":  # it also refused a text that had two matches
        del optional["vocabulary"]
    column = Column(name, kind, origin, tuple(levels), text=text, order=tuple(order), **optional)
    has_floats = kind == "category" and not column.is_id
    _require(not (column.is_id and levels), f"{where} a bad mark as an id")
    _require(column.vocabulary in get_args(Vocabulary), f"{where} an unknown vocabulary")
    _require(column.tolerance in get_args(Tolerance), f"{where} an unknown tolerance")
    _require(column.convention in _CONVENTIONS.get(kind, ("",)), f"{where} an unknown convention")
    _require(text is None or has_floats, f"{where} a misplaced text model")
    _require(0 <= column.n_numbers <= MAX_COLUMNS * has_floats, f"{where} misplaced numbers")
    has_sound_zone = column.zone == "" or (kind == "datetime" and is_zone(column.zone))
    _require(has_sound_zone, f"{where} an unknown time zone")
    return column


def _are_texts(values: Any) -> bool:
    return type(values) is list and set(map(type, values)) <= {str}


def _require_fields(data: Any, fields: dict[str, type]) -> None:
    _require(isinstance(data, dict), f"expected an object, found {type(data).__name__}")
    for key, expected in fields.items():
        _require(type(data.get(key)) is expected, f"{key!r} must be of type {expected.__name__}")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(f"Invalid schema: {problem}.")
