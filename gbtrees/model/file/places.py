"""Where a model's file is read from or written to: a path, or an open binary file."""

import io
import os
import shutil
from pathlib import Path
from typing import IO, BinaryIO

from gbtrees.model.file.atomic_write import write_atomically

PathOrFile = str | os.PathLike[str] | IO[bytes]


def name_of(source: PathOrFile) -> str:
    """Return what an error calls it."""
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    return repr(os.fspath(name)) if isinstance(name, str | os.PathLike) else "The file"


def open_for_reading(source: PathOrFile) -> BinaryIO:
    """Return a file of our own, which can seek. A user's is read from where it stands."""
    if isinstance(source, str | os.PathLike):
        return Path(source).open("rb")
    _require_binary(source, "read")
    return io.BytesIO(source.read())


def write_to(target: PathOrFile, data: bytes) -> None:
    """A path is replaced in one step. A user's file is left open."""
    if isinstance(target, str | os.PathLike):
        write_atomically(target, data)
        return
    _require_binary(target, "write")
    shutil.copyfileobj(io.BytesIO(data), target)


def _require_binary(file: object, method: str) -> None:
    if isinstance(file, io.TextIOBase):
        raise TypeError(f'A model is not text. Open its file in the mode "{method[0]}b".')
    if not hasattr(file, method):
        advice = " Wrap bytes in io.BytesIO." if isinstance(file, bytes) else ""
        raise TypeError(
            f"path must be a path or an open file; found {type(file).__name__}.{advice}"
        )
