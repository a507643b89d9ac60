"""A file that is replaced keeps its permissions, and its temporary file never has wider ones."""

import os
import stat
from unittest import mock

import pytest

from gbtrees.model.file.atomic_write import write_atomically

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")

REFUSED = PermissionError(1, "refused")


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def path(tmp_path):
    umask = os.umask(0o022)
    write_atomically(tmp_path / "file", b"old")
    yield tmp_path / "file"
    os.umask(umask)


def test_a_new_file_follows_the_umask(path):
    assert mode_of(path) == 0o644


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o604, 0o664, 0o400])
def test_the_temporary_file_is_created_no_wider_than_the_file_it_replaces(path, mode):
    created, os_open = [], os.open

    def watched(*arguments, **options):
        descriptor = os_open(*arguments, **options)
        created.append(stat.S_IMODE(os.fstat(descriptor).st_mode))
        return descriptor

    path.chmod(mode)
    os.utime(path, (0, 0))
    with mock.patch("os.open", watched):
        write_atomically(path, b"new")
    assert [first & ~mode for first in created] == [0]
    assert (path.read_bytes(), mode_of(path)) == (b"new", mode)
    assert path.stat().st_mtime > 0


@pytest.mark.parametrize("mode", [0o600, 0o644])
def test_a_file_is_replaced_where_chmod_is_refused(path, mode):
    path.chmod(mode)
    with mock.patch("os.chmod", side_effect=REFUSED):
        write_atomically(path, b"new")
    assert (path.read_bytes(), mode_of(path)) == (b"new", mode)


def test_the_rights_of_one_group_do_not_pass_to_another(path):
    group = path.stat().st_gid + 1
    try:
        os.chown(path, -1, group)
    except OSError:
        pytest.skip("needs a second group")
    path.chmod(0o640)
    write_atomically(path, b"new")
    assert (path.stat().st_gid, mode_of(path)) == (group, 0o640)
    with mock.patch("os.chown", side_effect=REFUSED):
        write_atomically(path, b"newer")
    assert mode_of(path) == 0o600
