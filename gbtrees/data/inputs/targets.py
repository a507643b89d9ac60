"""The arguments that have a value per row: targets, labels, weights and groups.

Rows are matched with ``X`` by position (see `require_same_order`). Results are new arrays.
"""

import warnings
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from gbtrees.data import cells
from gbtrees.data.accepts import MAX_CLASSES, check_class_count
from gbtrees.data.errors import Cell, DataError
from gbtrees.data.inputs.containers import open_container, to_narwhals, to_polars_or_arrow
from gbtrees.data.inputs.records import is_row
from gbtrees.data.inputs.series import from_pandas, from_series
from gbtrees.data.libraries import is_extension_array, is_pandas, is_sparse, is_stored_index
from gbtrees.data.schema import Column
from gbtrees.data.stored import is_storable
from gbtrees.data.vectors import Coded, Typed, Vector, convert, from_array, from_objects

_GLANCE = 1000  # rows checked before a continuous target is factorized in vain
_LONG_GLANCE = 10 * MAX_CLASSES  # likewise for one of whole numbers


def read_numbers(y: Any, n_rows: int, name: str = "y") -> np.ndarray:
    """Finite float64 numbers ``[n_rows]``."""
    return _as_numbers(_open(y, n_rows, name), name)


def _as_numbers(vector: Vector, name: str, allows_gaps: bool = False) -> np.ndarray:
    if not (isinstance(vector, Typed) and vector.values.dtype.kind in "biuf"):
        vector = vector.coded()
        _require_numbers(vector, name)
    numbers = convert(vector, Column(name, "number"))[:].astype(np.float64)
    if not (finite := ~np.isinf(numbers) if allows_gaps else np.isfinite(numbers)).all():
        row = int(finite.argmin())
        raise _gap(name, "NaN (a missing value)" if np.isnan(numbers[row]) else "infinity", row)
    return numbers


def read_columns(
    y: Any, n_rows: int, name: str = "y", order: Sequence[str] = (), allows_gaps: bool = True
) -> np.ndarray:
    """As `read_numbers`, or ``[n_rows, k]`` if `y` has several columns.

    Columns that have the very names in `order` are put in that order. If it `allows_gaps`, a
    missing value in one of several columns is NaN.
    """
    if not has_columns(y):
        return read_numbers(y, n_rows, name)
    table = open_container(y)
    places = {label: j for j, label in enumerate(table.labels or ())}
    is_named = order and len(places) == table.shape[1] and places.keys() == set(order)
    positions = map(places.__getitem__, order) if is_named else range(table.shape[1])
    columns = [_sized(table.vector(j), n_rows, name) for j in positions]
    return np.stack([_as_numbers(column, name, allows_gaps) for column in columns], axis=1)


def column_names(y: Any) -> list[str]:
    """Return those of a target of several columns, if they are distinct texts."""
    labels = (open_container(y).labels or ()) if has_columns(y) else ()
    are_names = all(isinstance(label, str) for label in labels) and len({*labels}) == len(labels)
    return list(map(str, labels)) if are_names else []


def has_columns(y: Any) -> bool:
    """Return whether `y` is a table of several columns."""
    if isinstance(y, list | tuple):
        return bool(y) and is_row(y[0]) and len(y[0]) > 1
    shape = y.shape if hasattr(y, "shape") else np.shape(np.asarray(y, object))
    if len(shape) == 2 and hasattr(y, "column_names"):  # an Arrow table
        return sum(not is_stored_index(name) for name in y.column_names) > 1
    return len(shape) == 2 and shape[1] > 1


def read_offsets(offset: Any, n_rows: int, n_logits: int, name: str) -> np.ndarray | None:
    """Return float64 ``[n_rows, n_logits]``, or ``[n_rows, 1]`` to serve every logit."""
    if offset is None:
        return None
    offset = np.full(n_rows, offset) if isinstance(offset, Real) else offset
    offsets = read_columns(offset, n_rows, name, allows_gaps=False).reshape(n_rows, -1)
    if offsets.shape[1] not in (1, n_logits):
        raise ValueError(
            f"{name} must have one value per row, or one for each of the {n_logits} target(s) or "
            f"classes, but has {offsets.shape[1]}."
        )
    return offsets


def read_survival(y: Any, n_rows: int, name: str = "y") -> np.ndarray:
    """Return float64 ``[n_rows, (time, event)]``, from the event and then the time."""
    is_records = len(getattr(getattr(y, "dtype", None), "names", None) or ()) == 2
    table = open_container(y) if is_records or has_columns(y) else None
    if table is None or table.shape[1] != 2:
        raise ValueError(
            f"{name} must have two fields or columns: whether the event was seen, then the time. "
            "scikit-survival's Surv.from_arrays(event, time) makes that form."
        )
    events, times = (_as_numbers(_sized(table.vector(j), n_rows, name), name) for j in range(2))
    if not (is_flag := (events == 0) | (events == 1)).all():
        row = int(is_flag.argmin())
        raise DataError(
            f"The first field of {name} says whether the event was seen, so it must be True or "
            "False, but holds ",
            cells.cell_of(events[row], row),
            ".",
            remedy="The time comes second.",
            argument=name,
        )
    return np.stack([times, events], axis=1)


def read_weights(
    sample_weight: Any, n_rows: int, name: str = "sample_weight", *, is_whole: bool = True
) -> np.ndarray | None:
    """Finite, non-negative float64 weights ``[n_rows]``. One number serves all.

    They may all be zero only if these rows are not the whole of the data.
    """
    if sample_weight is None:
        return None
    if isinstance(sample_weight, Real):
        sample_weight = np.full(n_rows, sample_weight)
    weights = read_numbers(sample_weight, n_rows, name)
    if weights.min() < 0:
        row = int((weights < 0).argmax())
        raise DataError(
            f"Negative values in data passed to `{name}`, such as ",
            cells.cell_of(weights[row], row),
            ".",
            remedy="Weights must be 0 or more.",
            argument=name,
        )
    if is_whole and not weights.any():
        raise ValueError(f"Every weight in {name} is zero. At least one must be non-zero.")
    return weights


def learn_labels(y: Any, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted classes, and each row's int32 index among them."""
    vector = _open(y, n_rows, "y")
    if isinstance(vector, Typed) and vector.values.dtype.kind == "f":
        _refuse_continuous(vector.present()[:_GLANCE].tolist())
    if isinstance(vector, Typed):
        check_class_count(len(np.unique(vector.present()[:_LONG_GLANCE])))
    coded = vector.coded()
    check_class_count(int(np.count_nonzero(np.bincount(coded.codes[coded.codes >= 0]))))
    used, labels = _present_values(coded, "y")
    _refuse_continuous(labels)
    classes, codes = _sort_classes(_natural_array(coded.distinct[used], labels))
    if all(isinstance(label, str) for label in labels):
        classes, codes = _without_padded_twins(classes, codes)
    return classes, coded.recode(used, codes, -1, np.int32)


def declared_order(y: Any, n_rows: int) -> list[Any] | None:
    """Return the levels of an ordered category from the least up, or None if `y` is not one."""
    if type(getattr(y, "dtype", None)).__name__ == "Enum":  # that of polars
        return list(y.dtype.categories)
    coded = _open(y, n_rows, "y").coded()
    return list(coded.distinct) if coded.ordered else None


def read_labels(
    y: Any, classes: np.ndarray, n_rows: int, name: str, allows_others: bool = False
) -> np.ndarray:
    """Return each row's int32 index in ``classes``, matched by value as categories are.

    If it `allows_others`, a label that is none of them, but is of their kind, gets -1.
    """
    coded = _open(y, n_rows, name).coded()
    used, labels = _present_values(coded, name)
    _refuse_continuous(labels)
    known = {cells.level_text(label): code for code, label in enumerate(classes)}
    unpadded = {text.strip(): code for text, code in known.items()}
    texts = map(cells.level_text, labels)
    codes = np.array([known.get(text, unpadded.get(text.strip(), -1)) for text in texts])
    is_alike = allows_others and cells.kind_of(labels[0]) == cells.kind_of(classes[0])
    if codes.min() < 0 and not is_alike:
        row = coded.first_row(used[codes < 0])
        raise DataError(
            f"{name} holds the label ",
            cells.cell_of(coded.value(row), row),
            f", which is not among the classes {np.array2string(classes, threshold=20)}.",
            remedy="Drop or relabel such rows. If a stream's first rows lack a class, list them "
            "all in the `classes` of its first partial_fit.",
            argument=name,
        )
    return coded.recode(used, codes, -1, np.int32)


def read_groups(groups: Any, n_rows: int, name: str = "groups") -> np.ndarray | None:
    """Return each row's int64 rank among the groups: numbers by value, others by their text."""
    if groups is None:
        return None
    coded = _open(groups, n_rows, name).coded()
    used, values = _present_values(coded, name)
    keys = coded.distinct[used]
    if not (isinstance(keys, np.ndarray) and keys.dtype.kind in "biuf"):
        numeric = all(cells.kind_of(value) == "number" for value in values)
        keys = np.array(values if numeric else list(map(cells.level_text, values)), object)
    return coded.recode(used, np.unique(keys, return_inverse=True)[1], -1, np.int64)


def _gap(name: str, value: str, row: int) -> DataError:
    start = f"Input {name} contains {value} "
    return DataError(start, Cell(row), ".", remedy="Drop or fill such rows.", argument=name)


def _open(data: Any, n_rows: int, name: str) -> Vector:
    if data is None:
        raise ValueError(f"This call requires {name} to be passed, but the target {name} is None.")
    return _sized(_open_any(data, name), n_rows, name)


def _sized(vector: Vector, n_rows: int, name: str) -> Vector:
    if len(vector) != n_rows:
        raise ValueError(
            f"Found inconsistent numbers of samples: X has {n_rows} rows but {name} has "
            f"{len(vector)}. Give it one value per row."
        )
    return vector


def _open_any(data: Any, name: str) -> Vector:
    if is_pandas(data, "Series", "Index") or is_extension_array(data):
        return from_pandas(data)
    if is_pandas(data, "DataFrame"):
        _require_one_column(data.shape, name)
        return from_pandas(data.iloc[:, 0])
    if is_sparse(data):
        raise TypeError(f"{name} is sparse, but must be dense. Convert it with toarray().")
    if isinstance(data, Sequence) and not isinstance(data, str | bytes):
        if not (data and is_row(data[0])):
            return from_objects(data)
        data = np.array(data, object)
    if not isinstance(data, np.ndarray) and (wrapped := to_narwhals(data)) is not None:
        if len(wrapped.shape) == 2:
            wrapped = wrapped.drop(list(filter(is_stored_index, wrapped.columns)))
        _require_one_column(wrapped.shape, name)
        return from_series(
            to_polars_or_arrow(wrapped if len(wrapped.shape) == 1 else wrapped[:, 0])
        )
    array = data if np.ma.isMaskedArray(data) else np.asarray(data)
    _require_one_column(array.shape, name)
    return from_array(array.reshape(-1))


def _require_one_column(shape: tuple[int, ...], name: str) -> None:
    if shape[1:] == (1,):
        from sklearn.exceptions import DataConversionWarning

        warnings.warn(
            f"A column-vector {name} was passed when a 1d array was expected. Please change the "
            f"shape of {name} to (n_samples,), for example using ravel().",
            DataConversionWarning,
            stacklevel=6,
        )
    elif len(shape) != 1:
        raise ValueError(f"{name} should be a 1d array, got an array of shape {shape} instead.")


def _require_numbers(vector: Coded, name: str) -> None:
    for code, value in zip(*vector.used(), strict=True):
        if cells.kind_of(value) != "number" and not cells.is_missing(value):
            raise DataError(
                f"{_complex_prefix(value)}{name} must hold numbers, but holds ",
                cells.cell_of(value, vector.first_row(code)),
                ".",
                remedy="Convert it to numbers.",
                argument=name,
            )


def _present_values(vector: Coded, name: str) -> tuple[np.ndarray, list[Any]]:
    """Return the codes and values that occur, after refusing any that is missing or unreadable."""
    used, values = vector.used()
    missing = [-1, *used[[cells.is_missing(value) for value in values]]]
    if len(missing) > 1 or vector.codes.min() < 0:
        raise _gap(name, "NaN (a missing value)", vector.first_row(missing))
    for code, value in zip(used, values, strict=True):
        if cells.kind_of(value) is None:
            raise DataError(
                f"{_complex_prefix(value)}Unknown label type: {name} holds ",
                cells.cell_of(value, vector.first_row(code)),
                ".",
                remedy="Use text or whole numbers.",
                argument=name,
            )
    return used, values


def _complex_prefix(value: Any) -> str:
    return "Complex data not supported. " if isinstance(value, complex) else ""


def _refuse_continuous(labels: list[Any]) -> None:
    for label in labels:
        if cells.kind_of(label) == "number" and label == label and not cells.is_whole(label):
            raise ValueError(
                f"Unknown label type: continuous. y holds {label}, which is not a finite whole "
                "number. Use a regressor, or label the classes with text or whole numbers. For "
                'shares or soft labels from 0 to 1, use GBTreesRegressor(loss="log_loss").'
            )


def _natural_array(distinct: Any, labels: list[Any]) -> np.ndarray:
    """Return the labels in NumPy's dtype for them, if one holds them exactly, else as objects."""
    if isinstance(distinct, np.ndarray) and distinct.dtype != object:
        longdouble = distinct.dtype == np.longdouble
        return distinct.astype(np.float64 if longdouble else distinct.dtype.newbyteorder("="))
    kinds = {np.dtype(type(label)).kind for label in labels}
    if kinds <= set("biuf") or kinds in ({"M"}, {"m"}):
        typed = np.array(labels)
        if typed.dtype.kind in "Mm" or typed.tolist() == labels:
            return typed
    if odd := [label for label in labels if not is_storable(label)]:
        raise ValueError(f"Unknown label type: y holds {odd[0]!r}. Use text or whole numbers.")
    return np.fromiter(labels, object)


def _without_padded_twins(classes: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Merge the labels that differ only by white space at their ends, into the shortest of them."""
    labels = classes.tolist()
    shortest = {labels[i].strip(): i for i in np.argsort([*map(len, labels)], kind="stable")[::-1]}
    kept, merged = np.unique([shortest[label.strip()] for label in labels], return_inverse=True)
    return classes[kept], merged[codes]


def _sort_classes(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    try:
        return np.unique(labels, return_inverse=True)
    except TypeError:
        types = " and ".join(sorted({type(label).__name__ for label in labels}))
        raise ValueError(
            f"Unknown label type: y mixes {types}. Convert the labels to one type."
        ) from None
