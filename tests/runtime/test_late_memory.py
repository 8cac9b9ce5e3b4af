"""Values whose sizes depend on data get their memory during a run, and give all of it back."""

import ctypes
import linecache

import numpy as np
import pytest

from stagec import OutOfMemoryError, OutOfRangeError, ShapeError, TensorType, compilation
from stagec import functional as F
from stagec.compiler import driver
from stagec.runtime import steps
from stagec.runtime.arrays import recycling
from tests.kernels.harness import (
    Compiled,
    assert_close,
    is_the_same_with_any_threads,
    normal,
    softmax,
)

COUNT = TensorType("int64", [])


def one(number):
    return np.array(number, np.int64)


def line_of(error):
    return linecache.getline(error.location.file, error.location.line)


@pytest.fixture(scope="module")
def squares():
    """The rows of an `n` by `n` matrix, each sorted, from the one at `row` on."""

    def program(n, divisor, row):
        line = F.arange(n)
        square = F.sort(F.astype(line[:, None] - line, F.float32))
        parts = F.zeros([line.shape[0] // F.arange(divisor).shape[0]])
        return square[row], square, parts

    return compilation.compile(program)(COUNT, COUNT, COUNT)


def test_sizes_that_cannot_be_had_are_errors(squares):
    for n in (2**20, 2**32, 2**62, 2**63 - 1):
        with pytest.raises(OutOfMemoryError, match=rf"'#\d'.*, with #\d = {n}\n") as raised:
            squares(one(n), one(1), one(0))
        assert "F.arange(n)" in line_of(raised.value) or "F.sort" in line_of(raised.value)
    with pytest.raises(ShapeError, match=r"//.* is divided by zero, with .*#\d = 0") as raised:
        squares(one(3), one(0), one(0))
    assert "F.zeros" in line_of(raised.value)
    with pytest.raises(OutOfRangeError, match=r"index 3 is out of range .* size 3"):
        squares(one(3), one(1), one(3))
    row, square, parts = squares(one(3), one(2), one(1))
    assert (row.tolist(), square.shape, parts.shape) == ([-1, 0, 1], (3, 3), (1,))


@pytest.mark.cpu_only
def test_a_frequent_call_explains_a_result_that_cannot_be_made():
    run = compilation.compile(lambda n, m: F.ones((n, m)))(COUNT, COUNT)
    for _ in range(300):
        run(one(1), one(1))
    for shape in [(0, 3), (2, 3), (1000, 300)]:
        np.testing.assert_array_equal(run(*map(one, shape)), np.ones(shape, "f"), strict=True)
    with pytest.raises(OutOfMemoryError, match="no memory for a result"):
        run(one(2**62), one(0))


class _HeapUse(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = [(f"field{number}", ctypes.c_size_t) for number in range(10)]


def heap_bytes():
    function = ctypes.CDLL(None).mallinfo2
    function.restype = _HeapUse
    use = function()
    return use.field4 + use.field7  # Those that are mapped, and those in use in the heaps.


@pytest.mark.cpu_only
@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="asks glibc")
def test_no_run_keeps_memory_whether_it_fails_or_not(squares):
    def call_often():
        for n in range(100, 140):
            assert squares(one(n), one(1), one(0))[1].shape == (n, n)
            with pytest.raises(OutOfRangeError):
                squares(one(n), one(1), one(n))

    call_often()
    before = heap_bytes()
    call_often()
    assert heap_bytes() - before < 40_000  # Each matrix is larger.


@pytest.mark.cpu_only
def test_a_later_run_finds_room_for_late_values_in_its_arena():
    def program(n):
        doubled = F.while_loop(lambda v: v.shape[0] < n, lambda v: F.concat([v, v]), F.ones(1))
        return doubled, F.cumulative_sum(F.arange(n))[-1]

    run = compilation.compile(program)(COUNT)
    recycling.free_arenas()
    results = [(n, run(one(n))) for n in (2**16, 2**16, 2**18, 4, 2**18, 4)]
    for n, (doubled, total) in results:
        assert (doubled.to_numpy().sum(), total.item()) == (n, n * (n - 1) // 2)
    assert 2**21 < recycling.idle_arena_bytes() < 2**23


def test_a_profile_counts_the_work_of_each_launch_by_its_own_sizes():
    def double(x):
        return F.while_loop(lambda v: v.shape[0] < 8, lambda v: F.concat([v, v]), x)

    profile = compilation.compile(double)(np.ones(1, np.float32)).profile(np.ones(1, np.float32))
    moved = [event.bytes for event in profile.events if "concat" in event.name]
    assert moved == [12, 24, 48]


def test_a_loop_hands_on_its_growing_state_without_a_copy(monkeypatch):
    def grow(x, n):
        def step(state):
            count, grown, sums = state
            return count + 1, F.concat([grown, x]), x[:2] + sums.sum()

        return F.while_loop(lambda s: s[0] < n, step, (n * 0, x[:0], x[:0]))[1:]

    schedules, schedule = [], driver.schedule
    monkeypatch.setattr(
        driver, "schedule", lambda *x: schedules.append(schedule(*x)) or schedules[0]
    )
    x = np.arange(3, dtype=np.float32)
    staged = compilation.stage(grow)(x, COUNT)
    driver.lower_to(staged._program, "schedule")
    (loop,) = [step for step in schedules[0].steps[-1] if isinstance(step, steps.While)]
    copied = [step.nbytes for step in loop.body if isinstance(step, steps.Copy)]
    assert copied == [8, 8]  # The counter, and the two sums.
    monkeypatch.undo()
    grown, sums = staged.compile()(x, one(1000))
    np.testing.assert_array_equal(grown, np.tile(x, 1000))
    assert sums.shape == (2,)


@pytest.mark.cpu_only
def test_each_thread_gets_scratch_memory_of_a_late_size():
    run = Compiled(lambda x: F.softmax(x[:, x[0] > 0]), [300, "n"])
    for columns in (0, 5, 3000):
        x = normal(300, columns)
        assert_close(*run(x), softmax(x[:, x[0] > 0]))
        assert is_the_same_with_any_threads(run, x)
