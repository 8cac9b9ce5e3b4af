"""Runs on a simulated GPU: graphs, memory, control flow, checks and profiles."""

import gc
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from stagec import CPU, Accelerator, BufferType, Tensor, TensorType, compilation
from stagec import functional as F
from stagec.compiler import STEP_NAMES
from stagec.compiler.driver import lower_to
from stagec.errors import DeviceError, OutOfMemoryError, StagecError
from stagec.runtime.cuda import allocator, executable
from stagec.runtime.cuda.devices import using_drivers
from tests.gpu.harness import GPU, compare, on_gpu, simulated_gpus, to_arrays
from tests.gpu.simulator import Simulator

X = np.arange(8, dtype=np.float32)
VECTOR, ANY_VECTOR = TensorType("float32", [8]), TensorType("float32", ["n"])
POSITION = TensorType("int32", [])
WEIGHTS = {f"{i}.w": X + i for i in range(3)}


def compiled(function, *specs, device=GPU, weights=None):
    return compilation.compile(function, weights)(*(on_gpu(spec, device) for spec in specs))


def device_tensor(array):
    return Tensor(array, device=GPU)


def no_gpu(number):
    raise DeviceError("there is no NVIDIA GPU")


def doubled_thrice(x):
    for _ in range(3):
        x = compilation.as_subgraph(lambda x: x * 2)(x)
    return x


def layers(x):
    def layer(x):
        return x + F.constant_external("w", TensorType("float32", [8], x.device), True)

    for i in range(3):
        x = compilation.as_subgraph(layer, prefix=f"{i}.")(x)
    return x


def test_a_shared_body_is_one_kernel_with_the_weights_of_each_site(gpu):
    run = compiled(layers, VECTOR, weights=WEIGHTS)
    assert gpu.counts["upload"] == 1
    assert run.stats.kernels == run.assembly().count(".entry") == 1
    np.testing.assert_array_equal(run(X).to_numpy(), 4 * X + 3)
    other = run.bind({name: -weight for name, weight in WEIGHTS.items()})
    np.testing.assert_array_equal(other(X).to_numpy(), -2 * X - 3)
    assert gpu.counts["load"] == 1


def test_a_repeated_call_replays_a_graph_and_patches_only_what_moved(gpu):
    run, x = compiled(doubled_thrice, VECTOR), device_tensor(X)
    results = [run(x), run(x)]
    gpu.counts.clear()
    results.append(run(x))
    assert gpu.counts == {"allocate": 1, "update_graph": 1, "replay": 1, "kernels": 3}
    results.append(run(device_tensor(-X)))
    np.testing.assert_array_equal(to_arrays(results), [8 * X, 8 * X, 8 * X, -8 * X])


def test_a_step_of_decoding_is_one_copy_and_one_replay(gpu):
    def step(cache, table, token, position):
        cache[position] = compilation.as_subgraph(lambda t, i: t[i] * 2)(table, token)

    run = compiled(step, BufferType("float32", [8]), VECTOR, POSITION, POSITION)
    cache, table = device_tensor(0 * X), device_tensor(X)
    for position in range(8):
        gpu.counts.clear()
        run(cache, table, -1 - position, position)
    assert gpu.counts == {"upload": 1, "replay": 1, "kernels": 2}
    np.testing.assert_array_equal(cache.to_numpy(), 2 * X[::-1])


def test_sizes_share_one_arena_and_a_bounded_number_of_graphs(gpu, monkeypatch):
    monkeypatch.setattr(executable, "UNROLLED_KEPT", 2)
    destroyed = []
    monkeypatch.setattr(gpu, "destroy_graph", destroyed.append)
    run = compiled(doubled_thrice, ANY_VECTOR)
    for size in (3, 3, 700, 700, 0, 0, 3, 3, 4, 4, 5, 5, 700):
        x = np.arange(size, dtype=np.float32)
        np.testing.assert_array_equal(run(x).to_numpy(), 8 * x)
        assert gpu.counts["create_graph"] - len(destroyed) <= 2


def test_dropping_a_callable_frees_its_memory(gpu):
    run = compiled(layers, VECTOR, weights=WEIGHTS)
    run(X)
    del run
    gc.collect()
    allocator.release_cache(gpu)
    assert gpu.allocated_bytes == 0


def test_threads_share_a_callable():
    run = compiled(doubled_thrice, VECTOR)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: run(X + i), range(40)))
    np.testing.assert_array_equal(to_arrays(results), [8 * (X + i) for i in range(40)])


def test_an_alias_that_would_be_misaligned_is_copied():
    double = compilation.as_subgraph(lambda x: x * 2)
    compare(lambda x: (double(x[1:5]), double(x[4:])), X)


@pytest.mark.parametrize("limit", [0, 50])
def test_control_flow(limit):
    def program(x, limit):
        def body(state):
            count, x = state
            return count + 1, F.cond(count % 2 == 0, lambda x: x * 3, lambda x: x + 1, x)

        return F.while_loop(lambda state: state[1][1] < limit, body, (0, x))

    compare(program, X, np.array(limit, np.float32))


def outcome(run, *arguments):
    try:
        return [array.tolist() for array in to_arrays(run(*arguments))]
    except StagecError as error:
        return type(error), str(error)


@pytest.mark.parametrize("place", [np.asarray, device_tensor])
def test_bad_indices_give_the_errors_and_the_writes_of_the_cpu(place):
    def program(buffer, x, first, second, is_used):
        buffer[0] = x[first * 2]
        buffer[1] = F.cond(is_used, lambda: x[second], lambda: x[0])
        buffer[first] = -1

    specs = BufferType("float32", [3]), VECTOR, POSITION, POSITION, TensorType("bool", [])
    on_cpu, run = compiled(program, *specs, device=CPU()), compiled(program, *specs)
    for *indices, is_used in [(2, -8, 1), (4, 9, 1), (1, -9, 1), (1, 9, 0), (3, 1, 1), (2, 7, 1)]:
        arguments = X, *(np.array(i, np.int32) for i in indices), np.array(bool(is_used))
        right, buffer = np.zeros(3, np.float32), device_tensor(np.zeros(3, np.float32))
        assert outcome(run, buffer, *map(place, arguments)) == outcome(on_cpu, right, *arguments)
        np.testing.assert_array_equal(buffer.to_numpy(), right)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64"])
def test_the_host_checks_a_shifted_position_as_the_cpu_does(gpu, dtype):
    def program(x, position):
        return x[position : position + 3], x[position + 100], x[position + x.shape[0] // 2]

    specs = ANY_VECTOR, TensorType(dtype, [])
    on_cpu, run = compiled(program, *specs, device=CPU()), compiled(program, *specs)
    for size in (2, 120, 150):
        x = np.arange(size, dtype=np.float32)
        for position in (-128, -121, -120, -3, -2, -1, 19, 20, 27, 28, 49, 50, 60, 127, 200, 0):
            position = np.array(position).astype(dtype)
            assert outcome(run, x, position) == outcome(on_cpu, x, position)
    gpu.counts.clear()
    run(x, position)
    assert gpu.counts["download"] == 0


def test_layers_check_a_position_on_the_gpu_only_once(gpu):
    def program(x, position):
        for _ in range(3):
            x = compilation.as_subgraph(lambda x, i: x + x[i + 1])(x, position)
        return x

    run = compiled(program, VECTOR, POSITION)
    np.testing.assert_array_equal(run(X, device_tensor(np.int32(0))).to_numpy(), X + 7)
    assert gpu.counts["kernels"] == 3 * 2 + 1
    with pytest.raises(IndexError, match="index 8 is"):
        run(X, device_tensor(np.int32(7)))


def test_a_bad_index_ends_a_loop():
    def program(x):
        return F.while_loop(lambda i: x[i] >= 0, lambda i: i + 1, 0)

    with pytest.raises(IndexError, match="index 8 is out of range for an axis of size 8"):
        compiled(program, VECTOR)(X)


def test_sizes_are_checked_only_in_the_branch_that_runs():
    def program(x, y, is_used):
        return F.cond(is_used, lambda: x + y, lambda: x)

    specs = ANY_VECTOR, TensorType("float32", ["m"]), TensorType("bool", [])
    on_cpu, run = compiled(program, *specs, device=CPU()), compiled(program, *specs)
    for arguments in [(X, X[:3], True), (X, X[:3], False), (X, X, True)]:
        assert outcome(run, *arguments) == outcome(on_cpu, *arguments)


def test_a_profile_has_every_launch():
    run = compiled(doubled_thrice, VECTOR)
    for _ in range(2):
        run(X)
    profile = run.profile(X + 1)
    assert [(event.flops, event.bytes) for event in profile.events] == [(8, 64)] * 3
    assert [(kernel.calls, kernel.location.file) for kernel in profile.kernels] == [(3, __file__)]
    np.testing.assert_array_equal(profile.result.to_numpy(), 8 * X + 8)


def test_callables_share_uploaded_weights_only_if_they_are_equal(gpu):
    first = compiled(layers, VECTOR, weights=WEIGHTS)
    one_block = gpu.allocated_bytes
    equal, other = first.bind(WEIGHTS), first.bind({**WEIGHTS, "2.w": X})
    for run in (equal, other):
        run._function.share_weights_with([first._function])
    allocator.release_cache(gpu)
    assert gpu.allocated_bytes == 2 * one_block
    np.testing.assert_array_equal(to_arrays([equal(X), other(X)]), [4 * X + 3, 4 * X + 1])


def test_a_named_arch_needs_no_gpu_until_the_call():
    with using_drivers(no_gpu):
        run = compiled(layers, VECTOR, device=Accelerator(0, "sm_80"), weights=WEIGHTS)
        assert ".target sm_80" in run.assembly()
        with pytest.raises(DeviceError, match="no NVIDIA GPU"):
            run(X)
        with pytest.raises(DeviceError, match=r"(?s)no NVIDIA GPU.*arch='sm_90'"):
            compiled(doubled_thrice, VECTOR)
    np.testing.assert_array_equal(run(X).to_numpy(), 4 * X + 3)


def test_a_gpu_that_is_too_old_is_refused():
    old = Simulator(arch="sm_80")
    with using_drivers(lambda number: old):
        with pytest.raises(DeviceError, match="compiled for sm_90, and the GPU is the older sm_80"):
            compiled(doubled_thrice, VECTOR, device=Accelerator(0, "sm_90"))(X)
        old.properties = old.properties._replace(arch="sm_75")
        with pytest.raises(DeviceError, match="is sm_75; stagec needs sm_80"):
            compiled(doubled_thrice, VECTOR)


def test_a_call_works_after_one_that_had_no_memory():
    with simulated_gpus(memory_bytes=1 << 20):
        run = compiled(doubled_thrice, ANY_VECTOR)
        run(X)
        with pytest.raises(OutOfMemoryError, match="the working memory of a run"):
            run(np.zeros(100_000, np.float32))
        np.testing.assert_array_equal(run(X).to_numpy(), 8 * X)


def test_each_step_can_be_shown():
    module = compilation.stage(lambda x: x + 1)(on_gpu(VECTOR, Accelerator(0, "sm_90")))._program
    texts = {step: lower_to(module, step) for step in STEP_NAMES}
    assert "gpu.func" in texts["codegen"]
    assert "nvvm." in texts["llvm"]
    assert "ptx_kernel" in texts["llvm-ir"]
    assert re.search(r"\.visible \.entry kernel0_add", texts["assembly"])
