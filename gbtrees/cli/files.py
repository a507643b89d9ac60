"""Opening what the commands read: standard input, archives, encoded text and Parquet."""

import io
import os
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet
from xopen import xopen

from gbtrees.cli.output import STANDARD_STREAM, listed
from gbtrees.data.disk.sources import batch_rows, batches_of, with_progress
from gbtrees.data.disk.spool import SpooledFrame

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_OTHER_SCRIPTS = ["cp1251", "cp932", "gb18030", "cp949", "big5"]
_SAMPLE_BYTES = 1 << 24
_SCANNED_BYTES = 1 << 20  # at a time
_WORKBOOK = "it is a spreadsheet workbook, which you can save as CSV"


@contextmanager
def open_data(path: str) -> Iterator[IO[bytes]]:
    """Yield a file or standard input, unpacked if it is compressed, as a file that can seek."""
    with ExitStack() as stack:

        def copy_of(stream: IO[bytes]) -> IO[bytes]:
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            return copy

        if path == STANDARD_STREAM:
            file = copy_of(sys.stdin.buffer)
        else:
            file = stack.enter_context(Path(path).open("rb"))
            # Without its name, so that the content says how it is compressed.
            file = stack.enter_context(os.fdopen(file.fileno(), "rb", closefd=False))
            file = file if file.seekable() else copy_of(file)
        try:
            unpacked = stack.enter_context(_unpack(file))
            file = file if unpacked is file else copy_of(unpacked)
        except Exception as error:  # each decompressor has its own kinds
            raise ValueError(f"Cannot read {path!r}: {error}.") from None
        yield file


def _peek(file: IO[bytes], start: int, size: int) -> bytes:
    """Return some bytes, counted from the end if `start` is negative, and go back to the first."""
    file.seek(max(file.seek(0, os.SEEK_END) + start, 0) if start < 0 else start)
    data = file.read(size)
    file.seek(0)
    return data


def _unpack(file: Any) -> Any:
    signature = _peek(file, 0, 4)
    if signature == b"\xd0\xcf\x11\xe0":
        raise ValueError(_WORKBOOK)
    if signature != b"PK\3\4":
        return xopen(file, "rb", threads=0)
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not (name.endswith("/") or "__MACOSX" in name)]
    if {"[Content_Types].xml", "content.xml"} & set(names):
        raise ValueError(_WORKBOOK)
    if "header.json" in names:
        raise ValueError("it is a model file, where a table was expected")
    if len(names) != 1:
        raise ValueError(f"it is an archive of {listed(names)}, so unpack the one you mean")
    return archive.open(names[0])


@contextmanager
def open_text(file: IO[bytes], encoding: str | None = None) -> Iterator[io.TextIOWrapper]:
    """Yield the file as text, in the encoding that is given or else detected."""
    encoding = encoding or _detect_encoding(file)
    try:
        with io.TextIOWrapper(file, encoding, newline="") as text:
            yield text
    except (LookupError, UnicodeError) as error:
        raise ValueError(f"It is not text in {encoding}: {error}.") from None


def _detect_encoding(file: IO[bytes]) -> str:
    # A file may be plain ASCII for a long way, which says nothing of the rest.
    parts = iter(partial(file.read, _SCANNED_BYTES), b"")
    sample = next((part for part in parts if not part.isascii() or b"\0" in part[:100]), b"")
    sample += file.read(_SAMPLE_BYTES - _SCANNED_BYTES) + file.readline(_SAMPLE_BYTES)
    file.seek(0)
    if not sample:
        return "utf-8"
    import chardet

    # Offered other scripts, chardet takes a lone "£" or "é" for Cyrillic.
    has_words = re.search(rb"[\x80-\xff]{4}", sample)
    encodings = _ENCODINGS + _OTHER_SCRIPTS if has_words else _ENCODINGS
    guess = chardet.detect(
        sample, max_bytes=2 * _SAMPLE_BYTES, include_encodings=encodings, compat_names=False
    )
    if guess["encoding"] is None:
        raise ValueError("It is not text, or needs --encoding.")
    return guess["encoding"]


def is_parquet(file: IO[bytes]) -> bool:
    start = _peek(file, 0, 5)
    return start == b"PAR1\x15" or start[:4] == _peek(file, -4, 4) == b"PAR1"


def read_parquet(path: str, file: IO[bytes] | None, shows_progress: bool) -> SpooledFrame:
    """Read an open file, or else the folder at `path`."""
    batches = with_progress(_parquet_batches(path, file), shows_progress)
    try:
        return SpooledFrame.of_batches(map(_without_string_views, batches))
    except (OSError, pa.ArrowException) as error:
        raise ValueError(f"Cannot read {path!r} as Parquet: {error}") from None


def _parquet_batches(path: str, file: IO[bytes] | None) -> Iterator[pa.Table]:
    if file is None:
        import pyarrow.dataset as ds

        yield from batches_of(ds.dataset(Path(path).resolve(), partitioning="hive"))
        return
    reader = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
    if not reader.metadata.num_rows:
        yield reader.schema_arrow.empty_table()
    for batch in reader.iter_batches(batch_rows(len(reader.schema_arrow)), use_threads=False):
        yield pa.Table.from_batches([batch])


def _without_string_views(table: pa.Table) -> pa.Table:
    """Few of Arrow's functions take them."""
    columns = [
        column.cast(pa.large_string()) if str(column.type) == "string_view" else column
        for column in table.columns
    ]
    return pa.table(columns, table.column_names)
