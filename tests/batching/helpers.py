"""Compares `vmap` with a Python loop over the examples."""

import itertools

import numpy as np

from stagec import BufferType, Dim, TensorType, compilation, vmap
from tests.helpers import assert_close
from tests.reference import interpret


def specs_of(arrays, buffers=(), axes=None):
    """The types of `arrays`. With `axes`, each of those has the symbolic size `batch`."""
    specs = []
    for position, array in enumerate(arrays):
        shape = list(array.shape)
        if axes is not None and axes[position] is not None:
            shape[axes[position]] = Dim("batch")
        specs.append((BufferType if position in buffers else TensorType)(array.dtype, shape))
    return specs


def example_of(arrays, axes, number):
    """Views of one example, so that its writes reach `arrays`."""
    return [
        array if axis is None else np.moveaxis(array, axis, 0)[number, ...]
        for array, axis in zip(arrays, axes, strict=True)
    ]


def looped(fn, arrays, axes, buffers=(), weights=None):
    """The stacked results of interpreting `fn` on each example, and then the buffers."""
    arrays = [array.copy() for array in arrays]
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    program = compilation.stage(fn)(*specs_of(example_of(arrays, axes, 0), buffers))._program
    results = [interpret(program, example_of(arrays, axes, i), weights) for i in range(size)]
    return [*map(np.stack, zip(*results, strict=True)), *(arrays[i] for i in buffers)]


def check(fn, *arrays, axes=None, buffers=(), weights=None, compiled=True, symbolic=False):
    """Checks `vmap(fn, axes)` interpreted and, if `compiled`, compiled. Gives it staged."""
    arrays, axes = list(map(np.asarray, arrays)), axes or (0,) * len(arrays)
    expected = looped(fn, arrays, axes, buffers, weights)
    specs = specs_of(arrays, buffers, axes if symbolic else None)
    staged = compilation.stage(vmap(fn, axes))(*specs)
    runs = [lambda *own: interpret(staged._program, own, weights)]
    for run in [*runs, staged.compile(weights)] if compiled else runs:
        own = [array.copy() for array in arrays]
        results = run(*own)
        results = results if isinstance(results, tuple | list) else [results]
        results = [*(x for x in results if x is not None), *(own[i] for i in buffers)]
        for position, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
            assert_close(actual, wanted, label=f"result {position} with in_axes={axes}")
    return staged


def every_mix(arrays):
    """Arguments and axes for each choice of which of `arrays`, batched on axis 0, stay so."""
    for axes in itertools.product((0, None), repeat=len(arrays)):
        if 0 in axes:
            yield [x if a == 0 else x[0, ...] for x, a in zip(arrays, axes, strict=True)], axes


def op_names(staged):
    """The op of each node, with each graph counted once."""
    return [node.op.name for node in staged._program.entry.all_nodes()]
