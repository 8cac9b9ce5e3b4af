"""The native entry checks its arguments and works out every size itself."""

import ctypes
import itertools

import numpy as np
import pytest

from stagec import (
    Dim,
    InvalidTypeError,
    OutOfMemoryError,
    ShapeError,
    TensorType,
    compilation,
)
from stagec import functional as F
from stagec.ir import dims
from stagec.runtime.cpu.interface import DTYPE_CODES, Context, Failure

pytestmark = pytest.mark.cpu_only

N, M = Dim("n"), Dim("m")


class CTensor(ctypes.Structure):
    _fields_ = (
        ("dtype", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("data", ctypes.c_void_p),
    )


class Session:
    """Calls the entry as a C program would, on float32 shapes that need no memory behind them."""

    def __init__(self, fn, *shapes):
        run = compilation.compile(fn)(*(TensorType("float32", shape) for shape in shapes))
        self.executable = executable = run._program.executable
        self.context = np.zeros(len(Context), np.int64)
        self.table = np.zeros(executable.linkage.size_words + 1, np.int64)
        self.context[Context.SIZES], self.context[Context.THREADS] = self.table.ctypes.data, 1
        self.tensors = (CTensor * (len(shapes) + len(executable.program.results)))()
        self.outputs = self.tensors[len(shapes) :]

    def enter(self, *shapes, run=0):
        for tensor, shape in zip(self.tensors, shapes, strict=False):
            tensor.dtype, tensor.rank = DTYPE_CODES[F.float32], len(shape)
            tensor.shape = (ctypes.c_int64 * len(shape))(*shape)
        entry = self.executable.code.entries[len(self.executable.program.frames) - 1]
        entry(self.context.ctypes.data, ctypes.addressof(self.tensors), run)
        return self.context[Context.FAILED_CHECK]

    def shapes(self):
        return [tuple(tensor.shape[: tensor.rank]) for tensor in self.outputs]


def test_it_asks_for_memory_only_when_the_shapes_change():
    session = Session(lambda x: F.cumulative_sum(x)[::2] + 1, [N])
    x, y, arena = np.ones(5, np.float32), np.zeros(3, np.float32), np.zeros(1 << 16, np.uint8)
    assert session.enter([5], run=1) == Failure.NEEDS_MEMORY
    plan = session.executable.plan({"n": 5})
    needs = session.context[[Context.ARENA_BYTES, Context.SCRATCH_BYTES]].tolist()
    assert (needs, session.shapes()) == ([plan.arena_bytes, plan.scratch_bytes], [(3,)])
    start = arena.ctypes.data + -arena.ctypes.data % 64
    session.context[[Context.ARENA, Context.SCRATCH]] = start, start + plan.arena_bytes
    session.tensors[0].data, session.tensors[1].data = x.ctypes.data, y.ctypes.data
    assert session.enter([5]) == 0
    assert not y.any()
    assert session.enter([5], run=1) == 0
    assert y.tolist() == [2, 4, 6]
    assert session.enter([6], run=1) == Failure.NEEDS_MEMORY


def test_it_names_the_argument_that_does_not_fit_and_stays_usable():
    k = Dim("k", min=2, max=9)
    session = Session(lambda x, y, z: x.sum() + y.sum() + z.sum(), [2 * k + 1], [k * M, 3], [k])
    good = [7], [12, 3], [3]
    for position, shapes in [
        (0, ([8], [12, 3], [3])),
        (0, ([7, 1], [12, 3], [3])),
        (1, ([7], [13, 3], [3])),
        (1, ([7], [12, 4], [3])),
        (1, ([7], [-12, 3], [3])),
        (2, ([3], [12, 3], [1])),
        (2, ([21], [20, 3], [10])),
    ]:
        assert session.enter(*shapes) == Failure.BAD_ARGUMENT
        assert session.context[Context.BAD_INDEX] == position
        assert session.enter(*good) == Failure.NEEDS_MEMORY
    assert session.enter([7], [3 << 60, 3], [3]) == Failure.OVERFLOW


def test_sizes_are_exact_even_where_their_terms_leave_64_bits():
    least = dims.minimum(N, 64) * dims.minimum(M, 3)
    sizes = [least, (N - M) // -7 % (M + 2) % 100, dims.maximum(N - 3 * M, 0) // (N + 1) + 1]
    assert len(dims.terms_of(least)) > 1
    session = Session(lambda x, y: [F.zeros([size]) for size in sizes], [N, 0], [M, 0])
    for n, m in itertools.product([0, 1, 5, 1000, 2**33 + 1, 2**45], repeat=2):
        assert session.enter([n, 0], [m, 0]) == Failure.NEEDS_MEMORY
        assert session.shapes() == [(dims.evaluate(size, {"n": n, "m": m}),) for size in sizes]


def test_a_size_that_wraps_around_to_a_small_one_is_an_overflow():
    session = Session(lambda x, y: F.zeros([N, M, M // (N % 3)]), [N, 0], [M, 0])
    for n, m in [(2**32, 2**16), (2**62, 2**62), (1, 2**31), (2**63 - 1, 1)]:
        assert session.enter([n, 0], [m, 0]) == Failure.OVERFLOW
    assert session.enter([3, 0], [1, 0]) == Failure.ZERO_DIVISOR
    assert session.enter([2, 0], [5, 0]) == Failure.NEEDS_MEMORY
    assert session.shapes() == [(2, 5, 2)]


def test_python_explains_what_the_entry_refuses():
    spec = TensorType("float32", [N, M])
    run = compilation.compile(lambda x: F.zeros([N, N, N // (M + N % 2)]))(spec)
    with pytest.raises(InvalidTypeError, match="the dtypes differ"):
        run(np.ones((2, 2), np.complex64).T)
    with pytest.raises(ShapeError, match=r"the size .*n.* is divided by zero"):
        run(np.ones((2, 0), np.float32))
    with pytest.raises(OutOfMemoryError):
        run(np.ones((2**40 + 1, 0), np.float32))
    assert run(np.ones((3, 2), np.float32)).shape == (3, 3, 1)
