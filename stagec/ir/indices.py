"""Indices into tensors, written in the algebra of sizes."""

from __future__ import annotations

from typing import TypeAlias

from stagec.ir import dims
from stagec.ir.dims import Shape, Size

#: One expression for each axis of a tensor, over the loop variables of a kernel.
Index: TypeAlias = "Shape"


def broadcast_index(index: Index, shape: Shape) -> Index:
    """The element of an operand of `shape` that broadcasting pairs with `index`."""
    kept = index[len(index) - len(shape) :]
    return tuple([0 if size == 1 else entry for entry, size in zip(kept, shape, strict=True)])


def flatten_index(index: Index, shape: Shape) -> Size:
    """The position of `index` in row-major order."""
    position: Size = 0
    for entry, size in zip(index, shape, strict=True):
        position = dims.add(dims.multiply(position, size), entry)
    return position


def unflatten_index(position: Size, shape: Shape) -> Index:
    """The index at `position` in row-major order."""
    if 0 in shape:
        return (0,) * len(shape)
    index: list[Size] = [0] * len(shape)
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    for axis in reversed(axes[1:]):
        index[axis] = dims.modulo(position, shape[axis])
        position = dims.floor_divide(position, shape[axis])
    if axes:
        index[axes[0]] = position
    return tuple(index)


def replace_axis(entries: Shape, axis: int, *replacement: Size) -> Shape:
    """A shape or an index with the entry at `axis` replaced by any number of others."""
    return (*entries[:axis], *replacement, *entries[axis + 1 :])
