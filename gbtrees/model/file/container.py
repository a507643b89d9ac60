"""The model file's container: a JSON header and arrays in a zip archive.

It holds no code, and its entries can swell only so far, so a small file cannot fill the memory.
`gbtrees.model.file.pages` says how the arrays are stored.
"""

import io
import json
import math
import os
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

from gbtrees.model.file import pages
from gbtrees.ops.arrays import Array

FORMAT = "gbtrees"
VERSION = 3

_HEADER = "header.json"
_LEVEL = 1  # of the header's compression
_PAGES = ("pages/kinds", "pages/raw", "pages/deflated")
_DTYPES = {name: np.dtype(name) for name in ("int32", "int64", "float32", "float64")}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class FormatError(ValueError):
    """The bytes are not a model that this release can open. The message completes a sentence."""


def pack(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> bytes:
    layouts = {
        name: {"dtype": _DTYPE_NAMES[array.dtype], "shape": array.shape}
        for name, array in arrays.items()
    }
    text = json.dumps({"format": FORMAT, "version": VERSION, **header, "arrays": layouts}).encode()
    data = _zipped(text, list(arrays.values()), may_shrink=True)
    if len(text) + sum(array.nbytes for array in arrays.values()) <= _most_bytes_from(len(data)):
        return data
    return _zipped(text, list(arrays.values()), may_shrink=False)


def json_to_array(data: Any) -> Array:
    """Return JSON data as an array, four bytes to an integer, for a part that has no header."""
    text = json.dumps(data).encode()
    return np.frombuffer(text + b" " * (-len(text) % 4), "<i4").astype(np.int32)


def json_from_array(words: Array) -> Any:
    return json.loads(words.astype("<i4").tobytes())


def _zipped(header: bytes, arrays: Sequence[Array], may_shrink: bool) -> bytes:
    """The entries are undated, so that equal models give equal bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        method = zipfile.ZIP_DEFLATED if may_shrink else zipfile.ZIP_STORED
        archive.writestr(zipfile.ZipInfo(_HEADER), header, method, _LEVEL)
        for name, data in zip(_PAGES, pages.encode(arrays, may_shrink), strict=True):
            archive.writestr(zipfile.ZipInfo(name), data)
    return buffer.getvalue()


def _most_bytes_from(file_size: int) -> int:
    return max(100 * file_size, 1 << 26)


def unpack(file: BinaryIO) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the header and the arrays, or a FormatError."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if file.read(4) != b"PK\3\4":
        raise FormatError("is not a gbtrees model file" if size else "is empty")
    try:
        with zipfile.ZipFile(file) as archive:
            header = _read_header(archive, size)
            layouts = header.pop("arrays")
            if _PAGES[0] in archive.namelist():
                return header, _read_pages(archive, layouts, size)
            return header, {name: _read_entry(archive, name, **layouts[name]) for name in layouts}
    except FormatError:
        raise
    except Exception as error:  # zipfile and json have no common error for bad bytes
        raise FormatError(f"is truncated or damaged ({error})") from error


def _read_header(archive: zipfile.ZipFile, size: int) -> dict[str, Any]:
    entries = archive.infolist()
    if _HEADER not in archive.namelist():
        raise FormatError("is not a gbtrees model file")
    is_known = all(e.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for e in entries)
    if not is_known or sum(entry.file_size for entry in entries) > _most_bytes_from(size):
        raise FormatError("is damaged (its entries are too large, or compressed in another way)")
    header = json.loads(_read(archive, _HEADER))
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise FormatError("is not a gbtrees model file")
    if header["version"] > VERSION:
        raise FormatError(
            f"has format version {header['version']}, which is newer than this gbtrees reads "
            f"(up to {VERSION}). Upgrade gbtrees"
        )
    if header["version"] < 1:
        raise ValueError(f"there is no format version {header['version']}")
    return header


def _read(archive: zipfile.ZipFile, name: str) -> bytes:
    with archive.open(name) as entry:
        return entry.read(archive.getinfo(name).file_size + 1)  # unbounded, it would inflate all


def _read_pages(
    archive: zipfile.ZipFile, layouts: Mapping[str, Any], size: int
) -> dict[str, Array]:
    n_bytes = sum(_count_bytes(**layout) for layout in layouts.values())
    if n_bytes > _most_bytes_from(size):
        raise FormatError("is damaged (its arrays are too large)")
    arrays = {name: np.empty(**layout) for name, layout in layouts.items()}
    pages.decode(list(arrays.values()), *(_read(archive, name) for name in _PAGES))
    return arrays


def _count_bytes(dtype: str, shape: list[int]) -> int:
    if dtype not in _DTYPES or set(map(type, shape)) != {int} or min(shape) < 0:
        raise ValueError(f"an array has dtype {dtype!r} and shape {shape}")
    return math.prod(shape) * _DTYPES[dtype].itemsize


def _read_entry(
    archive: zipfile.ZipFile, name: str, dtype: str, shape: list[int], in_planes: bool = False
) -> Array:
    """Return an array that has an entry to itself, as in versions 1 and 2."""
    items = np.frombuffer(_read(archive, name), np.uint8).reshape(_count_bytes(dtype, shape))
    stored = np.dtype(dtype).newbyteorder("<")
    items = np.stack([*items.reshape(stored.itemsize, -1)], axis=1) if in_planes else items.copy()
    return items.view(stored).reshape(shape).astype(dtype, copy=False)
