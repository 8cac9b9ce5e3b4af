"""Writes through the views of tensors on a GPU."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from stagec import Accelerator, BufferType, InvalidValueError, Tensor, TensorType, compilation

GPU = Accelerator()


def test_a_view_is_written_as_a_buffer():
    def put(cache, row):
        cache[np.array([2, 0, 2]), np.array([1, 1, 1])] = row

    specs = BufferType("int32", [3, 3], GPU), TensorType("int32", [3], GPU)
    run, row = compilation.compile(put)(*specs), np.int32([4, 5, 6])
    expected = np.zeros((3, 3, 3), np.int32)
    caches = Tensor(expected, device=GPU)
    for key in (0, 1, (..., 0)):  # Aligned, misaligned, and with gaps.
        run(caches[key], row)
        put(expected[key], row)
    assert_array_equal(caches, expected)
    with pytest.raises(InvalidValueError, match="overlaps"):
        run(caches[0], caches[0, 1])


def test_a_view_is_shared_through_dlpack():
    x = Tensor([[1, 2], [3, 4]], device=GPU)
    column = Tensor.from_dlpack(x.T[1])
    column += 10
    x[0] *= 2
    assert (x.tolist(), column.tolist()) == ([[2, 24], [3, 14]], [24, 14])
