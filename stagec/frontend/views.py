"""What a view is: a base, and the steps that lead from it, such as slices and reshapes.

This module works on shapes and arrays alone. `functions/views.py` makes the tensors.
"""

from __future__ import annotations

import copy
from collections.abc import Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.ops import Broadcast, DynamicSlice, Permute, Reshape, Slice
from stagec.runtime.arrays.memory import address_of
from stagec.runtime.arrays.placement import Memory

#: The class of tensors, which is built on this module.
Base = TypeVar("Base")
ViewOp: TypeAlias = Reshape | Permute | Slice | DynamicSlice | Broadcast


class Step(NamedTuple):
    """One op on the way from a base to a view, with the shapes before and after it."""

    op: ViewOp
    source: Shape
    shape: Shape
    #: The starts of a `DynamicSlice`: traced tensors, which nothing writes.
    starts: tuple[Any, ...] = ()


class View(NamedTuple, Generic[Base]):
    """A base, which is never a view itself, and the steps from it."""

    base: Base
    steps: tuple[Step, ...]
    #: For a traced view, the state of the base when it was last read.
    stamp: Hashable = None

    @property
    def is_read_only(self) -> bool:
        return any(isinstance(step.op, Broadcast) for step in self.steps)

    @property
    def is_reversed(self) -> bool:
        """Whether it takes any axis backwards."""
        return any(isinstance(op, Slice) and min(op.steps) < 0 for op, *_ in self.steps)


def merged(steps: Sequence[Step], further: Sequence[Step]) -> tuple[Step, ...]:
    """`steps` and then `further`, for fixed sizes.

    Steps of one kind are merged, so that `x = x[1:].T` in a loop does not add to them for ever.
    """
    chain = list(steps)
    for step in further:
        _append(chain, step)
    return tuple(chain)


def _append(chain: list[Step], step: Step) -> None:
    """Adds `step`, merged with the last one where they are of one kind."""
    match chain[-1].op if chain else None, step.op:
        case Reshape(), Reshape():
            step = step._replace(source=chain.pop().source)
        case Permute(outer), Permute(inner):
            step = Step(Permute(tuple(outer[a] for a in inner)), chain.pop().source, step.shape)
        case Slice(starts, _, strides), Slice(offsets, sizes, factors) if 0 not in sizes:
            starts = tuple(map(dims.add, starts, offsets, strides))
            both = zip(sizes, strides, factors, strict=True)
            cut = Slice(starts, sizes, tuple(1 if n == 1 else a * b for n, a, b in both))
            step = Step(cut, chain.pop().source, sizes)
        case Permute(axes) as turn, Slice(starts, sizes, strides):
            # The slice moves in front of the permutation, where it may merge with an earlier one.
            inverse = [axes.index(axis) for axis in range(len(axes))]
            starts, cut_sizes = tuple(starts[a] for a in inverse), tuple(sizes[a] for a in inverse)
            cut = Slice(starts, cut_sizes, tuple(strides[a] for a in inverse))
            _append(chain, Step(cut, chain.pop().source, cut_sizes))
            step = Step(turn, cut_sizes, sizes)
    chain.append(step)


def part_of(memory: Memory, steps: Sequence[Step]) -> Memory:
    """The part of a base's memory that these steps lead to. Nothing is copied."""
    if not steps:
        return memory
    array: Any = memory if isinstance(memory, np.ndarray) else memory.layout_view()
    for op, _, shape, _ in steps:
        array = array.reshape(shape, copy=False) if isinstance(op, Reshape) else op.evaluate(array)
    if isinstance(memory, np.ndarray):
        return np.asarray(array)
    part = copy.copy(memory)
    part.address, part.shape = address_of(array), array.shape
    part.strides = None if array.flags.c_contiguous else array.strides
    part.is_writable = array.flags.writeable
    return part


def regroups(step: Step) -> bool:
    """Whether the step merges or splits axes, which not every view can do in place."""
    return isinstance(step.op, Reshape) and _without_ones(step.source) != _without_ones(step.shape)


def _without_ones(shape: Shape) -> list[Size]:
    return [size for size in shape if size != 1]


def has_strides(steps: Sequence[Step], strides: Sequence[Size] | None) -> bool:
    """Whether strides can describe what the steps lead to. Where not, NumPy's reshape copies.

    `strides` are those of the base, or None if it is row-major.
    """
    current = _row_major(steps[0].source, 1) if strides is None else list(strides)
    for op, source, shape, _ in steps:
        if 0 in shape:
            return True
        match op:
            case Permute(axes):
                current = [current[axis] for axis in axes]
            case Slice():
                current = list(map(dims.multiply, current, op.steps))
            case Broadcast():
                kept = [0 if size == 1 else s for size, s in zip(source, current, strict=True)]
                current = [*[0] * (len(shape) - len(source)), *kept]
            case Reshape():
                reshaped: list[Size] = [0] * len(shape)
                for old, new in matching_axes(source, shape):
                    unit = current[old[-1]] if old else 0
                    if [current[a] for a in old] != _row_major([source[a] for a in old], unit):
                        return False
                    for axis, s in zip(new, _row_major([shape[a] for a in new], unit), strict=True):
                        reshaped[axis] = s
                current = reshaped
    return True


def _row_major(shape: Sequence[Size], unit: Size) -> list[Size]:
    return [dims.product([unit, *shape[axis + 1 :]]) for axis in range(len(shape))]


def matching_axes(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """Pairs each shortest run of old axes with the new ones that a reshape makes of it.

    Axes of size 1 are left out.
    """
    sources = [axis for axis, size in enumerate(old) if size != 1]
    targets = [axis for axis, size in enumerate(new) if size != 1]
    runs = []
    count = 1
    while count < len(sources):
        elements = dims.product([old[axis] for axis in sources[:count]])
        for end in range(1, len(targets)):
            if dims.product([new[axis] for axis in targets[:end]]) == elements:
                runs.append((sources[:count], targets[:end]))
                sources, targets, count = sources[count:], targets[end:], 0
                break
        count += 1
    return [*runs, (sources, targets)]
