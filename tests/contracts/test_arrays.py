import numpy as np
import pytest

from vla_rl.contracts.observation import flipped


@pytest.mark.parametrize("axes", [[], [1], [2], [1, 2]])
@pytest.mark.parametrize("shape", [(2, 5, 4, 3), (2, 1, 1, 3), (2, 5, 4, 4), (2, 5, 3)])
def test_a_flip_is_numpys_in_memory_that_torch_accepts(shape, axes):
    array = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
    found = flipped(array, axes)
    assert np.array_equal(found, np.flip(array, tuple(axes))) and found.dtype == np.uint8
    assert found.flags.c_contiguous and min(found.strides) > 0


def test_flipping_a_flipped_view_copies_nothing():
    array = np.zeros((2, 5, 4, 3), np.uint8)
    assert np.shares_memory(flipped(array[:, ::-1, ::-1], [1, 2]), array)
