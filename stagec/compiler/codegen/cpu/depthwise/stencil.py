"""The register tile of a depthwise convolution.

A tile keeps the sums of a few neighboring outputs in registers. Its inputs lie in *lines* of
scratch memory, with their padding. It holds a few taps at a time, and loads each input once for
all the outputs that read it with those. Every sum adds its terms in the same order, in any tile.

The routine takes its counts at run time, so all convolutions of one shape of window share it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from typing import NamedTuple

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.blocking import blocking_for
from stagec.ir.dtypes import DType
from stagec.runtime.target import CpuTarget

#: The outputs of the tiles. Larger ones have more independent sums, which hide more latency.
_TILES = 16, 12, 8
#: The smallest tile, and the number of outputs that all sizes are multiples of.
TILE, _GRAIN = _TILES[-1], 4
#: The most outputs and taps of a tile that reads many inputs for its products, or shuffles them.
#: LLVM loads those early, and with more it would spill sums.
_IF_SPARSE, _IF_SHUFFLED = (12, 3), (TILE, 2)


class Lines(NamedTuple):
    """Lines of inputs, which begin at the `offsets` from `start`."""

    start: Ptr
    offsets: Ptr


class _Operands(NamedTuple):
    lines: Lines
    taps: Ptr
    sums: Ptr
    outputs: Val
    vectors: Val


class _Pass(NamedTuple):
    """A walk over all lines, for some `groups` of so many `taps` from the tap `first` on."""

    first: int
    groups: int
    taps: int


class Layout(NamedTuple):
    """The elements from one place of a line to the next, and from one vector to the next."""

    place: int
    vector: int


@dataclass(frozen=True)
class Stencil:
    """`sums[i, v] = sum(lines[n][i * stride + k * dilation, v, j] * taps[v, n, j, k])`.

    Here `n` counts the `lines`, `j` the `depth` and `k` the `window`. Each `v` is a vector.
    """

    dtype: DType
    lines: int
    depth: int
    window: int
    stride: int
    dilation: int
    inputs: Layout
    sums: Layout
    #: The elements from one lane of an input to the next. With 0, all lanes read the same.
    lane_step: int
    #: Whether one number stands for a tap in all lanes, and for all vectors.
    shares_taps: bool

    def run(
        self, b: Builder, lines: Lines, taps: Ptr, sums: Ptr, outputs: Val, vectors: Val
    ) -> None:
        """Calls the routine. It reads and writes whole tiles, so there must be room for those."""
        dtype, *numbers, inputs, results, lane_step, shares_taps = astuple(self)
        numbers += [*inputs, *results, lane_step, int(shares_taps)]
        name = f"stencil_{dtype}_{'_'.join(map(str, numbers))}"
        b.call_routine(name, self._routine, _Operands(lines, taps, sums, outputs, vectors))

    def _routine(self, b: Builder, operands: _Operands) -> None:
        lines, taps, sums, outputs, vectors = operands
        assert isinstance(b.target, CpuTarget)
        lanes = b.target.lanes(self.dtype)
        vector_taps = 0 if self.shares_taps else self.lines * self.depth * self.window * lanes
        most_outputs, most_taps = self._limits(b.target)
        sizes, passes = [size for size in _TILES if size <= most_outputs], self._passes(most_taps)
        done, total = b.index(0), outputs.ceil_divide(_GRAIN).maximum(TILE // _GRAIN) * _GRAIN
        for size in sizes:
            # No tile is as small as one grain, so the tiles of a size never leave just that.
            left = total - done
            count = left // size - (left % size).eq(_GRAIN).to(DType.int64)
            stop = total if size == TILE else done + count * size
            with b.loop(0, vectors) as vector, b.loop(done, stop, size) as first:
                start = lines.start + vector * self.inputs.vector
                own_lines = lines._replace(start=start + first * (self.stride * self.inputs.place))
                totals = [b.constant(0, self.dtype, lanes)] * size
                for one in passes:
                    totals = self._add(b, one, own_lines, taps + vector * vector_taps, totals)
                results = sums + vector * self.sums.vector + first * self.sums.place
                for i, result in enumerate(totals):
                    (results + i * self.sums.place).store(result)
            done = stop

    def _limits(self, target: CpuTarget) -> tuple[int, int]:
        """The most outputs of a tile, and the most taps that fit the registers beside them."""
        outputs = min(blocking_for(target).sums, _TILES[0])
        taps = target.vector_registers - outputs - 1
        if self.lane_step > 1:
            outputs, taps = _IF_SHUFFLED
        elif self.stride > 1 or self.dilation > 1:
            outputs, taps = map(min, (outputs, taps), _IF_SPARSE)
        # Each product that is not fused with its sum would take a register too.
        return outputs, taps if target.has_fma else 1

    def _passes(self, most_taps: int) -> list[_Pass]:
        """The window in even groups of taps."""
        groups = math.ceil(self.window / most_taps)
        taps, longer = divmod(self.window, groups)
        passes = _Pass(0, longer, taps + 1), _Pass(longer * (taps + 1), groups - longer, taps)
        return [one for one in passes if one.groups]

    def _add(self, b: Builder, one: _Pass, lines: Lines, taps: Ptr, totals: list[Val]) -> list[Val]:
        """Adds the terms of `one` pass to the `totals` of a tile."""
        lanes = totals[0].lanes
        tap_lanes = 1 if self.shares_taps else lanes

        def add_group(line: Val, j: Val, group: Val, totals: list[Val]) -> list[Val]:
            first = group * one.taps + one.first
            inputs = lines.start + lines.offsets[line] + j * (lanes if self.lane_step else 1)
            inputs += first * (self.dilation * self.inputs.place)
            own_taps = taps + ((line * self.depth + j) * self.window + first) * tap_lanes
            factors = [(own_taps + k * tap_lanes).load(tap_lanes) for k in range(one.taps)]
            totals = list(totals)
            for place, readers in self._readers(len(totals), one.taps):
                x = self._load(inputs + place * self.inputs.place, lanes)
                for i, k in readers:
                    totals[i] = b.fma(x, factors[k], totals[i])
            return totals

        def add_line(line: Val, totals: list[Val]) -> list[Val]:
            return _fold_nested(b, [self.depth, one.groups], partial(add_group, line), totals)

        # Even one line gets a loop, or else LLVM would keep the inputs that two passes share.
        return b.fold(0, self.lines, totals, add_line)

    def _readers(self, outputs: int, taps: int) -> list[tuple[int, list[tuple[int, int]]]]:
        """Each place that a tile reads with so many `taps`, and the outputs and taps that do."""
        readers = defaultdict(list)
        for i in range(outputs):
            for k in range(taps):
                readers[i * self.stride + k * self.dilation].append((i, k))
        return sorted(readers.items())

    def _load(self, place: Ptr, lanes: int) -> Val:
        if self.lane_step <= 1:
            return place.load(lanes if self.lane_step else 1)
        run = place.load(lanes * self.lane_step)
        return run.shuffle(run, list(range(0, run.lanes, self.lane_step)))


def _fold_nested(
    b: Builder, counts: Sequence[int], body: Callable[..., list[Val]], totals: list[Val]
) -> list[Val]:
    """`totals = body(*counters, totals)`, in a loop for each of the `counts` that is not 1."""
    if not counts:
        return body(totals)

    def inner(counter: Val, totals: list[Val]) -> list[Val]:
        return _fold_nested(b, counts[1:], partial(body, counter), totals)

    return inner(b.index(0), totals) if counts[0] == 1 else b.fold(0, counts[0], totals, inner)
