"""Replacing a file in one step, without showing its contents to anyone new."""

import io
import os
import shutil
import stat
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO


def write_atomically(path: str | os.PathLike[str], data: bytes | IO[bytes]) -> None:
    """After a crash or a full disk, `path` holds either all of `data` or what it held before.

    A file that is replaced keeps its group and permissions, as far as the system lets us set them.
    At no time can `data` be read by someone who could not read that file.
    """
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {os.fspath(path)!r}: its folder does not exist.")
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write {os.fspath(path)!r}: it exists, and is not a regular file.")
    temporary = target.with_name(f".gbtrees-{uuid.uuid4().hex}.tmp")
    try:
        with open(temporary, "xb", opener=partial(os.open, mode=_first_mode(target))) as file:
            with suppress(OSError):  # The target may be new, and some mounts refuse chmod.
                _copy_permissions(target, temporary)
            shutil.copyfileobj(io.BytesIO(data) if isinstance(data, bytes) else data, file)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _first_mode(target: Path) -> int:
    """Return the mode to create the temporary file with.

    That file may start in another group than `target`, so its group and everyone else get only the
    rights that both have on `target`.
    """
    if not target.exists():
        return 0o666
    mode = target.stat().st_mode
    common = mode & (mode >> 3) & stat.S_IRWXO
    return mode & stat.S_IRWXU | common << 3 | common


def _copy_permissions(target: Path, temporary: Path) -> None:
    """Copy the group first, since the mode and the access list would be wrong for another one."""
    if (group := target.stat().st_gid) != temporary.stat().st_gid:
        shutil.chown(temporary, group=group)
    shutil.copystat(target, temporary)
