"""Kernels with reductions: sums over any axes, pooling, softmax and norms.

A team of threads takes a row, or a vector of columns. It runs the reductions one after another, and
then writes the row. Where that would leave most of the GPU idle, several blocks share each row:
every reduction is then a launch, which leaves the totals of its parts for the later ones to join.
The order of a sum thus follows from the shape and the target alone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from stagec.compiler.codegen.builder.values import Combine, Val
from stagec.compiler.codegen.common.reads import Reads, RowAxes
from stagec.compiler.codegen.common.sizes import count_of, multiple_of, with_axes
from stagec.compiler.codegen.gpu.formations import Plan, Sweep, choose_plans
from stagec.compiler.codegen.gpu.kernel import GpuKernel, Room
from stagec.compiler.codegen.gpu.teams import Team, Turn, fold_pairs
from stagec.compiler.codegen.gpu.widths import load_ahead
from stagec.compiler.codegen.math import conversions, elementwise
from stagec.compiler.codegen.math.reductions import MOST_NARROW_STEPS
from stagec.ir import dims, ops
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node
from stagec.ir.indices import Index
from stagec.ir.ops.reductions import FOLDS, identity_of

#: A row shorter than this is read whole by one thread.
_SHORTEST_ROW = 4
#: A row in this many registers of each thread leaves room for the operands of the last pass.
_MODEST_ROW = 16


class Rows(RowAxes):
    """The launches of a kernel with reductions, whose vectors have up to `width` lanes."""

    def __init__(self, kernel: GpuKernel, reads: Reads, reductions: list[Node], width: int) -> None:
        super().__init__(reads, reductions, _SHORTEST_ROW)
        self.kernel = kernel
        rows = [axis for axis in self.shared if axis not in self.columns]
        #: Its vectors are the work of one team each.
        self.teams = _sweep(self.shape, rows, self.columns, width)
        along = 1 if self.columns else width
        self.sweeps = {}
        for node in reductions:
            assert isinstance(node.op, ops.Reduce)
            inner = reads.inner_axes(node)
            outer = [axis for axis in node.op.axes if axis not in inner]
            self.sweeps[node] = _sweep(node.inputs[0].shape, outer, inner, along)
        inner = reads.inner_run(self.serial)
        self.written = _sweep(
            self.shape, self.serial[: len(self.serial) - len(inner)], inner, along
        )

    def emit(self) -> None:
        kernel, sweeps = self.kernel, [*self.sweeps.values(), self.written]
        for number, plan in enumerate(choose_plans(kernel, self.reads, self.teams, sweeps)):
            if number:
                kernel.next_launch()
            if plan.parts == 1:
                self._in_one_launch(plan)
            else:
                self._in_parts(plan)

    def _begin(self, plan: Plan, parts: Size) -> None:
        self.team = Team(self.kernel, plan.formation, self.teams.total, parts)
        self.kernel.launch_if(plan.is_chosen)
        self._places: dict[tuple[Size, Size, Size, int], tuple[Size, Size]] = {}
        self.index = self._point((0,) * len(self.shape), self.teams, self.team.number)

    def _in_one_launch(self, plan: Plan) -> None:
        self._begin(plan, 1)
        if 0 < plan.row_registers <= _MODEST_ROW:
            # A norm's weights then arrive with its row, and not after the reductions.
            for turn in self.team.straight_turns(self.written.total) or ():
                load_ahead(
                    self.kernel, self.reads, self._point(self.index, self.written, turn.item)
                )
        for node in self.reductions:
            self._give(node, self._reduce(node))
        self._write()

    def _in_parts(self, plan: Plan) -> None:
        kernel, lanes = self.kernel, self.teams.width
        rooms: dict[Node, Room] = {}
        for node in [*self.reductions, None]:
            self._begin(plan, plan.parts if node or self.serial else 1)
            for earlier, room in rooms.items():
                self._give(earlier, self._join_parts(earlier, room, plan.parts))
            if node is None:
                self._write()
                return
            total = self._reduce(node)
            count = dims.product([plan.is_chosen, plan.parts, self.teams.total, lanes])
            rooms[node] = kernel.reserve(total.dtype, count)
            with kernel.within(self.team.member, 1), kernel.masked(self.team.mask):
                place = self._place_of(self.team.part, plan.parts)
                kernel.pointer(kernel.scratch(rooms[node]), place).store(total)
            kernel.next_launch()

    def _place_of(self, part: Size, parts: Size) -> Size:
        """Where the scratch memory holds the running team's total of `part`."""
        if self.columns:
            position = dims.add(self.team.number, dims.multiply(part, self.teams.total))
        else:
            position = dims.add(part, dims.multiply(self.team.number, parts))
        return dims.multiply(position, self.teams.width)

    def _join_parts(self, node: Node, room: Room, parts: Size) -> Val:
        kernel = self.kernel

        def total_of(part: Size) -> Val:
            place = kernel.pointer(kernel.scratch(room), self._place_of(part, parts))
            return place.load(self.teams.width, constant=True)

        return self._fold(node, room.dtype, parts, total_of, across_parts=False)

    def _reduce(self, node: Node) -> Val:
        """The total of the elements that the running block has of a reduction."""
        (operand,), sweep, formation = node.inputs, self.sweeps[node], self.team.formation
        assert isinstance(node.op, ops.Reduce)
        corner, dtype = self.reads.index_at(node.output, self.index), operand.dtype.widened
        most = formation.size * formation.batch * MOST_NARROW_STEPS
        drifts = node.op.reducer == "sum" and dims.bounds(sweep.total)[1] > most
        if dtype.is_float and (drifts or node.op.reducer == "prod"):
            dtype = DType.float64

        def element(item: Size) -> Val:
            value = self.kernel.elements.at(operand, self._point(corner, sweep, item))
            # A narrow product might overflow where the whole does not.
            return (value if drifts else value.to(dtype)).spread(sweep.width * self.teams.width)

        return self._fold(node, dtype, sweep.total, element, across_parts=True)

    def _fold(
        self,
        node: Node,
        dtype: DType,
        count: Size,
        element: Callable[[Size], Val],
        across_parts: bool,
    ) -> Val:
        """The team's total, in `dtype`, of `count` elements."""
        assert isinstance(node.op, ops.Reduce)
        identity, lanes = identity_of(node.op.reducer, node.output.dtype), self.teams.width
        combine: Combine = partial(elementwise.apply, FOLDS[node.op.reducer])

        def add(turns: Sequence[Turn], totals: list[Val]) -> list[Val]:
            values = []
            for item, mask in turns:
                value = element(item).fold(combine, lanes)
                values.append(value if mask is None else mask.lanes.select(value, identity))
            return [combine(totals[0], fold_pairs(values, combine).to(dtype))]

        start = self.kernel.builder.constant(identity, dtype, lanes)
        (total,) = self.team.share(count, [start], add, across_parts)
        return self.team.join(total, combine)

    def _give(self, node: Node, total: Val) -> None:
        elements = self.kernel.elements
        elements.given[node.output] = conversions.convert(total, total.dtype, node.output.dtype)
        self.derive_statistics(elements, self.index)

    def _write(self) -> None:
        kernel = self.kernel

        def write(turns: Sequence[Turn], _: list[Val]) -> list[Val]:
            points = [self._point(self.index, self.written, turn.item) for turn in turns]
            for point in points:  # Ahead of any branch, so that the loads overlap.
                kernel.elements.at(kernel.written, point)
            for point, turn in zip(points, turns, strict=True):
                with kernel.masked(turn.mask):
                    kernel.write(point, None)
            return []

        with kernel.masked(self.team.mask):
            self.team.share(self.written.total, [], write)

    def _point(self, index: Index, sweep: Sweep, item: Size) -> Index:
        """`index`, with the axes of `sweep` set to its vector `item`."""
        key = item, sweep.rows, sweep.length, sweep.width
        if key not in self._places:
            row, number = self.kernel.unflatten(item, (sweep.rows, sweep.vectors))
            self._places[key] = (
                row,
                self.kernel.indexer.vector_variable(sweep.length, number, sweep.width),
            )
        row, lanes = self._places[key]
        return with_axes(
            with_axes(index, sweep.shape, sweep.outer, row), sweep.shape, sweep.inner, lanes
        )


def _sweep(shape: Shape, outer: Sequence[int], inner: Sequence[int], width: int) -> Sweep:
    """Vectors as wide as divide the `inner` axes evenly, so that none needs a mask."""
    return Sweep(shape, outer, inner, multiple_of(count_of(shape, inner), width))
