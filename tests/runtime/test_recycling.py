"""Large results reuse memory, but never that of an array that is still alive."""

import numpy as np

from stagec.ir.dtypes import DType
from stagec.runtime.arrays.memory import address_of
from stagec.runtime.arrays.recycling import result_allocator

SHAPE = (513, 1021)


def test_a_dropped_result_gives_its_memory_to_the_next():
    first = result_allocator(SHAPE, DType.float32)()
    first[...] = 7
    address = address_of(first)
    del first
    second = result_allocator(SHAPE, DType.float32)()
    assert address_of(second) == address
    assert (second == 7).all()


def test_any_view_keeps_the_memory():
    for view_of in (lambda x: x[5:].T, memoryview, np.from_dlpack):
        view = view_of(result_allocator(SHAPE, DType.float32)())
        others = [result_allocator(SHAPE, DType.float32)() for _ in range(5)]
        assert not any(np.shares_memory(view, other) for other in others)
