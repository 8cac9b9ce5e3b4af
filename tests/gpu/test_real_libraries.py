"""PyTorch, JAX and CuPy on a real GPU. One side is kept busy, so a missing wait shows."""

import gc
import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import stagec
from stagec import BufferType, Tensor, TensorType, compilation
from stagec import functional as F
from stagec.runtime.cuda import allocator
from stagec.runtime.cuda.devices import driver_for
from tests.gpu import hardware
from tests.gpu.harness import GPU

pytestmark = pytest.mark.skipif(not hardware.IS_REQUESTED, reason="it needs a real GPU")

X = np.arange(1024, dtype=np.float32)
VECTOR, POSITION = TensorType("float32", ["n"], GPU), TensorType("int32", [], GPU)
#: About a twentieth of a second of a GPU's clock.
BUSY_CYCLES = 100_000_000
SPIN = """extern "C" __global__ void spin(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}"""


@pytest.fixture(autouse=True)
def gpus():
    """The driver itself, with nothing in between."""


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def jnp():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return pytest.importorskip("jax.numpy")


@pytest.fixture
def stall(cupy):
    """Keeps CuPy's current stream busy. Its kernels are loaded here, as loading waits for all."""
    spin = cupy.RawKernel(SPIN, "spin")
    spin((1,), (1,), (np.int64(1),))
    cupy.ones(8, "float32").fill(1)
    return lambda: spin((1,), (1,), (np.int64(BUSY_CYCLES),))


def doubled(x):
    return x * 2


def times_eight(x):
    for _ in range(3):
        x = compilation.as_subgraph(doubled)(x)
    return x


@pytest.fixture
def run():
    run = compilation.compile(times_eight)(VECTOR)
    run(X).to_numpy()
    return run


@pytest.fixture
def late():
    """Gives its argument, which it reads only after some large products."""

    def program(x, zeros):
        product = zeros
        for _ in range(8):
            product = product @ zeros
        return x + F.sum(product)

    zeros = Tensor(np.zeros((4096, 4096), np.float32), device=GPU)
    run = compilation.compile(program)(VECTOR, zeros)
    for _ in range(3):
        run(Tensor(X, device=GPU), zeros).to_numpy()
    return lambda x: run(x, zeros)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_array_of_jax_goes_back_to_jax(jnp, dtype):
    array = jnp.arange(600, dtype=dtype).reshape(20, 30)
    tensor = Tensor.from_dlpack(array)
    again = jnp.from_dlpack(tensor)
    assert again.dtype == array.dtype
    assert (again == array).all()
    with pytest.raises(BufferError):
        tensor.__dlpack__(copy=False)


def test_jax_and_stagec_take_turns(jnp, late):
    results = [jnp.from_dlpack(late(jnp.asarray(X) + number)) * 2 for number in range(4)]
    assert_array_equal(results, [2 * (X + number) for number in range(4)])


def test_managed_memory_is_read_in_stream_order(cupy, stall, run):
    memory = cupy.cuda.malloc_managed(X.nbytes)
    array = cupy.ndarray(X.shape, X.dtype, memory)
    array.fill(0)
    with cupy.cuda.Stream(non_blocking=True):
        stall()
        array.fill(3)
        tensor = Tensor.from_dlpack(array)
        assert (tensor.to_numpy() == 3).all()
        assert tensor.device == GPU
        assert (run(array).to_numpy() == 24).all()


def test_pinned_memory_is_read_after_the_copy_into_it(torch, run):
    x, pinned = torch.ones(8, device="cuda"), torch.zeros(8, pin_memory=True)
    torch.cuda._sleep(BUSY_CYCLES)
    assert run(pinned.copy_(x, non_blocking=True)).tolist() == [8] * 8


@pytest.mark.parametrize("size", [1, 256, 16_384, 16_385])
@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_host_argument_may_change_at_once(torch, run, size, is_pinned):
    source, results = torch.zeros(size, pin_memory=is_pinned).numpy(), []
    run(source)
    torch.cuda._sleep(BUSY_CYCLES)
    for number in range(300):
        source[:] = number
        results.append(run(source))
    assert_array_equal([y.to_numpy()[-1] for y in results], 8 * np.arange(300))


@pytest.mark.parametrize("owner", ["CuPy", "stagec"])
def test_cupy_may_overwrite_an_argument_on_its_own_stream(cupy, stall, late, owner):
    stream = cupy.cuda.Stream(non_blocking=True)
    argument = array = cupy.asarray(X)
    if owner == "stagec":
        array = cupy.from_dlpack(argument := Tensor(X, device=GPU))
    cupy.cuda.Device().synchronize()
    result = late(argument)
    with stream:
        array.fill(-1)
    assert_array_equal(result.to_numpy(), X)


@pytest.mark.parametrize("owner", ["CuPy", "stagec"])
def test_a_late_write_of_cupy_is_seen(cupy, stall, run, owner):
    stream = cupy.cuda.Stream(non_blocking=True)
    tensor = Tensor.from_dlpack(array := cupy.asarray(X))
    if owner == "stagec":
        array = cupy.from_dlpack(tensor := Tensor(X, device=GPU))
    run(tensor).to_numpy()
    with stream:
        stall()
        array.fill(2)
    assert (run(tensor).to_numpy() == 16).all()


def test_a_call_is_like_an_op_on_pytorchs_current_stream(torch, late):
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            x = torch.zeros(1024, device="cuda")
            for _ in range(2):
                torch.cuda._sleep(BUSY_CYCLES)
                y = torch.from_dlpack(late(x.fill_(3)))
                x.fill_(-1)
                is_queued = not stream.query()
                assert (y == 3).all()
            assert is_queued


def test_a_stream_of_ours_is_not_held_up_by_another(torch, run):
    first, second, x = stagec.Stream(GPU), stagec.Stream(GPU), Tensor(X, device=GPU)
    busy = torch.cuda.ExternalStream(first.__cuda_stream__()[1])
    for _ in range(4):
        with torch.cuda.stream(busy):
            torch.cuda._sleep(BUSY_CYCLES)
        with first:
            slow = run(x)
        with second:
            assert_array_equal(run(-X).to_numpy(), -8 * X)
            is_still_busy = not busy.query()
            assert_array_equal(run(slow).to_numpy(), 64 * X)
    assert is_still_busy


def accumulating():
    def step(total, x, position):
        total[position] += F.sum(times_eight(x * F.constant_external("w", x.type)))
        return x + 1

    specs = BufferType("float32", [2], GPU), TensorType("float32", [8], GPU), POSITION
    return compilation.compile(step, {"w": X[:8]})(*specs)


@pytest.mark.parametrize("way", ["as it is", "after a first call", "on a stream of ours"])
def test_pytorch_captures_calls(torch, way):
    step, graph = accumulating(), torch.cuda.CUDAGraph()
    total, x = Tensor(np.zeros(2, np.float32), device=GPU), torch.ones(16, device="cuda")
    if way == "after a first call":
        step(torch.zeros(2, device="cuda"), x[::2], 0)
    with torch.cuda.graph(graph):
        with stagec.Stream(GPU if way == "on a stream of ours" else torch.cuda.current_stream()):
            first = step(total, (x * 1)[::2], 0)
        y = torch.from_dlpack(step(total, first, 1)) * 10
        del step
        gc.collect()
    stagec.cache.clear()
    stagec.synchronize(GPU)
    allocator.release_cache(driver_for(0))
    assert total.tolist() == [0, 0]
    for value in (1, 2):
        x.fill_(value)
        graph.replay()
        assert (y == 10 * (value + 2)).all()
    assert total.tolist() == [672, 1120]
    del total, first
    stagec.synchronize(GPU)
    held = allocator.cached_bytes(driver_for(0))
    graph.reset()
    for _ in range(100):  # A thread of the driver reports the graph's end.
        torch.cuda._sleep(BUSY_CYCLES // 10)
        stagec.synchronize(GPU)
        if allocator.cached_bytes(driver_for(0)) > held:
            return
    pytest.fail("the memory of a destroyed graph is still held")


def test_a_jitted_function_is_compiled_during_a_capture(torch):
    x, graph = torch.zeros(37, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = stagec.jit(lambda x, k: x * k + X[:37])(x, 3.0)
    x.fill_(1)
    graph.replay()
    assert_array_equal(y.to_numpy(), 3 + X[:37])


def test_a_refusal_leaves_pytorchs_capture_whole(torch, run):
    pick = compilation.compile(lambda x, i: x[i])(VECTOR, POSITION)
    x, index = torch.ones(8, device="cuda"), torch.ones((), dtype=torch.int32, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = run(x)
        for attempt in (lambda: pick(x, index), y.tolist, lambda: y + 1, lambda: run(X)):
            with pytest.raises(stagec.UnsupportedError, match="capturing"):
                attempt()
    graph.replay()
    assert y.tolist() == [8] * 8


@pytest.mark.parametrize("non_blocking", [False, True])
def test_cupy_captures_a_call_on_its_stream(cupy, run, non_blocking):
    stream, x = cupy.cuda.Stream(non_blocking=non_blocking), cupy.zeros(8, "float32")
    ours = Tensor(X[:8], device=GPU)
    with stream, stagec.Stream(stream):
        stream.begin_capture()
        y, z = cupy.from_dlpack(run(x)), run(ours)
        graph = stream.end_capture()
        x.fill(2)
        graph.launch()
        assert (y == 16).all()
    assert_array_equal(z.to_numpy(), 8 * X[:8])


def test_a_capture_that_stagec_is_not_told_of_is_an_error(cupy, run):
    stream, x = cupy.cuda.Stream(non_blocking=True), cupy.zeros(8, "float32")
    with stream:
        stream.begin_capture()
        with pytest.raises(stagec.StagecError, match=r"stagec\.Stream"):
            run(x)
        with pytest.raises(cupy.cuda.runtime.CUDARuntimeError):
            stream.end_capture()
    assert_array_equal(run(X).to_numpy(), 8 * X)


def test_a_profile_has_times(run):
    assert 0 < run.profile(X).seconds < 1
