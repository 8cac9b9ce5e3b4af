"""Runs a function with the vectors of any CPU level, on inputs that end at a guard page."""

import ctypes
import mmap
from collections import ChainMap
from dataclasses import replace
from unittest import mock

import numpy as np

from stagec import TensorType, compilation
from stagec.compiler import driver
from stagec.ir.quantization import as_quantization
from stagec.ir.types import ShapedType
from stagec.runtime.target import host_target
from stagec.runtime.weights.checks import block_formats, check_weights
from stagec.support import config
from tests.gpu import offloading
from tests.gpu.harness import to_arrays

_LIBC = ctypes.CDLL(None)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def guarded_bytes(nbytes, at_end=True):
    """Bytes after whose last, or else before whose first, any access faults."""
    page = mmap.PAGESIZE
    end = page + -(-nbytes // page) * page
    block = np.frombuffer(mmap.mmap(-1, end + page, mmap.MAP_PRIVATE), np.uint8)
    for guard in (0, end):
        assert _LIBC.mprotect(ctypes.c_void_p(block.ctypes.data + guard), page, 0) == 0
    return block[end - nbytes : end] if at_end else block[page : page + nbytes]


def guarded(array, at_end=True):
    """A copy of `array` in `guarded_bytes`."""
    copy = guarded_bytes(array.nbytes, at_end).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class Compiled:
    """`fn` for float32 tensors of the given shapes, unless a shape is a whole type."""

    def __init__(self, fn, *shapes, level=None, weights=None, quantize=None):
        self.types = [s if isinstance(s, ShapedType) else TensorType("float32", s) for s in shapes]
        staged = compilation.stage(fn)(*self.types)
        #: False under `--offload`, where what is asserted of the CPU's code does not apply.
        self.is_on_cpu = not offloading.is_active()
        if not self.is_on_cpu:
            used = {name: weights[name] for name in staged.weights}
            compiled = staged.compile(used, quantize=quantize)
            self.executable = compiled._program.executable
            self.run = lambda *arrays: to_arrays(compiled(*arrays))
            return
        checked = check_weights(staged._weights, weights) if weights else {}
        options = {
            "quantization": as_quantization(quantize),
            "block_weights": block_formats(checked),
        }
        program = replace(staged._program, **options)
        target = host_target().with_vectors_of(level) if level else None
        self.executable = driver.compile_module(program, target)
        self.instance = self.executable.bind(ChainMap(program.snapshots, checked))

    def __call__(self, *arrays):
        return self.run(*map(guarded, arrays))

    def run(self, *arrays):
        """Runs on the arrays themselves, so that a buffer shows its writes."""
        return self.instance.run(arrays)


def is_the_same_with_any_threads(run, *arrays):
    """Whether all bits of the results agree, also with more threads than the machine has cores."""
    results = set()
    for threads in (1, 3, 64):
        with mock.patch.object(config, "threads_for_a_run", return_value=threads):
            results.add(tuple(result.tobytes() for result in run(*arrays)))
    return len(results) == 1


def assert_close(actual, expected, tolerance=2e-6):
    """Equal shapes, and errors within `tolerance` of the largest expected magnitude."""
    assert actual.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-30)
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=0, atol=tolerance * scale)


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return powers / powers.sum(axis, keepdims=True)
