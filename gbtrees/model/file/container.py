"""The model file's container: a JSON header and arrays in a zip archive.

It holds no code, and its entries can swell only so far, so a small file cannot fill the memory.
An array is stored in *planes*: the first byte of all its items, then the second, and so on. High
bytes are much alike, so that compresses far better.
"""

import io
import json
import os
import zipfile
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from gbtrees.ops.arrays import Array

FORMAT = "gbtrees"
VERSION = 3

_HEADER = "header.json"
_LEVEL = 3  # of compression: higher ones take several times as long, and save 2%
_DTYPES = ("int32", "int64", "float32", "float64")


class FormatError(ValueError):
    """The bytes are not a model that this release can open. The message completes a sentence."""


def pack(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> bytes:
    layouts = {
        name: {"dtype": array.dtype.name, "shape": array.shape, "in_planes": True}
        for name, array in arrays.items()
    }
    text = json.dumps({"format": FORMAT, "version": VERSION, **header, "arrays": layouts})
    entries = {_HEADER: text.encode()} | {name: _planes_of(a) for name, a in arrays.items()}
    data = _zipped(entries, zipfile.ZIP_DEFLATED)
    may_swell = sum(map(len, entries.values())) <= _most_bytes_from(len(data))
    return data if may_swell else _zipped(entries, zipfile.ZIP_STORED)


def json_to_array(data: Any) -> Array:
    """Return JSON data as an array, four bytes to an integer, for a part that has no header."""
    text = json.dumps(data).encode()
    return np.frombuffer(text + b" " * (-len(text) % 4), "<i4").astype(np.int32)


def json_from_array(words: Array) -> Any:
    return json.loads(words.astype("<i4").tobytes())


def _planes_of(array: Array) -> bytes:
    items = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1, 1)
    return items.view(np.uint8).T.tobytes()


def _zipped(entries: Mapping[str, bytes], method: int) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in entries.items():  # undated, so that equal models give equal bytes
            archive.writestr(zipfile.ZipInfo(name), data, method, _LEVEL)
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
            layouts = header.pop("arrays").items()
            return header, {
                name: _as_array(_read(archive, name), **layout) for name, layout in layouts
            }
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


def _as_array(data: bytes, dtype: str, shape: list[int], in_planes: bool = False) -> Array:
    if dtype not in _DTYPES or min(shape) < 0:
        raise ValueError(f"an array has dtype {dtype!r} and shape {shape}")
    stored = np.dtype(dtype).newbyteorder("<")
    items = np.frombuffer(data, np.uint8)
    items = np.stack([*items.reshape(stored.itemsize, -1)], axis=1) if in_planes else items.copy()
    return items.view(stored).reshape(shape).astype(dtype, copy=False)
