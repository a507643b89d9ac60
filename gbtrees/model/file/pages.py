"""Arrays as the bytes of a model file: small, and quick to write and to read.

An array is stored in *planes*: the lowest byte of all its items, then the next, and so on. Each
plane is cut into *pages*. Most pages are all zeros, and are left out, or are the noise in the low
digits of floats, which no compressor could shrink. Only the others are deflated.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gbtrees.ops.arrays import Array, Array1
from gbtrees.ops.runtime.intrinsics import stack_array
from gbtrees.ops.runtime.kernels import inlined, kernel

try:  # the same format, several times as fast
    from zlib_ng import zlib_ng as zlib
except ImportError:
    import zlib  # type: ignore[no-redef]

PAGE = 1024  # bytes; a plane's last page may be shorter
ZEROS, RAW, DEFLATED = range(3)  # the kinds of page

_SAMPLE = 64  # bytes of a page, among which noise has 57 different ones
_FEWEST_IN_NOISE = 48
_KINDS = 0  # which place of the cursors counts pages. The others count each kind's bytes

Words = Array1[np.uint32] | Array1[np.uint64]


class Pages(NamedTuple):
    """The kind of each page, and the bytes of the pages of two kinds, end to end."""

    kinds: Array1[np.uint8]
    raw: Array1[np.uint8]
    deflated: Array1[np.uint8]


def encode(arrays: Sequence[Array], may_shrink: bool = True) -> tuple[bytes, bytes, bytes]:
    """Return the fields of the `Pages` of some arrays, as a file stores them."""
    n_bytes = sum(array.nbytes for array in arrays)
    pages = Pages(*(np.empty(size, np.uint8) for size in (_count_pages(arrays), n_bytes, n_bytes)))
    cursors = np.zeros(3, np.int64)
    for array in arrays:
        _write_pages(_words_of(np.ascontiguousarray(array)), may_shrink, pages, cursors)
    # Longer matches than runs of one byte are rare in planes, and slow to look for.
    compressor = zlib.compressobj(1, strategy=zlib.Z_RLE)
    deflated = compressor.compress(pages.deflated[: cursors[DEFLATED]].data) + compressor.flush()
    return pages.kinds.tobytes(), pages.raw[: cursors[RAW]].tobytes(), deflated


def decode(arrays: Sequence[Array], kinds: bytes, raw: bytes, deflated: bytes) -> None:
    """Fill new arrays with what `encode` returned, or raise ValueError or `zlib.error`."""
    inflated = zlib.decompressobj().decompress(deflated, sum(array.nbytes for array in arrays) + 1)
    pages = Pages(*(np.frombuffer(part, np.uint8) for part in (kinds, raw, inflated)))
    cursors = np.zeros(3, np.int64)
    is_sound = len(kinds) == _count_pages(arrays)
    is_sound = is_sound and all(_read_pages(pages, cursors, _words_of(array)) for array in arrays)
    if not (is_sound and cursors.tolist() == list(map(len, pages))):
        raise ValueError("its pages do not fit its arrays")


def _count_pages(arrays: Iterable[Array]) -> int:
    return sum(-(-array.size // PAGE) * array.itemsize for array in arrays)


def _words_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint32 if array.itemsize == 4 else np.uint64)


@inlined
def _is_noise(page: Array, is_seen: Array) -> bool:
    for byte in range(256):
        is_seen[byte] = 0
    for i in range(_SAMPLE):
        is_seen[page[i * len(page) // _SAMPLE]] = 1
    n_different = 0
    for byte in range(256):
        n_different += is_seen[byte]
    return n_different >= _FEWEST_IN_NOISE


@kernel
def _write_pages(words: Words, may_shrink: bool, pages: Pages, cursors: Array1[np.int64]) -> None:
    is_seen = stack_array(256, np.uint8)
    used_bits = np.uint64(0)
    for i in range(len(words)):
        used_bits |= words[i]
    for plane in range(words.itemsize):
        shift = np.uint64(8 * plane)
        for start in range(0, len(words), PAGE):
            kind = ZEROS
            if np.uint8(used_bits >> shift) or not may_shrink:
                part = words[start : start + PAGE]
                page = pages.deflated[cursors[DEFLATED] : cursors[DEFLATED] + len(part)]
                union = np.uint8(0)
                for i in range(len(part)):
                    page[i] = byte = np.uint8(part[i] >> shift)
                    union = np.uint8(union | byte)
                if not may_shrink or (union and _is_noise(page, is_seen)):
                    kind = RAW
                    raw = pages.raw[cursors[RAW] :]
                    for i in range(len(page)):
                        raw[i] = page[i]
                elif union:
                    kind = DEFLATED
                if kind != ZEROS:
                    cursors[kind] += len(page)
            pages.kinds[cursors[_KINDS]] = kind
            cursors[_KINDS] += 1


@kernel
def _read_pages(pages: Pages, cursors: Array1[np.int64], words: Words) -> int:
    """Return 1, or else 0 if a page is of no kind, or if the bytes run out."""
    for i in range(len(words)):
        words[i] = 0
    for plane in range(words.itemsize):
        shift = np.uint64(8 * plane)
        for start in range(0, len(words), PAGE):
            kind = pages.kinds[cursors[_KINDS]]
            cursors[_KINDS] += 1
            if kind == ZEROS:
                continue
            part = words[start : start + PAGE]
            source = pages.raw if kind == RAW else pages.deflated
            if kind > DEFLATED or cursors[kind] + len(part) > len(source):
                return 0
            page = source[cursors[kind] :]
            for i in range(len(part)):
                part[i] |= np.uint64(page[i]) << shift
            cursors[kind] += len(part)
    return 1
