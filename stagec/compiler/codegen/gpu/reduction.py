"""The threads that share the rows of a reduction: how they take turns, and join their totals."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from stagec.compiler.codegen.builder.values import Combine, Val
from stagec.compiler.codegen.common.indexer import Mask
from stagec.compiler.codegen.common.reads import Reads, RowAxes, passes_of
from stagec.compiler.codegen.common.sizes import count_of, multiple_of, power_of_two, with_axes
from stagec.compiler.codegen.gpu import warp
from stagec.compiler.codegen.gpu.kernel import GpuKernel, Room
from stagec.compiler.codegen.gpu.warp import WARP
from stagec.compiler.codegen.gpu.widths import MOST_COST, load_ahead
from stagec.compiler.codegen.math import conversions, elementwise
from stagec.compiler.codegen.math.reductions import MOST_NARROW_STEPS
from stagec.compiler.passes.accesses import cost_of
from stagec.ir import dims, ops
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.indices import Index
from stagec.ir.ops.reductions import FOLDS, identity_of


class Formation(NamedTuple):
    """How a block is cut into `teams` of `size` threads. Both are powers of two."""

    size: int
    teams: int
    #: Whether neighboring threads are of different teams, as when they reduce down columns.
    is_interleaved: bool
    #: Up to this many turns of a thread are straight code, whose values stay in registers.
    straight_turns: int
    #: The turns in each step of a loop, whose loads are under way together.
    batch: int


class Turn(NamedTuple):
    """An item that a thread takes. With a false `mask` it is a repeat, which must not count."""

    item: Size
    mask: Mask | None


class Team:
    """The running thread's team, in a launch in which `parts` blocks share each team's work."""

    def __init__(self, kernel: GpuKernel, formation: Formation, count: Size, parts: Size) -> None:
        self.kernel, self.formation, self.parts = kernel, formation, parts
        size, teams = formation.size, formation.teams
        group, part = kernel.split_into_blocks(size * teams, dims.ceil_divide(count, teams), parts)
        self.part = kernel.bind(part, parts)
        if formation.is_interleaved:
            self.member, self._place = kernel.unflatten(kernel.thread, (size, teams))
        else:
            self._place, self.member = kernel.unflatten(kernel.thread, (teams, size))
        #: Which of the `count` teams this is. One past the end repeats the last, and is masked.
        self.number, self.mask = kernel.nearest(dims.add(self._place, group, teams), count)
        self._straight: dict[Size, list[Turn]] = {}

    def straight_turns(self, count: Size) -> list[Turn] | None:
        """This member's turns at `count` items, unless they need a loop."""
        size = self.formation.size
        if not isinstance(count, int) or count > size * self.formation.straight_turns:
            return None
        if count not in self._straight:  # Equal turns let a later pass reuse what was loaded.
            items = [dims.add(self.member, first) for first in range(0, count, size)]
            self._straight[count] = [Turn(*self.kernel.nearest(item, count)) for item in items]
        return self._straight[count]

    def share(
        self,
        count: Size,
        carried: list[Val],
        body: Callable[[Sequence[Turn], list[Val]], list[Val]],
        across_parts: bool = True,
    ) -> list[Val]:
        """Deals `count` items to the members, and runs `body` on this one's, a few at a time."""
        kernel, size, batch = self.kernel, self.formation.size, self.formation.batch
        is_alone = self.parts == 1 or not across_parts
        if is_alone and (turns := self.straight_turns(count)) is not None:
            return body(turns, carried) if turns else carried
        b, value = kernel.builder, kernel.indexer.value
        own = value(self.member if is_alone else dims.add(self.member, self.part, size))
        stride = value(size if is_alone else dims.multiply(self.parts, size))

        def take(turns: int, first: Val, values: list[Val]) -> list[Val]:
            items = [kernel.indexer.variable(count, first + stride * i) for i in range(turns)]
            return body([Turn(item, None) for item in items], values)

        if batch > 1 and dims.bounds(count)[1] > size * (batch - 1):
            own, *carried = b.repeat(
                [own, *carried],
                lambda state: state[0] + stride * (batch - 1) < value(count),
                lambda state: [state[0] + stride * batch, *take(batch, state[0], state[1:])],
            )
        return b.fold(
            own, value(count), carried, lambda item, values: take(1, item, values), stride
        )

    def join(self, total: Val, combine: Combine) -> Val:
        """Folds the members' totals in a fixed order. Every member gets the result."""
        kernel, (size, teams, is_interleaved, _, _) = self.kernel, self.formation
        if not is_interleaved:
            return kernel.reduce(total, combine, size)
        in_warp = min(size, max(WARP // teams, 1))
        total = warp.reduce(total, combine, in_warp, teams)
        if in_warp == size:
            return total
        lanes, pitch = total.lanes, teams * total.lanes
        totals = kernel.shared(total.dtype, size // in_warp * pitch)
        own = kernel.pointer(totals, dims.multiply(self._place, lanes))
        with kernel.within(dims.modulo(self.member, in_warp), 1):
            kernel.pointer(
                own, dims.multiply(dims.floor_divide(self.member, in_warp), pitch)
            ).store(total)
        kernel.barrier()
        return fold_pairs([(own + i * pitch).load(lanes) for i in range(size // in_warp)], combine)


def fold_pairs(values: Sequence[Val], combine: Combine) -> Val:
    """Folds `values` as a tree, which is quicker and more accurate than a chain."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return combine(fold_pairs(values[:half], combine), fold_pairs(values[half:], combine))


#: The larger block leaves each thread only half of the registers.
_THREADS, _MOST_THREADS = 256, 512
_LIGHT_COST = 10
#: The vectors that a thread should have under way, which hides the latency of memory.
_TURNS = 4
#: The registers of a thread that may hold its part of a row.
_ROW_REGISTERS = 64
#: Up to this many terms, as in pooling, a thread reduces its columns alone.
_FEW_TERMS = 16
#: A warp takes a row of symbolic length up to this, and a block a longer one.
_SHORT_ROW = 2048
#: A part has at least this many elements, and fewer parts than this do not repay their launches.
_PART_ELEMENTS, _FEWEST_PARTS = 1 << 14, 4
#: The blocks that keep a multiprocessor busy, and the totals of parts that a thread may join.
_RESIDENT_BLOCKS, _MOST_JOINED = 4, 32


class Sweep(NamedTuple):
    """Vectors of `width` along the `inner` axes of `shape`, for each index of the `outer` ones."""

    shape: Shape
    outer: Sequence[int]
    inner: Sequence[int]
    width: int

    @property
    def rows(self) -> Size:
        return count_of(self.shape, self.outer)

    @property
    def length(self) -> Size:
        return count_of(self.shape, self.inner)

    @property
    def vectors(self) -> Size:
        """Those in each row."""
        return dims.floor_divide(self.length, self.width)

    @property
    def total(self) -> Size:
        return dims.multiply(self.rows, self.vectors)


class Plan(NamedTuple):
    """A formation, the blocks that share each team's work, and 1 or 0: whether it is to run."""

    formation: Formation
    parts: Size
    is_chosen: Size
    #: The registers in which a thread keeps its part of the row.
    row_registers: int = 0


def choose_plans(
    kernel: GpuKernel, reads: Reads, teams: Sweep, sweeps: Sequence[Sweep]
) -> list[Plan]:
    """The plans for a team on each vector of `teams`, which goes through all `sweeps`."""
    longest = max(sweeps, key=lambda sweep: dims.bounds(sweep.total)[1])
    items, width = longest.total, teams.width * max(sweep.width for sweep in sweeps)
    affordable = max(MOST_COST // (reads.cost * width), 1)
    kept = width * _registers_kept(kernel.graph, reads)
    straight = min(affordable, max(_ROW_REGISTERS // kept, 1), _FEW_TERMS)
    batch = min(affordable, max(min(_FEW_TERMS // width, 2 * _TURNS), 2))
    most = dims.bounds(items)[1]
    if teams.inner:
        formation = Formation(*_down_columns(most, teams), True, straight, batch)
    else:
        threads = _MOST_THREADS if all(map(_is_light, kernel.graph.nodes)) else _THREADS
        formation = Formation(*_along_rows(most, width, straight, threads), False, straight, batch)

    blocks = dims.maximum(dims.ceil_divide(teams.total, formation.teams), 1)
    wanted = dims.ceil_divide(kernel.target.multiprocessors * _RESIDENT_BLOCKS, blocks)
    filled = dims.floor_divide(items, max(_PART_ELEMENTS // (width * formation.teams), 1))
    parts = dims.minimum(dims.minimum(wanted, formation.size * _MOST_JOINED), filled)
    is_split = dims.multiply(_reaches(wanted, _FEWEST_PARTS), _reaches(filled, _FEWEST_PARTS))
    least, short = (1, _FEW_TERMS) if teams.inner else (WARP, _SHORT_ROW // width)
    is_short: Size = 0
    if not isinstance(items, int) and formation.size > _TURNS * least:
        is_short = dims.subtract(1, _reaches(items, short))
    is_straight = isinstance(items, int) and items <= formation.size * straight
    turns = -int(-most // formation.size) if is_straight else 0
    plans = [
        Plan(formation._replace(size=least, teams=_THREADS // least), 1, is_short),
        Plan(formation, 1, dims.subtract(1, dims.add(is_short, is_split)), kept * turns),
        Plan(formation, parts, is_split),
    ]
    return [plan for plan in plans if plan.is_chosen != 0]


def _is_light(node: Node) -> bool:
    """Whether it takes few registers. Most mathematical functions take many."""
    return cost_of(node) <= _LIGHT_COST or node.op == ops.Elementwise("exp")


def _along_rows(vectors: float, width: int, straight_turns: int, threads: int) -> tuple[int, int]:
    """The size and the number of a block's teams, whose members read side by side."""
    turns = min(straight_turns, _TURNS if width > 1 else 2 * _TURNS)
    side_by_side = power_of_two(vectors / 2, max(WARP // width, 2 * _TURNS))
    size = max(power_of_two(vectors / turns, threads), side_by_side)
    return size, max(_THREADS // 2 // size, 1)


def _down_columns(terms: float, teams: Sweep) -> tuple[int, int]:
    """The size and the number of a block's teams, which read side by side."""
    side_by_side = power_of_two(dims.bounds(teams.vectors)[1], WARP)
    size = 1 if terms <= _FEW_TERMS else power_of_two(terms / _TURNS, _THREADS // side_by_side)
    return size, _THREADS // size


def _reaches(size: Size, limit: int) -> Size:
    """1 if `size >= limit`, and else 0."""
    return dims.floor_divide(dims.minimum(size, limit), limit)


def _registers_kept(graph: Graph, reads: Reads) -> int:
    """The most registers, for each element of a row, that one pass leaves for a later one."""
    passes, readers = passes_of(graph), graph.readers()
    ends = [node for node in graph.nodes if isinstance(node.op, ops.Reduce) or node is reads.root]

    def first_pass(value: Value) -> int:
        return min(map(ends.index, passes[value]))

    kept = [0] * len(ends)
    for value in passes:
        if value.type.size != 1 and value not in reads.statistics:
            uses = [ends.index(n) if n in ends else first_pass(n.output) for n in readers[value]]
            for number in range(first_pass(value), max(uses)):
                kept[number] += max(value.dtype.itemsize // 4, 1)
    return max(*kept, 1)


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
