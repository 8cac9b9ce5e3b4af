"""Tracing: specs, dims, snapshots, and the misuse of traced values."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from stagec import Accelerator, CaptureError, Dim, ShapeError, Tensor, TensorType
from stagec import functional as F
from stagec.compilation import as_subgraph, compile, stage
from stagec.frontend.tracing.emit import is_capturing
from tests.frontend.helpers import assert_equal, buffer, floats, spec


def test_tracing_does_not_import_mlir():
    code = """
import sys
from stagec import TensorType, compilation, functional as F
compilation.stage(compilation.as_subgraph(F.relu))(TensorType("float32", ["n"])).weights
print([name for name in ("mlir", "llvmlite") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_the_text_has_a_function_per_body_a_call_per_site_and_locations():
    block = as_subgraph(lambda x: x * 2, name="block")
    staged = stage(lambda x: block(block(block(x))), name="model")(spec(4))
    text = str(staged)
    assert staged.module.operation.verify()
    assert (text.count("func.func"), text.count("call @block")) == (2, 3)
    assert "@model" in text
    assert __file__ in text


def test_the_bounds_of_one_name_are_intersected():
    def check(x, y):
        assert x.shape == y.shape == F.zeros(["n"]).shape == (Dim("n", 2, 8),)
        assert x.shape[0] > 1

    stage(check)(spec(Dim("n", min=2)), spec(Dim("n", max=8)))
    with pytest.raises(ShapeError, match="at least 9 and at most 8"):
        stage(check)(spec(Dim("n", min=9)), spec(Dim("n", max=8)))


def test_a_dim_without_a_value_is_refused_at_the_users_line():
    def use(x):
        return x + F.zeros(["m"])

    with pytest.raises(ShapeError, match="'m'") as caught:
        stage(use)(spec("n"))
    assert caught.value.location == (__file__, use.__code__.co_firstlineno + 1)
    for size in (Dim("a") + Dim("b"), Dim("a") // 2, Dim("a") * Dim("a")):
        with pytest.raises(ShapeError, match="does not tell the value of a"):
            stage(lambda x: x)(spec(size))


def test_dims_are_weak_scalars():
    def scale(half, double):
        n = half.shape[0]
        return half * n, half / n**0.5, double * n**-0.5, double * (1 / n), 2 * n + 1

    half, double = np.ones(3, np.float16), np.ones(3, np.float64)
    results = compile(scale)(spec("n", dtype="float16"), spec("n", dtype="float64"))(half, double)
    assert results[-1] == 7
    for result, expected in zip(results[:-1], scale(half, double), strict=False):
        assert result.dtype.dtype == expected.dtype
        np.testing.assert_allclose(result, expected, rtol=2 * np.finfo(expected.dtype).eps)


def test_arithmetic_on_dims_is_returned_as_python_numbers():
    def describe(x):
        n = x.shape[0]
        return n**-0.5, n > 2, F.cond(n / 2 > 1, lambda: 1, lambda: 0)

    root, is_long, code = compile(describe)(spec("n"))(floats(1, 2, 3))
    assert root == pytest.approx(3**-0.5, rel=1e-15)
    assert is_long is True
    assert code.item() == 1


@pytest.mark.parametrize("size", [2, 2000])
@pytest.mark.parametrize("wrap", [lambda array: array, Tensor, Tensor.from_dlpack])
def test_concrete_data_is_a_snapshot_of_the_time_of_use(wrap, size):
    data = wrap(np.ones(size, np.float32))

    def use(x):
        first = x + data + data
        data[...] = floats(5)
        return first, x + data

    staged = stage(use)(spec(1))
    data[...] = floats(9)
    first, second = staged.compile()(floats(0))
    assert (set(first.tolist()), set(second.tolist())) == ({2}, {5})
    assert staged.weights == {}
    assert len(staged._program.snapshots) == (2 if size > 256 else 0)


@pytest.mark.parametrize("use", [bool, float, np.asarray, Tensor.item, np.from_dlpack])
def test_a_traced_value_has_no_data(use):
    with pytest.raises(CaptureError, match=r"F\.cond") as caught:
        stage(use)(spec())
    assert caught.value.location.file == __file__


@pytest.mark.parametrize(
    "use", [F.relu, bool, lambda kept: stage(lambda x: x + kept)(spec()), Tensor.to_numpy]
)
def test_a_traced_value_does_not_outlive_its_capture(use):
    kept = []
    stage(lambda x: kept.append(x + 1))(spec())
    with pytest.raises(CaptureError, match=r"made at .*test_staging.*return it"):
        use(kept[0])


def test_only_buffers_are_written_in_a_capture():
    def assign(target, value):
        target[0] = value

    with pytest.raises(CaptureError, match="BufferType"):
        stage(assign)(spec(2), 1.0)
    with pytest.raises(CaptureError, match="BufferType"):
        stage(lambda x: assign(Tensor([1.0]), x))(spec())
    with pytest.raises(CaptureError, match="BufferType"):
        stage(lambda x: F.cond(x > 0, assign, assign, Tensor([1.0]), 2.0))(spec())


def test_reads_and_writes_of_a_buffer_keep_their_order():
    def update(state):
        before = Tensor(state)
        state += 1
        state[0] = 0
        return before, state

    state = floats(1, 2)
    before, after = compile(update)(buffer(2))(state)
    assert state.tolist() == [0, 3]
    state[...] = 9
    assert_equal(before, [1, 2])
    assert_equal(after, [0, 3])


def test_a_capture_survives_errors_and_inner_captures():
    def fail(x):
        raise KeyError

    def outer(x):
        for attempt in (stage(fail), as_subgraph(fail)):
            with pytest.raises(KeyError):
                attempt(x)
        with pytest.raises(CaptureError):
            stage(lambda y: x + y)(x)
        stage(F.exp)(x)
        return -x

    assert [node.op.name for node in stage(outer)(spec(2))._program.entry.nodes] == ["negative"]
    assert not is_capturing()


def test_threads_trace_independently():
    barrier = threading.Barrier(2, timeout=60)

    def count_nodes(function):
        def interleaved(x):
            for _ in range(3):
                barrier.wait()
                x = function(x)
            return x

        return [node.op.name for node in stage(interleaved)(spec(2))._program.entry.nodes]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(count_nodes, [F.sin, F.cos])) == [["sin"] * 3, ["cos"] * 3]


def test_a_program_has_the_device_of_its_specs():
    gpu = Accelerator(0, arch="sm_90")
    on_gpu = TensorType("float32", [2], gpu)
    seen = []
    staged = stage(lambda x: seen.append((x + Tensor.ones([2], device=gpu)).device))(on_gpu)
    assert seen == [gpu] == [staged._program.device]
    with pytest.raises(ValueError, match="one device"):
        stage(F.add)(on_gpu, spec(2))
