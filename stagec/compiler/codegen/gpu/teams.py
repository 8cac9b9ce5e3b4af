"""The threads that share the rows of a reduction: how they take turns, and join their totals."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from stagec.compiler.codegen.builder.values import Combine, Val
from stagec.compiler.codegen.common.indexer import Mask
from stagec.compiler.codegen.gpu import warp
from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.compiler.codegen.gpu.warp import WARP
from stagec.ir import dims
from stagec.ir.dims import Size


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
