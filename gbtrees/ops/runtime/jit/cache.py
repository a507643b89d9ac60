"""The kernels' cache on disk. Whatever state it is in, the worst outcome is compiling again.

Numba's own lists a function's entries in an index, and trusts what it reads. An empty or damaged
file then crashes, and two processes that compile at once can each list the other's code. Here each
entry is one file under a checksum, and is put in place in one step.
"""

import hashlib
import pickle
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

_CHECKSUM_BYTES = hashlib.sha256().digest_size


class KernelCache(FunctionCache):
    """Raises RuntimeError if no cache folder is writable."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        origin = numba.__version__, self._impl.locator.get_source_stamp()
        self._cache_file = _Entries(Path(self.cache_path), self._impl.filename_base, origin)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # such as a full disk, or a folder that has become read-only
            super().save_overload(signature, compiled)


class _Entries:
    """One kernel's files. The checksum covers their `origin` too, so a stale one fails it."""

    def __init__(self, folder: Path, name: str, origin: Any) -> None:
        self._folder, self._name, self._origin = folder, name, repr(origin).encode()

    def load(self, key: Any) -> Any:
        try:
            data = self._path(key).read_bytes()
        except OSError:
            return None
        checksum, content = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        if checksum != self._checksum(content):
            return None
        stored_key, compiled = pickle.loads(content)
        return compiled if stored_key == key else None

    def save(self, key: Any, compiled: Any) -> None:
        content, draft = dumps((key, compiled)), self._folder / f"{uuid.uuid4().hex}.tmp"
        try:
            draft.write_bytes(self._checksum(content) + content)
            draft.replace(self._path(key))
        finally:
            draft.unlink(missing_ok=True)

    def _path(self, key: Any) -> Path:
        digest = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        return self._folder / f"{self._name}.{digest}.nbc"

    def _checksum(self, content: bytes) -> bytes:
        return hashlib.sha256(self._origin + content).digest()
