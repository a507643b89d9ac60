"""A write that the system cuts short leaves the earlier file whole."""

import multiprocessing
import os
import signal

import pytest
from inside import assert_same_model
from samples import estimator_for, numbers

import gbtrees
from gbtrees.training.checkpoints import FILE_NAME

resource = pytest.importorskip("resource")

X, Y = numbers(300)
FAILED = 7


def cut_short(write, is_killed):
    """No file may pass 1,000 bytes, as on a full disk. The process may die at that very point."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if is_killed else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    try:
        write()
    except OSError:
        os._exit(FAILED)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize("is_checkpoint", [False, True])
def test_the_earlier_file_outlives_a_full_disk_or_a_kill(tmp_path, is_checkpoint, is_killed):
    path = tmp_path / FILE_NAME
    model = estimator_for(n_estimators=3, checkpoint_dir=tmp_path, warm_start=True).fit(X, Y)
    earlier, longer = path.read_bytes(), estimator_for(n_estimators=6).fit(X, Y)
    model.set_params(n_estimators=6)
    write = (lambda: model.fit(X, Y)) if is_checkpoint else (lambda: longer.save(path))
    child = multiprocessing.get_context("fork").Process(target=cut_short, args=(write, is_killed))
    child.start()
    child.join(120)
    assert child.exitcode == (-signal.SIGXFSZ if is_killed else 0 if is_checkpoint else FAILED)
    assert path.read_bytes() == earlier
    assert is_killed or [*tmp_path.iterdir()] == [path]
    write()
    assert_same_model(gbtrees.load(path), longer)
