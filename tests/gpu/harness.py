"""Simulated GPUs for tests, and differential tests in one line: `compare(F.softmax, array)`."""

import platform
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

from stagec import CPU, Accelerator, BufferType, Tensor, compilation
from stagec.errors import DeviceError
from stagec.frontend.tables import clear_tables
from stagec.ir.dtypes import as_dtype
from stagec.runtime.cuda import allocator
from stagec.runtime.cuda.devices import driver_for, using_drivers
from tests.gpu import hardware, ptxas
from tests.gpu.simulator import Simulator
from tests.helpers import TOLERANCES, spec_of, widened

GPU = Accelerator(0)
_CLASSES = {"size_class": allocator.size_class, "reusable_class": allocator.reusable_class}


def gpus_under_test(**options):
    """`simulated_gpus`, of which the first is a real one if the run asks for that."""
    if not hardware.IS_REQUESTED:
        return simulated_gpus(**options)
    return _installed([hardware.Hardware(**options), Simulator(1)])


@contextmanager
def simulated_gpus(count=2, assemble=True, exact=True, **options):
    """Yields new simulators, which are `Accelerator(0)` and so on. `options` are `Simulator`'s.

    If `exact`, allocations are not rounded up, so their ends are guarded. At the end, `ptxas` must
    accept all the code that was loaded, unless `assemble` is false.
    """
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("the simulator runs on x86-64 Linux")
    with _installed([Simulator(number, **options) for number in range(count)], exact) as gpus:
        yield gpus
    if assemble:
        for code in (code for gpu in gpus for code in gpu.loaded):
            ptxas.assert_accepted(code.ptx)


@contextmanager
def _installed(gpus, exact=True):
    clear_tables()  # Lazy ops would go on running on the GPUs of an earlier test.

    def open_driver(number):
        if number >= len(gpus):
            raise DeviceError(f"there is no GPU {number}: this machine has {len(gpus)}")
        return gpus[number]

    classes = dict.fromkeys(_CLASSES, lambda size: max(size, 1)) if exact else _CLASSES
    with using_drivers(open_driver), mock.patch.multiple(allocator, **classes):
        yield gpus
        for gpu in gpus:
            gpu.synchronize()


@contextmanager
def freeing_at_once():
    """Unmaps each block that is dropped meanwhile, as soon as another stream could have it.

    That is after the work before its stream's event, so any later use of it is a fault.
    """

    def unmap(block):
        stream, gpu = block.stream, block.stream.driver
        if isinstance(gpu, Simulator) and not block.is_shared:
            gpu.free_after(stream._event, block.address)
        else:
            keep(block)

    keep = allocator.Block.__del__
    with mock.patch.object(allocator.Block, "__del__", unmap):
        yield


def on_gpu(spec, device=GPU):
    """A tensor's or buffer's type, on a GPU."""
    return type(spec)(spec.dtype, spec.shape, device)


def to_arrays(results):
    """One result or a sequence of them, as a list of NumPy arrays."""
    if isinstance(results, list | tuple):
        return [array for result in results for array in to_arrays(result)]
    return [] if results is None else [np.array(results.to_numpy())]


def in_both_orders(run):
    """The arrays that `run()` gives, whose bits must not depend on the order of the threads."""
    gpu, outcomes = driver_for(0), []
    for backwards in (False, True):
        allocator.release_cache(gpu)  # Results then start as poison, and not as the last ones.
        with mock.patch.object(gpu, "backwards", backwards):
            outcomes.append(run())
    for forward, backward in zip(*outcomes, strict=True):
        if forward.tobytes() != backward.tobytes():
            message = "the result depends on the order of the threads"
            np.testing.assert_array_equal(widened(forward), widened(backward), message)
            raise AssertionError(message)
    return outcomes[0]


def run_on(device, function, *arrays, specs=None, symbolic=False, weights=None, **options):
    """The results of the compiled function, then what its buffer arguments hold afterwards."""
    specs = [on_gpu(spec, device) for spec in specs or (spec_of(x, symbolic) for x in arrays)]
    compiled = compilation.compile(function, weights, **options)(*specs)

    def run():
        own = [Tensor(array, device=device) for array in arrays]
        buffers = [x for x, spec in zip(own, specs, strict=True) if isinstance(spec, BufferType)]
        return to_arrays([compiled(*own), buffers])

    return run() if device == CPU() else in_both_orders(run)


def assert_same(actual, expected, tolerance=None, label=""):
    """Floats may differ by `tolerance`, or a few roundings, of the largest magnitude or of 1."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
    dtype = as_dtype(expected.dtype)
    if not dtype.is_float:
        np.testing.assert_array_equal(actual, expected, label)
        return
    actual, expected = widened(actual), widened(expected)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    limit = scale * (TOLERANCES[dtype.name] if tolerance is None else tolerance)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=limit, err_msg=label)


def compare(function, *arrays, tolerance=None, tf32=False, device=GPU, **options):
    """`function(*tensors)` must give on a simulated GPU what it gives on the CPU.

    `options` are those of `run_on` and of `compile`. Returns the GPU's results.
    """
    expected = run_on(CPU(), function, *arrays, **options)
    actual = run_on(device, function, *arrays, tf32=tf32, **options)
    for number, pair in enumerate(zip(actual, expected, strict=True)):
        assert_same(*pair, tolerance, f"result {number}")
    return actual
