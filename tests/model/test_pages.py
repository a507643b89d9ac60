"""The arrays of a model file come back bit for bit, from few bytes."""

import io

import numpy as np
import pytest

from gbtrees.model.file import container, pages


def samples(size):
    rng = np.random.default_rng(size)
    return {
        "noise": rng.normal(size=(size, 2)),
        "half zeros": np.where(np.arange(size) < size // 2, 0, rng.random(size)).astype(np.float32),
        "small": rng.integers(-1, 3, size, np.int32),
        "zeros": np.zeros(size, np.int64),
        "strided": np.full((3, size), np.nan).T,
    }


@pytest.mark.parametrize("size", [0, 1, 63, pages.PAGE, 3 * pages.PAGE + 1])
def test_arrays_come_back_bit_for_bit(size):
    arrays = samples(size)
    _, read = container.unpack(io.BytesIO(container.pack({}, arrays)))
    for name, array in arrays.items():
        assert (read[name].dtype, read[name].shape) == (array.dtype, array.shape)
        assert read[name].tobytes() == array.tobytes()


def test_zeros_and_small_integers_take_little_room():
    arrays = samples(100_000)
    assert len(container.pack({}, {name: arrays[name] for name in ("small", "zeros")})) < 100_000


def test_a_model_that_would_swell_too_far_is_stored_whole():
    data = container.pack({}, {"zeros": np.zeros(9 << 20)})
    assert container.unpack(io.BytesIO(data))[1]["zeros"].shape == (9 << 20,)


@pytest.mark.parametrize("part", range(3))
def test_pages_that_do_not_fit_their_arrays_are_refused(part):
    arrays = list(samples(3000).values())
    parts = list(pages.encode(arrays))
    parts[part] = parts[part][: len(parts[part]) // 2]
    with pytest.raises(ValueError, match="do not fit"):
        pages.decode([np.empty(array.shape, array.dtype) for array in arrays], *parts)
