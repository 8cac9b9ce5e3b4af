"""Writes to tensors outside a capture, and through their views."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import stagec
from stagec import BufferType, StagecError, Tensor, TensorType, compilation
from stagec import functional as F

DATA = np.arange(12, dtype=np.float32).reshape(3, 4)
LINES = [
    "x[0][1] = 5",
    "x[0][1:] += 5",
    "x.T[0] = 5",
    "x.reshape(-1)[3:9] = 5",
    "row = x[0]; row += 1",
    "alias = x; alias *= 2",
    "for row in x: row -= 1",
    "for part in xp.split(x, 2, axis=1): part /= 2",
    "x[:, :3] @= xp.asarray(DATA[:, :3])",
    "xp.einsum('ij->ji', x)[0] = 5; xp.real(x)[1] = 6",
    "xp.einsum('ii->i', x[0].reshape(2, 2))[:] = 5",
    "x[1:] += x[:-1]",
    "x[0], x[1] = x[1], x[0]",
    "x[0, 0], x[0, 1] = x[0, 1], x[0, 0]",
    "element = x[0, 0]; element += 1",
    "element = x[0, 0, ...]; element += 1",
    "element = x[0, 1, ...]; element[None][[0, -1]] = 9",
    "total = x.sum(); first = total; total += 1; x[0] = first",
    "copy = x.T.reshape(-1); copy += 1",
    "copy = x[[0, 1]]; copy += 1",
    "copy = x.flatten(); copy += 1",
    "copy = xp.reshape(x, (-1,), copy=True); copy += 1",
    "wide = xp.broadcast_to(x[0], (2, 4)); x[0] = 3; x[1:] = wide",
    "x[0] += np.float64([0.5] * 4)",
]


@pytest.mark.parametrize("line", LINES)
def test_a_write_does_what_it_does_in_numpy(line):
    exec(f"def write(xp, x):\n    {line}", variables := {"np": np, "DATA": DATA})
    expected, tensor, array = DATA.copy(), Tensor(DATA), DATA.copy()
    variables["write"](np, expected)
    variables["write"](F, tensor)
    compilation.compile(lambda x: variables["write"](F, x))(BufferType("float32", [3, 4]))(array)
    assert_array_equal(tensor, expected, strict=True)
    assert_array_equal(array, expected)


def test_parameters_are_updated_in_a_loop_and_stay_lazy():
    parameters = [Tensor(DATA), Tensor(1.0), Tensor.zeros(()), Tensor(DATA) * 2]
    before = parameters[0] + 0
    for parameter in parameters:
        parameter -= 1
    assert all(parameter.is_pending for parameter in parameters)
    for parameter, expected in zip(parameters, [DATA - 1, 0, -1, 2 * DATA - 1], strict=True):
        assert_array_equal(parameter, expected)
    assert_array_equal(before, DATA)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("x += 0.5", "x = x \\+ y"),
        ("x += np.ones((2, 2, 2), int)", "x = x \\+ y"),
        ("wide = F.broadcast_to(x, (2, 2, 2)); wide += 1", "read-only"),
        ("F.broadcast_to(x, (2, 2, 2))[0][0] = 1", "read-only"),
        ("x.T.reshape(-1, copy=False)", "without a copy"),
        ("x[0][:1][[1]] = 9", "index 1"),
        ("x.reshape(-1)[:3][[3]] = 9", "index 3"),
        ("x[None][[1]] = 9", "index 1"),
    ],
)
def test_what_numpy_refuses_is_refused(line, message):
    x = Tensor([[1, 2], [3, 4]])
    with pytest.raises(StagecError, match=message):
        exec(line, {"x": x, "F": F, "np": np})
    assert x.tolist() == [[1, 2], [3, 4]]


def test_a_view_is_written_as_a_buffer():
    def put(cache, row):
        cache[1] = row

    run = compilation.compile(put)(BufferType("float32", [3, 4]), TensorType("float32", [4]))
    caches, expected = Tensor.zeros((3, 3, 4)), np.zeros((3, 3, 4), np.float32)
    layer = caches[1]
    assert layer.sum().item() == 0
    for tensor in (caches, expected):
        call = run if tensor is caches else put
        call(tensor[1], DATA[1])
        call(tensor[:, 2], DATA[2])
        call(tensor[0], tensor[1, 1])
    assert_array_equal(caches, expected)
    assert_array_equal(layer, expected[1])
    with pytest.raises(stagec.InvalidValueError, match="overlaps"):
        run(caches[0], caches[0, 0])
    with pytest.raises(stagec.InvalidValueError, match="read-only"):
        run(F.broadcast_to(caches[0, 0], (3, 4)), DATA[0])


def test_a_view_is_shared_through_dlpack():
    x = Tensor(DATA) + 0
    row = x[1]
    assert row.tolist() == DATA[1].tolist()
    column = np.from_dlpack(x.T[2])
    column[:] = -1
    assert (x[:, 2].tolist(), row[2].item(), row.is_shared) == ([-1, -1, -1], -1, True)
    row += 10
    assert column.tolist() == [-1, 9, -1]


def test_a_reshape_of_shared_memory_goes_by_its_strides():
    array = DATA.copy()
    shared = Tensor.from_dlpack(array.T)
    shared.reshape(-1)[:] = 0
    assert_array_equal(array, DATA)
    shared.T.reshape(-1)[:] = 0
    assert not array.any()


def test_a_view_of_a_pending_tensor_computes_only_its_part():
    corner = F.exp(F.zeros((1000, 1000)))[:2, :2]
    assert corner.tolist() == [[1, 1], [1, 1]] and corner._base.is_pending
    corner += 1
    assert corner._base.sum().item() == 1_000_004


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(
    "line",
    [
        "x[1][xp.arange(4), :, at] = 1",
        "x[1, xp.arange(4), :, at] += 1",
        "x.reshape(-1, 16)[at] = 1",
        "x.mT[0][..., at[0]] = 1",
        "x[0, 0, :, at] = 1",
    ],
)
def test_an_indexed_write_touches_only_what_it_writes(line, is_compiled):
    exec(f"def write(x, at, xp=F):\n    {line}", variables := {"F": F})
    write, at = variables["write"], np.array([5, 0, -1, 7])
    expected = np.zeros((2, 4, 3, 4096, 16), np.float32)
    x = Tensor(expected)
    if is_compiled:
        write = compilation.compile(write)(BufferType("float32", x.shape), at)
        assert sum(kernel.bytes for kernel in write.profile(Tensor(x), at).kernels) < 10_000
    write(Tensor(x), at)
    memory = x._memory()
    tracemalloc.start()
    write(x, at)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    variables["write"](expected, at, np)
    assert_array_equal(x, expected)
    assert x._memory() is memory and peak < expected.nbytes / 50


def test_a_reversed_view_is_shared_only_with_numpy():
    x = Tensor([1, 2, 3])
    np.from_dlpack(x[::-1], copy=True)[0] = 8
    assert not x.is_shared
    np.from_dlpack(x[::-1])[0] = 9
    assert x.tolist() == [1, 2, 9]
    with pytest.raises(BufferError, match="negative step"):
        x[::-1].__dlpack__(max_version=(1, 0))


def test_views_of_views_stay_one_step_of_each_kind():
    expected = np.arange(10_000).reshape(100, 100)
    x = base = Tensor(expected)
    view = expected
    for _ in range(60):
        x, view = x[1:, ::-1].T, view[1:, ::-1].T
    x += 1
    view += 1
    assert len(x._steps) == 2
    assert_array_equal(base, expected)
