"""The generator of recurrent layers: all the steps of both directions are one kernel.

In each step, a task multiplies the hidden state of its rows with a strip of its matrix, and passes
the sums through the cell while they are in cache. The states stay in the working memory behind the
result, so nothing is copied between steps. `recurrence_tasks.py` says what a task has.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import Span
from stagec.compiler.codegen.cpu.blocking import blocking_for
from stagec.compiler.codegen.cpu.cell import Cell, evaluate
from stagec.compiler.codegen.cpu.int4 import Int4Tiling
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes
from stagec.compiler.codegen.cpu.recurrence_tasks import RecurrenceTask
from stagec.compiler.codegen.cpu.rows import Matrix
from stagec.compiler.codegen.cpu.tiles import BlockProduct, Tiling
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node, Value
from stagec.ir.ops.fused_recurrence import STATE_ALIGNMENT
from stagec.ir.ops.int4 import NIBBLES


class _Units(NamedTuple):
    """A vector of units in one batch row, which begins at the unit `first`."""

    row: Size
    first: Size
    lanes: Lanes


def emit_recurrence(kernel: Kernel, node: Node) -> None:
    _Recurrence(kernel, node).emit()


class _Recurrence:
    """The running task's part of a `PackedRecurrence`."""

    def __init__(self, kernel: Kernel, node: Node) -> None:
        assert isinstance(node.op, ops.PackedRecurrence)
        op, dtype = node.op, node.output.dtype
        self.kernel, self.op, self.result = kernel, op, node.output
        self.given, self.cell, self.gates = op.named(node.inputs), Cell(op, dtype), op.facts.gates
        self.time, self.batch, *_, self.units = self.given.inputs.shape
        #: The elements that a state has in the working memory.
        self.padded = dims.round_up(self.units, STATE_ALIGNMENT)
        self.block_depth = blocking_for(kernel.target).depth
        matrices, width = self.given.matrices, int(self.given.matrices.shape[-1])
        # A strip begins where both a panel and a run of the first gate do.
        columns = math.lcm(width * NIBBLES if op.group_size else width, self.gates * op.run)
        matrix_bytes = int(matrices.type.nbytes) // op.directions
        self.task = RecurrenceTask(
            kernel, op.directions, self.batch, int(self.units), columns // self.gates, matrix_bytes
        )
        self.direction, self.rows = self.task.direction, self.task.rows
        self.tiling = Tiling(kernel.target, self.rows.length, dtype, matrices.dtype, width)
        if op.group_size:
            self.tiling = Int4Tiling(
                kernel, self.rows.length, op.group_size, width, self.block_depth
            )
        stride = dims.round_up(self.task.most_units * self.gates, self.tiling.group_width)
        self.sums = Matrix(
            kernel.scratch(dtype, self.task.most_rows * stride), kernel.value(stride)
        )

    def emit(self) -> None:
        """Loading the first state counts as a step, since other tasks wait for that too."""
        kernel, b, steps = self.kernel, self.kernel.builder, self.task.steps_in_round
        rounds = dims.ceil_divide(self.time + 1, steps)
        number, time = kernel.repeat_in_rounds(rounds), kernel.value(self.time)
        with b.when(number.eq(0)), self.task.each_strip(number) as strip:
            self._sweep(strip, self._load_state)
        first = number * kernel.value(steps) - 1
        stop = (first + kernel.value(steps)).minimum(time)
        with b.loop(first.maximum(0), stop) as step, self.task.each_strip(step) as strip:
            self._multiply(step, strip)
            # One loop for the whole cell would need more registers than there are.
            for gate in self.cell.gates:
                self._sweep(strip, partial(self._activate, gate, step))
            self._sweep(strip, partial(self._update, step))
        with b.when(stop.eq(time)), self.task.each_strip(number) as strip:
            self._sweep(strip, self._store_state)

    def _sweep(self, strip: Span, body: Callable[[_Units], None]) -> None:
        with self.kernel.each(self.rows) as row:
            self.kernel.sweep(
                strip,
                self.op.run,
                lambda lanes: body(_Units(row, strip.start + lanes.offset, lanes)),
            )

    # The states

    def _states(self, step: Val, row: Size, unit: Size) -> list[Ptr]:
        """Where a row has each state before `step`. The hidden one has two places in turn."""
        kernel, count = self.kernel, self.op.facts.states
        results = (self.time + count) * dims.product(self.result.shape[1:])
        own = (self.direction * self.batch + row) * ((count + 1) * self.padded)
        start = kernel.memory[self.result]
        start = kernel.pointer(start, dims.round_up(results, STATE_ALIGNMENT), own, unit)
        padded = kernel.value(self.padded)
        return [start + (step & 1) * padded, start + 2 * padded][:count]

    def _load_state(self, at: _Units) -> None:
        places = self._states(self.kernel.builder.index(0), at.row, at.first)
        for first, place in zip(self.given.state, places, strict=True):
            x = self.kernel.elements.at(
                first, (self.direction, at.row, at.lanes.position), at.lanes.mask
            )
            place.store(x.spread(at.lanes.width))

    def _store_state(self, at: _Units) -> None:
        for i, place in enumerate(self._states(self.kernel.value(self.time), at.row, at.first)):
            index = self.time + i, at.row, self.direction, at.lanes.position
            self.kernel.store(self.result, index, place.load(at.lanes.width), at.lanes.mask)

    # A step

    def _multiply(self, step: Val, strip: Span) -> None:
        kernel, value, matrices = self.kernel, self.kernel.value, self.given.matrices
        stride = value((self.op.facts.states + 1) * self.padded)
        columns = dims.round_up(strip.length, self.op.run) * self.gates
        with kernel.each(dims.ceil_divide(self.units, self.block_depth)) as number:
            depth = kernel.block(self.units, self.block_depth, number)
            corner = self.tiling.locate(depth.start, strip.start * self.gates)
            start = kernel.address(matrices, (self.direction, *corner, 0))
            panels = Matrix(start, value(dims.product(matrices.shape[-2:])))
            hidden = Matrix(self._states(step, self.rows.start, depth.start)[0], stride)
            sizes = value(self.rows.length), value(columns), value(depth.length)
            block = BlockProduct(*sizes, hidden, panels, self.sums, value(number) > 0)
            self.tiling.multiply(kernel.builder, block)

    def _activate(self, gate: int, step: Val, at: _Units) -> None:
        """Replaces a gate's product by its value."""
        earlier = itertools.takewhile(lambda other: other != gate, self.cell.gates)
        (value,) = self._evaluate([self.cell.gates[gate]], earlier, step, at)
        self._sums_of(gate, at).store(value)

    def _update(self, step: Val, at: _Units) -> None:
        """Writes the step's output, and the next state."""
        output, *state = self._evaluate(self.cell.results, self.cell.gates, step, at)
        index = self._time_of(step), at.row, self.direction, at.lanes.position
        self.kernel.store(self.result, index, output, at.lanes.mask)
        for place, x in zip(self._states(step + 1, at.row, at.first), state, strict=True):
            place.store(x)

    # What the cell takes

    def _evaluate(
        self, wanted: Sequence[Value], activated: Iterable[int], step: Val, at: _Units
    ) -> list[Val]:
        """Some values of the cell, once the gates that are `activated` have been stored."""
        kernel, cell = self.kernel, self.cell
        loaders: dict[Value, Callable[[], Val]] = {cell.runs: partial(self._runs, step, at)}
        for gate, (x, product) in enumerate(zip(cell.inputs, cell.products, strict=True)):
            loaders[x] = partial(self._input, gate, step, at)
            loaders[product] = partial(self._product, gate, at)
        for gate in activated:
            loaders[cell.gates[gate]] = partial(self._sums_of(gate, at).load, at.lanes.width)
        for x, place in zip(cell.state, self._states(step, at.row, at.first), strict=True):
            loaders[x] = partial(place.load, at.lanes.width)
        index = self.direction, at.lanes.position
        for x, vector in zip(cell.vectors, self.given.vectors, strict=True):
            loaders[x] = partial(kernel.elements.at, vector, index, at.lanes.mask)
        return evaluate(kernel.indexer, wanted, loaders)

    def _time_of(self, step: Val) -> Size:
        """The position in the sequence that this direction has at `step`."""
        kernel = self.kernel
        is_reverse = kernel.value(self.direction + (self.op.direction == "reverse")) > 0
        position = is_reverse.select(kernel.value(self.time - 1) - step, step)
        return kernel.variable(self.time, position)

    def _runs(self, step: Val, at: _Units) -> Val:
        """Whether the step lies within the row's length."""
        assert self.given.lengths is not None
        length = self.kernel.elements.at(self.given.lengths, (at.row,)).to(DType.int64)
        return self.kernel.value(self._time_of(step)) < length

    def _input(self, gate: int, step: Val, at: _Units) -> Val:
        """It also asks for that of the next step, which lies too far off for a CPU to guess."""
        kernel, inputs = self.kernel, self.given.inputs
        rest = at.row, self.direction, gate, at.lanes.position
        if found := kernel.elements.address(inputs, (self._time_of(step + 1), *rest)):
            kernel.indexer.prefetch(*found)
        return kernel.elements.at(inputs, (self._time_of(step), *rest), at.lanes.mask)

    def _sums_of(self, gate: int, at: _Units) -> Ptr:
        line = self.sums.row(self.kernel.value(at.row - self.rows.start))
        return self.kernel.pointer(line, at.lanes.offset * self.gates, gate * at.lanes.width)

    def _product(self, gate: int, at: _Units) -> Val:
        """A gate's product with the hidden state."""
        sums = self._sums_of(gate, at).load(at.lanes.width)
        if self.given.scales is None:
            return sums
        column = at.first * self.gates + gate * at.lanes.width
        scales = self.kernel.address(self.given.scales, (self.direction, 0, column))
        return sums * scales.load(at.lanes.width)
