"""Ops that select and rearrange elements without computing. Kernels fold them into indices."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from stagec.errors import InvalidValueError, OutOfRangeError
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import Array
from stagec.ir.indices import Index, broadcast_index, flatten_index, unflatten_index
from stagec.ir.op import Batching, View
from stagec.ir.rules import Rules, check_axes, check_lengths
from stagec.ir.types import TensorType


class Reshape(View):
    """The elements of `x`, in row-major order, under another `shape`."""

    mnemonic = "reshape"
    batching = Batching.CUSTOM
    is_rearrangement = True
    shape: Shape

    def normalized(self, shape: Shape) -> Self:
        """One size may be -1, which stands for whatever keeps the number of elements."""
        others = [size for size in self.shape if size != -1]
        if len(others) != len(self.shape) - 1 or 0 in others:
            return self
        missing = dims.product(shape) // dims.product(others)
        return self.replace(shape=tuple(missing if size == -1 else size for size in self.shape))

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        result = TensorType(x.dtype, self.shape)
        rules.equal(x.size, result.size, f"the number of elements differs from that of {result}")
        return result

    def evaluate(self, x: Array) -> Array:
        return x.reshape(self.shape)

    def source_index(self, index: Index, source: Shape) -> Index:
        return _reshape_index(index, self.shape, source)

    def result_index(self, index: Index, source: Shape) -> Index:
        return _reshape_index(index, source, self.shape)


def _reshape_index(index: Index, old: Shape, new: Shape) -> Index:
    """Converts `index` one group of axes at a time, so that untouched axes keep a plain index.

    A group ends wherever the axes so far have as many elements in `old` as in `new`.
    """
    result: list[Size] = []
    start = 0
    for stop in range(1, len(old)):
        elements, done = dims.product(old[start:stop]), len(result)
        for end in range(done, len(new)):
            if dims.product(new[done:end]) == elements:
                position = flatten_index(index[start:stop], old[start:stop])
                result += unflatten_index(position, new[done:end])
                start = stop
                break
    position = flatten_index(index[start:], old[start:])
    return (*result, *unflatten_index(position, new[len(result) :]))


class Permute(View):
    """`x` with its axes in another order: axis `i` of the output is axis `axes[i]` of `x`."""

    mnemonic = "permute"
    batching = Batching.CUSTOM
    is_rearrangement = True
    axes: tuple[int, ...]

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        check_lengths(x.rank, axes=self.axes)
        check_axes(self.axes, x.rank)
        return TensorType(x.dtype, self.result_index(x.shape, x.shape))

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.axes)

    def source_index(self, index: Index, source: Shape) -> Index:
        return tuple([index[self.axes.index(axis)] for axis in range(len(index))])

    def result_index(self, index: Index, source: Shape) -> Index:
        return tuple([index[axis] for axis in self.axes])


class Broadcast(View):
    """`x` stretched to `shape`, as in NumPy."""

    mnemonic = "broadcast"
    batching = Batching.CUSTOM
    shape: Shape

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        result = TensorType(x.dtype, self.shape)
        rules.broadcasts_to(x.shape, self.shape, f"it does not broadcast to {result}")
        return result

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(x, tuple(map(int, self.shape)))

    def source_index(self, index: Index, source: Shape) -> Index:
        return broadcast_index(index, source)


class Slice(View):
    """Along each axis `i` of `x`, `shape[i]` elements from `starts[i]` on, `steps[i]` apart."""

    mnemonic = "slice"
    batching = Batching.CUSTOM
    starts: Shape
    shape: Shape
    steps: tuple[int, ...]

    @classmethod
    def defaults(cls, shape: Shape, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"starts": (0,) * len(shape), "steps": (1,) * len(shape)}

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        check_window(rules, x.shape, self.starts, self.shape, self.steps)
        return TensorType(x.dtype, self.shape)

    def evaluate(self, x: Array) -> Array:
        return np.asarray(x[window_slices(self.starts, self.shape, self.steps)])

    def source_index(self, index: Index, source: Shape) -> Index:
        return tuple(map(dims.add, self.starts, index, self.steps))


def check_window(
    rules: Rules, whole: Shape, starts: Shape, sizes: Shape, steps: tuple[int, ...]
) -> None:
    """Demands that a strided window lies inside a tensor of shape `whole`, or is empty."""
    check_lengths(len(whole), starts=starts, sizes=sizes, steps=steps)
    if 0 in steps:
        raise InvalidValueError("a slice's step cannot be zero")
    for extent, start, size, step in zip(whole, starts, sizes, steps, strict=True):
        if start == 0 and step == 1 and size == extent:
            continue
        last = start + (size - 1) * step
        low, high = (start, last) if step > 0 else (last, start)
        for room in (low, extent - high - 1):  # The elements before the window, and after it.
            if dims.bounds(room)[0] < 0:
                reason = f"{size} elements from index {start} do not fit an axis of size {extent}"
                # The product is 0 for an empty window, which fits wherever it starts.
                rules.at_least(room * size, 0, reason, OutOfRangeError)


def window_slices(starts: Shape, sizes: Shape, steps: tuple[int, ...]) -> tuple[slice, ...]:
    """The NumPy index of a strided window with static starts and sizes."""
    slices = []
    for start, size, step in zip(map(int, starts), map(int, sizes), steps, strict=True):
        stop = start + size * step
        slices.append(slice(start, stop if stop >= 0 else None, step) if size else slice(0, 0))
    return tuple(slices)


class Windows(View):
    """Sliding windows over some `axes` of `x`.

    Along `axes[i]`, a window has `window[i]` elements that are `dilations[i]` apart, and it moves
    by `strides[i]`. In the output that axis counts the window's positions, and the window's own
    axes go last.
    """

    mnemonic = "windows"
    batching = Batching.NAMED_AXES
    axes: tuple[int, ...]
    window: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]

    @classmethod
    def defaults(cls, shape: Shape, given: Mapping[str, Any]) -> dict[str, Any]:
        return dict.fromkeys(("strides", "dilations"), (1,) * len(given.get("axes", ())))

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        check_axes(self.axes, x.rank)
        lists = {"window": self.window, "strides": self.strides, "dilations": self.dilations}
        check_lengths(len(self.axes), **lists)
        shape = list(x.shape)
        for axis, size, stride, dilation in zip(self.axes, *lists.values(), strict=True):
            shape[axis] = window_count(rules, shape[axis], size, stride, dilation)
        return TensorType(x.dtype, (*shape, *self.window))

    def evaluate(self, x: Array) -> Array:
        spans = list(map(_span, self.window, self.dilations))
        every = np.lib.stride_tricks.sliding_window_view(x, spans, self.axes)
        strides = dict(zip(self.axes, self.strides, strict=True))
        steps = [*(strides.get(axis, 1) for axis in range(x.ndim)), *self.dilations]
        return np.asarray(every[tuple(slice(None, None, step) for step in steps)])

    def source_index(self, index: Index, source: Shape) -> Index:
        result = list(index[: len(source)])
        taps = index[len(source) :]
        for i, axis in enumerate(self.axes):
            result[axis] = index[axis] * self.strides[i] + taps[i] * self.dilations[i]
        return tuple(result)


def _span(size: int, dilation: int) -> int:
    """How many elements a window reaches over, from its first to its last."""
    return (size - 1) * dilation + 1


def window_count(rules: Rules, extent: Size, size: int, stride: int, dilation: int) -> Size:
    """How many windows fit an axis. At least one must."""
    if min(size, stride, dilation) < 1:
        raise InvalidValueError(
            f"a window's size, stride and dilation must be positive: {size}, {stride}, {dilation}"
        )
    span = _span(size, dilation)
    rules.at_least(extent, span, "the padded input is smaller than the window")
    return (extent - span) // stride + 1
