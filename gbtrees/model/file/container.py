"""The model file's container: a JSON header and raw arrays in an uncompressed zip archive.

It holds no code, and nothing is allocated on the header's word: every array is read from bytes
that are really in the file, under zip's checksum.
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
VERSION = 2

_HEADER = "header.json"
_DTYPES = ("int32", "int64", "float32", "float64")


class FormatError(ValueError):
    """The bytes are not a model that this release can open. The message completes a sentence."""


def pack(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> bytes:
    layouts = {name: {"dtype": a.dtype.name, "shape": a.shape} for name, a in arrays.items()}
    text = json.dumps({"format": FORMAT, "version": VERSION, **header, "arrays": layouts})
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_HEADER), text)  # undated: equal models, equal bytes
        for name, array in arrays.items():
            little_endian = array.astype(array.dtype.newbyteorder("<"), copy=False)
            archive.writestr(zipfile.ZipInfo(name), little_endian.tobytes())
    return buffer.getvalue()


def unpack(file: BinaryIO) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the header and the arrays, or a FormatError."""
    size, is_zip = file.seek(0, os.SEEK_END), file.seek(0) == 0 and file.read(4) == b"PK\3\4"
    if not is_zip:
        raise FormatError("is not a gbtrees model file" if size else "is empty")
    try:
        with zipfile.ZipFile(file) as archive:
            header = _read_header(archive, size)
            layouts = header.pop("arrays").items()
            return header, {
                name: _as_array(archive.read(name), **layout) for name, layout in layouts
            }
    except FormatError:
        raise
    except Exception as error:  # zipfile and json have no common error for bad bytes
        raise FormatError(f"is truncated or damaged ({error})") from error


def _read_header(archive: zipfile.ZipFile, size: int) -> dict[str, Any]:
    entries = archive.infolist()
    if _HEADER not in archive.namelist():
        raise FormatError("is not a gbtrees model file")
    if (
        any(entry.compress_type for entry in entries)
        or sum(e.compress_size for e in entries) > size
    ):
        raise FormatError("is damaged (its entries are compressed, or larger than the file)")
    header = json.loads(archive.read(_HEADER))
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


def _as_array(data: bytes, dtype: str, shape: list[int]) -> Array:
    if dtype not in _DTYPES or min(shape) < 0:
        raise ValueError(f"an array has dtype {dtype!r} and shape {shape}")
    return np.frombuffer(data, np.dtype(dtype).newbyteorder("<")).reshape(shape).astype(dtype)
