"""Elemental rules: the value of an op at an index, from the values of its operands at others.

Layout and indexing ops only change the index, so they cost a kernel no memory traffic. Nothing here
depends on the target or on the loops that a generator chooses.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.indexer import Indexer, Mask
from stagec.compiler.codegen.extensions.values import apply_elemental
from stagec.compiler.codegen.math import conversions, elementwise
from stagec.compiler.codegen.math.exponential import exp_up_to_one
from stagec.compiler.passes.accesses import behind_views, part_starts, picked_index, stride_of
from stagec.errors import InternalError
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node, Value
from stagec.ir.indices import Index, broadcast_index, flatten_index, replace_axis
from stagec.ir.op import View
from stagec.ir.ops.random import threefry

Branch = Callable[[Mask | None], Val]


@dataclass
class SavedRow:
    """Scratch memory for one row of a costly value that several passes over the row read."""

    memory: Ptr
    axis: int
    is_written: bool = False
    is_complete: bool = False


class Elements:
    """Evaluates the values of one kernel. A 16-bit float comes widened to float32."""

    def __init__(self, indexer: Indexer, memory: Mapping[Value, Ptr]) -> None:
        self.indexer, self.builder, self.memory = indexer, indexer.builder, memory
        #: What the generator has computed itself for the current index: a matmul or a reduction.
        self.given: dict[Value, Val] = {}
        self.saved_rows: dict[Value, SavedRow] = {}
        self._evaluated: dict[tuple[Value, Index, Mask | None], Val] = {}

    def at(self, value: Value, index: Index, mask: Mask | None = None) -> Val:
        """`value[index]`. Lanes outside `mask` read no memory, and their results mean nothing."""
        if value in self.given:
            return self.given[value]
        if mask is not None and mask.has_lane and self.indexer.width(*index) == 1:
            mask = None
        found = self._evaluated.get((value, index, mask))
        if found is None or not found.scope.is_open:
            found = self._evaluated[value, index, mask] = self._fetch(value, index, mask)
        return found

    def broadcast_at(self, value: Value, index: Index, mask: Mask | None = None) -> Val:
        """The element of `value` that broadcasting pairs with `index`."""
        return self.at(value, broadcast_index(index, value.shape), mask)

    def position(self, indices: Value, index: Index, extent: Size, mask: Mask | None) -> Size:
        """A checked run-time index, counted from the front of an axis of `extent`."""
        indexer, index = self.indexer, broadcast_index(index, indices.shape)
        source, at = behind_views(indices, index)
        if isinstance(source.op, ops.Iota) and source.op.size == extent:
            return at[0]

        def from_front(given: Val) -> Val:
            wide = given.to(DType.int64)
            if not given.dtype.is_signed:
                return wide
            return wide + (wide < 0).select(indexer.value(extent), 0)

        is_loaded = source.node is None and self.given.keys().isdisjoint((indices, source))
        if not is_loaded or mask is not None or not indexer.loads_indices_apart:
            return indexer.variable(extent, from_front(self.at(indices, index, mask)))
        places = [tuple(indexer.in_lane(x, lane) for x in at) for lane in range(indexer.width(*at))]
        lanes = [from_front(self.at(source, place)) for place in places]
        return indexer.variable(extent, self.builder.join(lanes))

    def picked(
        self, axis: int, source: Value, indices: Sequence[Value], index: Index, mask: Mask | None
    ) -> Index:
        """The element of `source` that a gather reads, or a scatter writes, for `index`."""
        among = picked_index(axis, index, source.shape, len(indices))
        pairs = zip(indices, source.shape[axis:], strict=False)
        chosen = [self.position(operand, among, extent, mask) for operand, extent in pairs]
        return (*index[:axis], *chosen, *index[axis + len(among) :])

    def shifts(
        self,
        whole: Value,
        axes: Sequence[int],
        starts: Sequence[Value],
        index: Index,
        mask: Mask | None,
    ) -> Index:
        """How far run-time starts move the element `index` of a window into `whole`."""
        shifts: list[Size] = [0] * len(index)
        for axis, start in zip(axes, starts, strict=True):
            own_mask = mask if start.shape else None
            shifts[axis] = self.position(start, index, whole.shape[axis], own_mask)
        return tuple(shifts)

    def address(self, value: Value, index: Index) -> tuple[Ptr, Size] | None:
        """Where `value[index]` lies, if `value` is only a view of memory."""
        value, index = behind_views(value, index)
        if value.node is not None:
            return None
        return self.memory[value], dims.expand_remainders(flatten_index(index, value.shape))

    def rows_in_memory(
        self, value: Value, index: Index, row: Size, column: Size
    ) -> tuple[Ptr, Size, Size] | None:
        """The memory, first offset and stride of a matrix with contiguous, evenly spaced rows.

        `value[index]` is its element at the variables `row` and `column`.
        """
        if (found := self.address(value, index)) is None:
            return None
        base, offset = found
        stride = stride_of(offset, row)
        if stride is None or (column != 0 and stride_of(offset, column) != 1):
            return None
        return base, offset - (row * stride + column), stride

    def _fetch(self, value: Value, index: Index, mask: Mask | None) -> Val:
        if value.node is None:
            loaded = self.indexer.load(self.memory[value], flatten_index(index, value.shape), mask)
            return conversions.from_storage(loaded)
        row = self.saved_rows.get(value)
        if row is not None and row.is_complete:
            return self.indexer.load(row.memory, index[row.axis], mask, constant=False)
        result = self._compute(value.node, index, mask)
        if row is not None:
            self.indexer.store(row.memory, index[row.axis], result, None)
            row.is_written = True
        return result

    def _compute(self, node: Node, index: Index, mask: Mask | None) -> Val:
        op, inputs = node.op, node.inputs
        match op:
            case View():
                return self.at(inputs[0], op.source_index(index, inputs[0].shape), mask)
            case ops.Elementwise("exp") if _is_never_positive(inputs[0]):
                power = exp_up_to_one(self.at(inputs[0], index, mask))
                return conversions.round_to(power, node.output.dtype)
            case ops.Elementwise(function):
                operands = [self.broadcast_at(value, index, mask) for value in inputs]
                return elementwise.apply_rounded(function, operands, node.output.dtype)
            case ops.ExtensionMap():
                operands = [self.broadcast_at(value, index, mask) for value in inputs]
                return apply_elemental(self.builder, node, op, operands)
            case ops.Threefry():
                operands = [self.broadcast_at(value, index, mask) for value in inputs]
                words: Sequence[Val] = threefry(*operands)
                return (words[0].to(DType.uint64) << 32) | words[1].to(DType.uint64)
            case ops.Cast(dtype):
                return conversions.convert(self.at(inputs[0], index, mask), inputs[0].dtype, dtype)
            case ops.BitCast(dtype):
                stored = conversions.to_storage(self.at(inputs[0], index, mask), inputs[0].dtype)
                return conversions.from_storage(stored.bitcast(dtype))
            case ops.Constant(type):
                number = op.evaluate().astype(type.dtype.widened.dtype).item()
                return self.builder.constant(number, type.dtype.widened)
            case ops.Iota():
                return self.indexer.value(dims.expand_remainders(index[0]))
            case ops.DimValue(size):
                return self.indexer.value(size)
            case ops.BufferLoad():
                return self.at(inputs[0], index, mask)
            case ops.Gather(axis):
                source_index = self.picked(axis, inputs[0], inputs[1:], index, mask)
                return self.at(inputs[0], source_index, mask)
            case ops.DynamicSlice(axes):
                shifts = self.shifts(inputs[0], axes, inputs[1:], index, mask)
                return self.at(inputs[0], tuple(map(dims.add, index, shifts)), mask)
            case ops.Pad(before, after):
                return self._pad(inputs[0], inputs[1], before, after, index, mask)
            case ops.Concat(axis):
                parts = list(zip(inputs, part_starts(node), strict=True))
                return self._concat(parts, axis, index, mask)
        raise InternalError(f"{op.name} has no elemental rule", node.location)

    def _pad(
        self, x: Value, fill: Value, before: Index, after: Index, index: Index, mask: Mask | None
    ) -> Val:
        inner = tuple(map(dims.subtract, index, before))
        is_negative, axes = self.indexer.is_negative, range(len(index))
        # `0 <= inner < x.shape` needs a test only on the sides that have padding.
        inside = [is_negative(-1 - inner[axis]) for axis in axes if before[axis] != 0]
        inside += [is_negative(inner[axis] - x.shape[axis]) for axis in axes if after[axis] != 0]
        element, padding = partial(self.at, x, inner), partial(self.at, fill, ())
        return self._either(inside, index, mask, element, padding)

    def _concat(
        self, parts: list[tuple[Value, Size]], axis: int, index: Index, mask: Mask | None
    ) -> Val:
        (part, start), *rest = parts
        position = index[axis] - start
        first = partial(self.at, part, replace_axis(index, axis, position))
        if not rest:
            return first(mask)
        inside = self.indexer.is_negative(position - part.shape[axis])
        return self._either([inside], index, mask, first, partial(self._concat, rest, axis, index))

    def _either(
        self,
        conditions: Sequence[Val | bool],
        index: Index,
        mask: Mask | None,
        if_all: Branch,
        otherwise: Branch,
    ) -> Val:
        """`if_all` where all conditions hold: by a branch if the lanes agree, else by masks."""
        if any(condition is False for condition in conditions):
            return otherwise(mask)
        undecided = [condition for condition in conditions if isinstance(condition, Val)]
        if not undecided:
            return if_all(mask)
        holds = reduce(operator.and_, undecided)
        if holds.lanes == 1:
            width = self.indexer.width(*index)
            return self.builder.choose(
                holds,
                lambda: [if_all(mask).spread(width)],
                lambda: [otherwise(mask).spread(width)],
            )[0]
        first, second = (
            Mask(part if mask is None else part & mask.lanes, False) for part in (holds, ~holds)
        )
        return holds.select(if_all(first), otherwise(second))


def _is_never_positive(value: Value) -> bool:
    """Whether `value` is `x - max(x)` or `-abs(x)`."""
    match value.op:
        case ops.Elementwise("negative"):
            return value.operands[0].op == ops.Elementwise("abs")
        case ops.Elementwise("subtract"):
            x, peak = value.operands
            is_peak = type(peak.op) is ops.Reduce and peak.op.reducer == "max"
            return is_peak and peak.operands == (x,)
    return False
