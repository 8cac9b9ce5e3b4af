"""The values that are stored so that a CPU's register tiles read and write whole runs of memory.

A transpose is fast only in a kernel that goes through it by squares, so one that stands next to a
matmul is left out of that matmul's kernel.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from stagec.compiler.passes.patterns import SHORTEST_RUN, behind, windows_behind
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.graph import Graph, Value
from stagec.ir.op import View

_PRODUCTS = ops.MatMul | ops.Packed
#: Up to so many elements, a further kernel gains nothing. An operand is read many times over.
_SMALL_OPERAND, _SMALL_RESULT = 1 << 12, 1 << 15


def cuts_around_tiles(graph: Graph) -> set[Value]:
    """The values of `graph` that must not join the kernel that reads them."""
    lefts = [node.inputs[0] for node in graph.nodes if isinstance(node.op, _PRODUCTS)]
    before = {cut for left in lefts for cut in _cuts_before(left) if _exceeds(cut, _SMALL_OPERAND)}
    return before | {cut for cut in _cuts_after(graph) if _exceeds(cut, _SMALL_RESULT)}


def _exceeds(value: Value, elements: int) -> bool:
    return dims.bounds(value.type.size)[1] > elements


def _cuts_before(left: Value) -> Iterator[Value]:
    """A left operand's transpose, or the padding of an image with few channels."""
    value, has_few_channels = left, False
    if (windows := windows_behind(left)) is not None:
        assert isinstance(windows.op, ops.Windows)
        value, taps = windows.operands[0], math.prod(windows.op.window)
        has_few_channels = not _is_long(left.shape[-1] // taps)
    while isinstance(value.op, View | ops.Pad | ops.Cast):
        if isinstance(value.op, ops.Pad) if has_few_channels else _transposes(value):
            yield value
            return
        value = value.operands[0]


def _cuts_after(graph: Graph) -> Iterator[Value]:
    """The last value of each epilogue that is then transposed."""
    epilogues: set[Value] = set()
    for node in graph.nodes:
        follows = not epilogues.isdisjoint(node.inputs)
        if follows and isinstance(node.op, View) and _transposes(node.output):
            yield behind(node.output, View)
        elif isinstance(node.op, _PRODUCTS) or (
            follows and isinstance(node.op, View | ops.Pointwise | ops.Cast)
        ):
            epilogues.add(node.output)


def _transposes(value: Value) -> bool:
    """Whether `value` is a permute that trades one long innermost axis for another."""
    if not isinstance(value.op, ops.Permute):
        return False
    shape = value.operands[0].shape
    axes = [axis for axis in value.op.axes if shape[axis] != 1]
    if not axes or axes[-1] == max(axes):
        return False
    after = axes[axes.index(max(axes)) + 1 :]
    before = [axis for axis in axes if axis > max(after)]
    return all(_is_long(dims.product(shape[axis] for axis in run)) for run in (before, after))


def _is_long(size: Size) -> bool:
    return dims.bounds(size)[1] >= SHORTEST_RUN
