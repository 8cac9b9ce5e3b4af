"""Chooses how many threads and blocks share a row of a reduction.

Where symbolic sizes leave the choice open, the kernel has the launches of each plan, and all grids
but those of the chosen one are empty.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stagec.compiler.codegen.common.reads import Reads, passes_of
from stagec.compiler.codegen.common.sizes import count_of, power_of_two
from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.compiler.codegen.gpu.teams import Formation
from stagec.compiler.codegen.gpu.warp import WARP
from stagec.compiler.codegen.gpu.widths import MOST_COST
from stagec.compiler.passes.accesses import cost_of
from stagec.ir import dims, ops
from stagec.ir.dims import Shape, Size
from stagec.ir.graph import Graph, Node, Value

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
