"""The cache of freed blocks of a GPU's memory."""

import pytest

from stagec import OutOfMemoryError
from stagec.runtime.cuda.allocator import allocate, cached_bytes, size_class
from stagec.runtime.cuda.devices import TrackedStream
from stagec.runtime.cuda.interface import LEGACY_STREAM
from tests.gpu.simulator import Simulator

pytestmark = pytest.mark.quick


def test_a_dropped_block_serves_the_next_request(gpu):
    stream = TrackedStream(gpu, LEGACY_STREAM)
    held, address = allocate(stream, 1000, "x"), allocate(stream, 1000, "x").address
    assert allocate(stream, 1000, "x").address == address != held.address
    assert (gpu.counts["allocate"], gpu.counts["free"]) == (2, 0)


def test_classes_waste_at_most_an_eighth():
    for nbytes in (1, 512, 513, 4097, 10**6, 2**33 + 1):
        assert nbytes <= size_class(nbytes) <= max(nbytes * 9 / 8, nbytes + 511)


def test_the_cache_goes_before_memory_runs_out():
    stream = TrackedStream(gpu := Simulator(memory_bytes=100_000), LEGACY_STREAM)
    held = allocate(stream, 50_000, "x")
    allocate(stream, 20_000, "x")
    assert cached_bytes(gpu) == 20_000
    other = allocate(stream, 40_000, "x")
    assert (cached_bytes(gpu), gpu.allocated_bytes) == (0, 90_000)
    for nbytes in (20_000, 2**70):
        with pytest.raises(OutOfMemoryError, match=f"for a test: it takes {nbytes} bytes"):
            allocate(stream, nbytes, "a test")
    assert held.address != other.address


def test_sizes_that_keep_changing_do_not_fill_the_gpu():
    stream = TrackedStream(gpu := Simulator(memory_bytes=100_000), LEGACY_STREAM)
    for nbytes in range(1000, 1100):
        allocate(stream, nbytes, "x")
        assert gpu.allocated_bytes < 27_000
