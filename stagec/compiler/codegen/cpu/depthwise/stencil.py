"""The register tile of a depthwise convolution.

A tile keeps the sums of a few neighboring outputs in registers. Its inputs lie in *lines* of
scratch memory, with their padding. For each line it loads the taps once, and each input once for
all the outputs that read it. Every sum adds its terms in the same order, wherever it is in a tile.

The routine takes its counts at run time, so all convolutions of one shape of window share it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import NamedTuple

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.blocking import blocking_for
from stagec.ir.dtypes import DType

#: The outputs of the tiles. Larger ones have more independent sums, which hide more latency.
_TILES = 16, 12, 8
#: The smallest tile, and the number of outputs that all sizes are multiples of.
TILE, _GRAIN = _TILES[-1], 4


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
        lanes = b.target.lanes(self.dtype)
        vector_taps = 0 if self.shares_taps else self.lines * self.depth * self.window * lanes
        done, total = b.index(0), outputs.ceil_divide(_GRAIN).maximum(TILE // _GRAIN) * _GRAIN
        for size in (size for size in _TILES if size <= blocking_for(b.target).sums):
            # No tile is as small as one grain, so the tiles of a size never leave just that.
            left = total - done
            count = left // size - (left % size).eq(_GRAIN).to(DType.int64)
            with b.loop(0, vectors) as vector, b.loop(done, done + count * size, size) as first:
                start = lines.start + vector * self.inputs.vector
                start += first * (self.stride * self.inputs.place)
                totals = self._tile(
                    b, size, lines._replace(start=start), taps + vector * vector_taps
                )
                results = sums + vector * self.sums.vector + first * self.sums.place
                for i, vector_sum in enumerate(totals):
                    (results + i * self.sums.place).store(vector_sum)
            done += count * size

    def _tile(self, b: Builder, size: int, lines: Lines, taps: Ptr) -> list[Val]:
        lanes = b.target.lanes(self.dtype)
        line_taps = self.window * (1 if self.shares_taps else lanes)

        def add_line(line: Val, totals: list[Val]) -> list[Val]:
            start, own_taps = (
                lines.start + lines.offsets[line],
                taps + line * self.depth * line_taps,
            )

            def add_channel(j: Val, totals: list[Val]) -> list[Val]:
                inputs = start + j * (lanes if self.lane_step else 1)
                return self._add_window(b, inputs, own_taps + j * line_taps, totals)

            return _repeat(b, self.depth, totals, add_channel)

        return _repeat(b, self.lines, [b.constant(0, self.dtype, lanes)] * size, add_line)

    def _add_window(self, b: Builder, inputs: Ptr, taps: Ptr, totals: list[Val]) -> list[Val]:
        """Adds the terms of one line, with as many taps at a time as there are registers for."""
        lanes = totals[0].lanes
        tap_lanes = 1 if self.shares_taps else lanes
        # An input takes a register too, and so do its products if they are not fused with sums.
        spare = b.target.vector_registers - len(totals) - 1
        count = min(self.window, spare) if b.target.has_fma else 1

        def add_taps(first: Val, count: int, totals: list[Val]) -> list[Val]:
            own_inputs = inputs + first * (self.dilation * self.inputs.place)
            own_taps = taps + first * tap_lanes
            factors = [(own_taps + k * tap_lanes).load(tap_lanes) for k in range(count)]
            totals = list(totals)
            for place, readers in self._readers(len(totals), count):
                x = self._load(own_inputs + place * self.inputs.place, lanes)
                for i, k in readers:
                    totals[i] = b.fma(x, factors[k], totals[i])
            return totals

        steps, rest = divmod(self.window, count)
        totals = _repeat(b, steps, totals, lambda step, x: add_taps(step * count, count, x))
        return add_taps(b.index(steps * count), rest, totals)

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


def _repeat(
    b: Builder, count: int, totals: list[Val], body: Callable[[Val, list[Val]], list[Val]]
) -> list[Val]:
    return body(b.index(0), totals) if count == 1 else b.fold(0, count, totals, body)
