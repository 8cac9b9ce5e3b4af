"""Uses the real driver file and cuda-bindings, in a process whose libcuda is the stand-in."""

import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import stagec
from stagec import Accelerator, Tensor, TensorType, compilation
from stagec import functional as F
from stagec.errors import DeviceError, OutOfMemoryError
from stagec.runtime.cuda import allocator
from stagec.runtime.cuda.devices import (
    TrackedStream,
    driver_for,
    gpu_count,
    open_cuda,
    using_drivers,
)
from stagec.runtime.cuda.interface import LEGACY_STREAM, DeviceCode, Properties
from tests.gpu.libcuda.library import PRIMARY_CONTEXT, Library

GPU = Accelerator(0)
NO_DEVICE, ILLEGAL_ADDRESS = 100, 700
TABLE = np.arange(80_000, dtype=np.float32).reshape(20, 4000) % 7


def model(x, rows):
    y = F.take(F.constant_external("table", TensorType("float32", TABLE.shape, GPU)), rows, axis=0)
    (y,) = F.while_loop(lambda s: s[0][0, 0] < 40, lambda s: (s[0] + 20,), (y + x,))
    return y, F.sum(y, axis=1)


def expected(x, rows):
    y = TABLE[rows] + x
    while y[0, 0] < 40:
        y = y + 20
    return y, y.sum(axis=1)


def opens_the_device(cuda):
    cuda.failures["cuInit"] = NO_DEVICE
    with pytest.raises(DeviceError, match=r"no NVIDIA GPU.*CUDA_ERROR_NO_DEVICE"):
        driver_for(0)
    cuda.failures.clear()
    with pytest.raises(DeviceError, match="no GPU 1: CUDA finds 1"):
        driver_for(1)
    properties = Properties("Stand-in H100", "sm_90", 80 << 30, 227 << 10, 114)
    assert (gpu_count(), driver_for(0).properties) == (1, properties)
    assert not cuda.calls["cuDevicePrimaryCtxRetain"]


def holds_an_upload_until_it_is_done(cuda):
    """The stand-in reads the host's memory only when something waits for the copy."""
    for count, size in ((600, 1), (3, 200), (3, 16_384), (3, 16_385)):
        source, tensors, waits = np.empty(size, np.int32), [], cuda.calls["cuStreamSynchronize"]
        for number in range(count):
            source[:] = number
            tensors.append(Tensor(source, device=GPU))
        assert size > 1 or cuda.calls["cuStreamSynchronize"] - waits == 2
        for number, tensor in enumerate(tensors):
            assert (tensor.to_numpy() == number).all()


def records_on_a_stream(cuda):
    run = compilation.compile(lambda x, k: x * k)(
        TensorType("float32", [4], GPU), TensorType("float32", [], GPU)
    )
    cuda.known_code.append(run._program.executable.gpu_code.code)
    x, own = Tensor([1.0, 2, 3, 4], device=GPU), stagec.Stream(GPU)
    stream, (_, handle) = stagec.Stream(own), own.__cuda_stream__()
    with stream, cuda.gpu.capturing(handle) as graph:
        y = run(x, 3.0)
    cuda.gpu.replay_captured(graph, handle)
    stream.synchronize()
    assert y.tolist() == [3, 6, 9, 12]
    graph.destroy()
    cuda.contexts.stack.clear()
    default = SimpleNamespace(__cuda_stream__=lambda: (0, 0))
    assert stream.device == stagec.Stream(default).device == GPU


def runs_and_frees_a_program(cuda):
    specs = TensorType("float32", [2, 4000], GPU), TensorType("int32", [2], GPU)
    run = compilation.compile(model, {"table": TABLE})(*specs)
    cuda.known_code.append(run._program.executable.gpu_code.code)

    def check(number):
        x, rows = np.full((2, 4000), number, np.float32), np.array([number, -1], np.int32)
        arguments = Tensor(x, device=GPU), Tensor(rows, device=GPU)
        results = run(*arguments)
        for result, right in zip(results, expected(x, rows), strict=True):
            np.testing.assert_array_equal(result.to_numpy(), right)
        assert cuda.contexts.stack in ([], [PRIMARY_CONTEXT])
        return arguments

    kept = [check(number) for number in range(3)]  # So each call has other addresses.
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(check, range(2)))
    assert cuda.calls["cuGraphLaunch"] and cuda.calls["cuGraphExecKernelNodeSetParams"]
    assert cuda.calls["cuFuncSetAttribute"] and cuda.calls["cuMemcpyDtoDAsync"]
    with pytest.raises(IndexError, match="index 20 is out of range"):
        run(kept[0][0], np.array([0, 20], np.int32))
    assert run.profile(kept[0][0], np.array([0, 1], np.int32)).seconds > 0


def gives_a_graph_the_grids_of_late_sizes(cuda):
    def ramp(n):
        return compilation.as_subgraph(lambda x: x * 2)(F.arange(n) + 1)

    run = compilation.compile(ramp)(TensorType("int64", [], GPU))
    cuda.known_code.append(run._program.executable.gpu_code.code)
    graphs, replays = cuda.calls["cuGraphCreate"], cuda.calls["cuGraphLaunch"]
    for n in (3, 3, 3, 5000, 5000, 5000):
        np.testing.assert_array_equal(run(n).to_numpy(), 2 * np.arange(n) + 2)
    assert (cuda.calls["cuGraphCreate"] - graphs, cuda.calls["cuGraphLaunch"] - replays) == (1, 4)


def overlaps_kernels_where_the_driver_can(cuda):
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    spec = TensorType("float32", x.shape, Accelerator(0, "sm_90a"))
    for cuda.version, edges in ((12020, 0), (12030, 1)):
        with using_drivers(open_cuda):
            run = compilation.compile(lambda x: (x + 1) @ x.T @ x)(spec)
            cuda.known_code.append(run._program.executable.gpu_code.code)
            for _ in range(2):
                np.testing.assert_array_equal(run(x).to_numpy(), (x + 1) @ x.T @ x)
        assert min(cuda.calls["cuGraphAddDependencies"], 1) == edges


def leaves_nothing_behind(cuda):
    stagec.cache.clear()
    gc.collect()
    stagec.synchronize(GPU)
    allocator.release_cache(driver_for(0))
    stagec.synchronize(GPU)
    assert [cuda.live(kind) for kind in ("module", "graph", "executable")] == [0] * 3
    assert cuda.live("event") == 2  # The default stream's, and that of the one beside captures.
    assert cuda.gpu.allocated_bytes == 0


def keeps_the_threads_context(cuda):
    for context, pushes in ((0xBEEF, 1), (PRIMARY_CONTEXT, 0)):
        cuda.contexts.stack[:], before = [context], cuda.calls["cuCtxPushCurrent"]
        driver_for(0).synchronize()
        assert cuda.contexts.stack == [context]
        assert cuda.calls["cuCtxPushCurrent"] - before == pushes


def orders_streams(cuda):
    driver, foreign = driver_for(0), 0x7F12_3456_7890
    driver.record(event := driver.create_event(), LEGACY_STREAM)
    assert not driver.has_happened(event)
    driver.order(LEGACY_STREAM, foreign)
    assert driver.has_happened(event)


def reports_failures(cuda):
    driver = driver_for(0)
    with pytest.raises(DeviceError, match=r"INVALID_PTX:\n.*Missing \.version"):
        driver.load(DeviceCode("no PTX", b""))
    with pytest.raises(OutOfMemoryError, match="the GPU has no memory"):
        allocator.allocate(TrackedStream(driver, LEGACY_STREAM), 1 << 33, "a test")
    cuda.failures["cuStreamSynchronize"] = ILLEGAL_ADDRESS
    with pytest.raises(DeviceError, match=r"cannot be used again.*cuStreamSynchronize"):
        driver.synchronize(LEGACY_STREAM)
    cuda.failures.clear()


def refuses_after_a_fork(cuda):
    if (child := os.fork()) == 0:
        try:
            driver_for(0).synchronize()
        except DeviceError as error:
            os._exit(0 if "spawn" in str(error) else 1)
        os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def main():
    cuda = Library(sys.argv[1])
    try:
        opens_the_device(cuda)
        runs_and_frees_a_program(cuda)
        gives_a_graph_the_grids_of_late_sizes(cuda)
        holds_an_upload_until_it_is_done(cuda)
        records_on_a_stream(cuda)
        leaves_nothing_behind(cuda)
        keeps_the_threads_context(cuda)
        orders_streams(cuda)
        reports_failures(cuda)
        refuses_after_a_fork(cuda)
        overlaps_kernels_where_the_driver_can(cuda)
    finally:
        assert not cuda.faults, cuda.faults[0]
    print(*sorted(cuda.calls))


if __name__ == "__main__":
    main()
