"""Bytes in and out: archives, text encodings, standard streams, and outputs that do no harm."""

import io
import os
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import chardet
from xopen import xopen

from gbtrees.cli.messages import listed
from gbtrees.model.file.atomic_write import write_atomically

STANDARD_STREAM = "-"

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_OTHER_SCRIPTS = ["cp1251", "cp932", "gb18030", "cp949", "big5"]
_PART_BYTES, _SAMPLE_BYTES = 1 << 20, 1 << 24
_WORKBOOK = "it is a spreadsheet workbook, which you can save as CSV"


class OutputClosedError(Exception):
    """Whoever read standard output has had enough."""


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
            unpacked = stack.enter_context(_unpacking(file))
            file = file if unpacked is file else copy_of(unpacked)
        except Exception as error:  # each decompressor has its own kinds
            raise ValueError(f"Cannot read {path!r}: {error}.") from None
        yield file


def bytes_at(file: IO[bytes], start: int, size: int) -> bytes:
    """Return some bytes, counted from the end if `start` is negative, and go back to the first."""
    file.seek(max(file.seek(0, os.SEEK_END) + start, 0) if start < 0 else start)
    data = file.read(size)
    file.seek(0)
    return data


def _unpacking(file: Any) -> Any:
    if (start := bytes_at(file, 0, 4)) == b"\xd0\xcf\x11\xe0":
        raise ValueError(_WORKBOOK)
    if start != b"PK\3\4":
        return xopen(file, "rb", threads=0)
    archive = zipfile.ZipFile(file)
    names = [n for n in archive.namelist() if not (n.endswith("/") or "__MACOSX" in n)]
    if {"[Content_Types].xml", "content.xml"} & set(names):
        raise ValueError(_WORKBOOK)
    if "header.json" in names:
        raise ValueError("it is a model file, where a table was expected")
    if len(names) != 1:
        raise ValueError(f"it is an archive of {listed(names)}, so unpack the one you mean")
    return archive.open(names[0])


def encoding_of(file: IO[bytes], path: str) -> str:
    """Return the encoding of a text, going by the first part of it that is not ASCII."""
    parts = iter(lambda: file.read(_SAMPLE_BYTES), b"")
    data = next((one for one in parts if not one.isascii() or b"\0" in one[:100]), b"")
    data += file.readline(_SAMPLE_BYTES)
    file.seek(0)
    if not data:
        return "utf-8"
    # A lone accent or currency sign is too little for the detector to tell scripts by.
    others = _OTHER_SCRIPTS if re.search(rb"[\x80-\xff]{4}", data) else []
    found = chardet.detect(
        data, max_bytes=len(data), include_encodings=_ENCODINGS + others, compat_names=False
    )
    if (encoding := found["encoding"]) is None:
        raise ValueError(f"{path!r} is not text, or needs --encoding.")
    return encoding


def in_utf8(file: IO[bytes], encoding: str) -> Iterator[bytes]:
    """Yield a text in parts, in UTF-8 without a byte-order mark."""
    try:
        text = io.TextIOWrapper(file, encoding, newline="")
        yield text.read(_PART_BYTES).removeprefix("\ufeff").encode()
        while part := text.read(_PART_BYTES):
            yield part.encode()
    except (LookupError, UnicodeError) as error:
        raise ValueError(f"It is not text in {encoding}: {error}.") from None


def check_output(path: str, inputs: Iterable[str | None]) -> None:
    """Refuse, before any work is done, a path that cannot be written or that is an input."""
    if path == STANDARD_STREAM:
        return
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write {path!r}: it exists, and is not a regular file.")
    if not target.parent.is_dir():
        raise OSError(f"Cannot write {path!r}: its folder does not exist.")
    if not os.access(target.parent, os.W_OK | os.X_OK):
        raise OSError(f"Cannot write {path!r}: its folder is not writable.")
    for source in filter(None, inputs):
        if target.exists() and os.access(source, os.F_OK) and target.samefile(source):
            raise ValueError(f"The output {path!r} is also an input. Give it another name.")
        if Path(source).is_dir() and target.is_relative_to(Path(source).resolve()):
            raise ValueError(f"The output {path!r} is in the folder of data. Put it elsewhere.")


@contextmanager
def naming_output(path: str) -> Iterator[None]:
    """The system's error would name the temporary file."""
    try:
        yield
    except OSError as error:
        raise OSError(f"Cannot write {path!r}: {error.strerror or error}.") from error


def write_bytes(path: str, data: bytes | IO[bytes]) -> None:
    file = io.BytesIO(data) if isinstance(data, bytes) else data
    if path != STANDARD_STREAM:
        with naming_output(path):
            write_atomically(path, file)
    elif hasattr(sys.stdout, "buffer"):
        while part := file.read(_PART_BYTES):
            _write_standard_output(memoryview(part))
    else:
        sys.stdout.write(file.read().decode())


def _write_standard_output(remaining: memoryview) -> None:
    try:
        while remaining:  # an unbuffered stream may take only a part
            remaining = remaining[sys.stdout.buffer.write(remaining) :]
        sys.stdout.buffer.flush()
    except OSError as error:
        # Python flushes it once more as it exits, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise OutputClosedError from None
        raise OSError(f"Cannot write to standard output: {error.strerror}.") from error
