"""Bytes in and out: archives, text encodings, standard streams, and outputs that do no harm."""

import io
import os
import re
import sys
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import chardet
from xopen import xopen

from gbtrees.cli.messages import listed
from gbtrees.model.file.atomic_write import write_atomically

STANDARD_STREAM = "-"

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_OTHER_SCRIPTS = ["cp1251", "cp932", "gb18030", "cp949", "big5"]
_WORKBOOK = "it is a spreadsheet workbook, which you can save as CSV"


class OutputClosedError(Exception):
    """Whoever read standard output has had enough."""


def read_bytes(path: str) -> bytes:
    """Return the content of a file or of standard input, unpacked if it is compressed."""
    data = sys.stdin.buffer.read() if path == STANDARD_STREAM else Path(path).read_bytes()
    try:
        return _unpack(data)
    except Exception as error:  # each decompressor has its own kinds
        raise ValueError(f"Cannot read {path!r}: {error}.") from None


def _unpack(data: bytes) -> bytes:
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise ValueError(_WORKBOOK)
    if data.startswith(b"PK\3\4"):
        return _only_member(data)
    with xopen(io.BytesIO(data), "rb", threads=0) as file:
        return file.read()


def _only_member(data: bytes) -> bytes:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        names = [n for n in archive.namelist() if not (n.endswith("/") or "__MACOSX" in n)]
        if {"[Content_Types].xml", "content.xml"} & set(names):
            raise ValueError(_WORKBOOK)
        if "header.json" in names:
            raise ValueError("it is a model file, where a table was expected")
        if len(names) != 1:
            raise ValueError(f"it is an archive of {listed(names)}, so unpack the one you mean")
        return archive.read(names[0])


def to_utf8(data: bytes, path: str, encoding: str | None = None) -> tuple[bytes, str]:
    """Return the text in UTF-8 without a byte-order mark, and the name of the encoding that
    it had.
    """
    if encoding is None and data.isascii() and b"\0" not in data[:100]:
        return data, "utf-8"
    if encoding is None:
        # A lone accent or currency sign is too little for the detector to tell scripts by.
        others = _OTHER_SCRIPTS if re.search(rb"[\x80-\xff]{4}", data) else []
        found = chardet.detect(
            data, max_bytes=len(data), include_encodings=_ENCODINGS + others, compat_names=False
        )
        if (encoding := found["encoding"]) is None:
            raise ValueError(f"{path!r} is not text, or needs --encoding.")
    try:
        text = data.decode(encoding)
        is_ready = encoding == "utf-8" and not text.startswith("\ufeff")
        return data if is_ready else text.removeprefix("\ufeff").encode(), encoding
    except (LookupError, UnicodeError) as error:
        raise ValueError(f"Cannot read {path!r} as {encoding}: {error}.") from None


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


@contextmanager
def naming_output(path: str) -> Iterator[None]:
    """The system's error would name the temporary file."""
    try:
        yield
    except OSError as error:
        raise OSError(f"Cannot write {path!r}: {error.strerror or error}.") from error


def write_bytes(path: str, data: bytes) -> None:
    if path != STANDARD_STREAM:
        with naming_output(path):
            write_atomically(path, data)
    elif hasattr(sys.stdout, "buffer"):
        _write_standard_output(memoryview(data))
    else:
        sys.stdout.write(data.decode())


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
