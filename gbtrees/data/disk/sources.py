"""Sources, which are tables that are read in batches: a pyarrow dataset or a polars LazyFrame."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

from gbtrees.data.disk.spool import SpooledFrame
from gbtrees.data.libraries import is_stored_index

AnyBatch = TypeVar("AnyBatch", bound=Any)

_BATCH_CELLS = 1 << 21
_FEWEST_ROWS = 1 << 10
_DELAY = 2  # seconds before progress is shown


def is_source(X: Any) -> bool:
    return is_source_type(X.__class__)


def column_names(source: Any) -> list[str]:
    return source.collect_schema().names() if _is_polars(source) else source.schema.names


def batch_rows(n_columns: int) -> int:
    return max(_BATCH_CELLS // max(n_columns, 1), _FEWEST_ROWS)


def batches_of(source: Any, names: list[str] | None = None) -> Iterator[Any]:
    """Yield the rows in order, as Arrow tables or polars frames: at least one, perhaps empty.

    With `names`, only those columns are read.
    """
    size = batch_rows(len(names or column_names(source)))
    is_empty = True
    if _is_polars(source):
        by_name = sys.modules["polars"].selectors.by_name
        selected = source.select(by_name(names)) if names else source
        batches = selected.collect_batches(chunk_size=size)
    else:
        batches = _scan(source, size, names)
    for batch in filter(len, batches):
        is_empty = False
        yield batch
    if is_empty:
        yield source.clear().collect() if _is_polars(source) else source.schema.empty_table()


def spooled(
    source: Any, shows_progress: bool = False, names: list[str] | None = None
) -> SpooledFrame:
    """Read the source once."""
    batches = with_progress(batches_of(source, names), shows_progress)
    if not _is_polars(source):
        return SpooledFrame.of_batches(batches)
    frame = SpooledFrame.of_batches(batch.to_arrow() for batch in batches)
    return replace(frame, as_native=sys.modules["polars"].from_arrow)


def with_progress(batches: Iterable[AnyBatch], is_shown: bool) -> Iterator[AnyBatch]:
    """Yield the batches, and count their rows on standard error once that has taken a while."""
    if not is_shown:
        yield from batches
        return
    from tqdm import tqdm

    with tqdm(desc="gbtrees", unit=" rows", unit_scale=True, delay=_DELAY, leave=False) as bar:
        n_done = 0
        for batch in batches:
            if n_done:  # so that a table of one batch never has a bar
                bar.update(n_done)
            n_done = len(batch)
            yield batch


def positions_of(names: Sequence[str], value: Any, parameter: str) -> list[int]:
    """Return the columns that an argument names: none if it holds values of its own."""
    wanted = [value] if isinstance(value, str) else value if isinstance(value, list | tuple) else []
    if not all(isinstance(name, str) for name in wanted):
        return []
    absent = [name for name in wanted if name not in names]
    if absent and (len(wanted) == 1 or len(absent) < len(wanted) <= len(names)):
        raise ValueError(f"{parameter} names {absent[0]!r}, but X has the columns {names!r:.300}.")
    return [] if absent else [names.index(name) for name in wanted]


def columns_named(source: Any, value: Any, parameter: str) -> Any:
    """Return the column or columns that an argument names, or else the argument itself."""
    names = column_names(source)
    if not (positions := positions_of(names, value, parameter)):
        return value
    return spooled(source, names=[names[j] for j in positions]).as_argument()


@cache
def is_source_type(kind: type) -> bool:
    dataset = getattr(sys.modules.get("pyarrow.dataset"), "Dataset", ())
    lazy_frame = getattr(sys.modules.get("polars"), "LazyFrame", ())
    return issubclass(kind, (dataset, lazy_frame))


def _is_polars(source: Any) -> bool:
    return hasattr(source, "collect_schema")


def _scan(dataset: Any, size: int, names: list[str] | None) -> Iterator[Any]:
    """Arrow would otherwise read whole row groups and files ahead, and many small batches."""
    import pyarrow as pa
    import pyarrow.dataset as ds

    if isinstance(dataset, ds.FileSystemDataset):
        _require_the_same_columns(dataset)
    options = {"batch_size": size, "batch_readahead": 0, "fragment_readahead": 0}
    if isinstance(getattr(dataset, "format", None), ds.ParquetFileFormat):
        streamed = ds.ParquetFragmentScanOptions(use_buffered_stream=True, pre_buffer=False)
        options["fragment_scan_options"] = streamed
    scanner = dataset.scanner(columns=names, **options, use_threads=False)
    waiting = []
    n_rows = 0
    for batch in scanner.to_batches():
        waiting.append(batch)
        n_rows += len(batch)
        if 2 * n_rows > size:
            yield pa.Table.from_batches(waiting)
            waiting = []
            n_rows = 0
    yield pa.Table.from_batches(waiting, scanner.projected_schema)


def _require_the_same_columns(dataset: Any) -> None:
    """Arrow takes the columns of the first file, and drops any others without a word."""
    paths = dataset.files
    names = [set(dataset.format.inspect(path, dataset.filesystem).names) for path in paths]
    for path, file_names in zip(paths, names, strict=True):
        differing = {name for name in file_names ^ names[0] if not is_stored_index(name)}
        if differing and not differing.issubset(dataset.schema.names):
            raise ValueError(
                f"The files {paths[0]!r} and {path!r} differ in the columns "
                f"{sorted(differing)!r:.300}. Make them alike, or give a schema that has them all."
            )
