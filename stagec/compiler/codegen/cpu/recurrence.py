"""The generator of recurrent layers: all the steps of both directions are one kernel.

A task owns some units of some batch rows in one direction. In each step it multiplies the rows'
hidden state with its panels, and passes the sums through the cell while they are in cache.

A step needs the whole hidden state of the one before. If the matrix is small, a task has all the
units, so it waits for no other, and runs many steps in a round. A large matrix is shared out, and
each step is a round of its own. A thread meets the same tasks in each, and keeps their panels.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.elemental import Elements
from stagec.compiler.codegen.cpu.blocking import blocking_for
from stagec.compiler.codegen.cpu.int4 import Int4Tiling
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes
from stagec.compiler.codegen.cpu.tiles import BlockProduct, Matrix, Tiling
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node
from stagec.ir.ops.fused_recurrence import STATE_ALIGNMENT
from stagec.ir.ops.int4 import NIBBLES
from stagec.ir.ops.terms import Term
from stagec.ir.types import TensorType

#: The steps in a round of a small matrix. Between rounds, a run can be interrupted.
_STEPS_IN_ROUND = 1024
#: A task of a large matrix has at least this many of its bytes, and up to this many rows.
_LEAST_SHARE, _MOST_ROWS = 32 * 1024, 24
#: This many rows keep the multipliers busy, even while their panels come from the second cache.
_ENOUGH_ROWS = 4


def emit_recurrence(kernel: Kernel, node: Node) -> None:
    _Recurrence(kernel, node).emit()


class _Recurrence:
    """The running task's part of a `PackedRecurrence`."""

    def __init__(self, kernel: Kernel, node: Node) -> None:
        assert isinstance(node.op, ops.PackedRecurrence)
        self.kernel, self.op, self.result = kernel, node.op, node.output
        self.given, self.dtype = node.op.named(node.inputs), node.output.dtype
        self.time, self.batch, directions, self.gates, units = self.given.inputs.shape
        #: The units of a state, and the elements that it has in the working memory.
        self.size, self.padded = int(units), int(dims.round_up(units, STATE_ALIGNMENT))
        blocking = blocking_for(kernel.target)
        self.block_depth = blocking.depth
        self.matrix_bytes = int(self.given.matrices.type.nbytes) // int(directions)
        self.is_small = self.matrix_bytes <= blocking.second_cache // 2
        block_units, block_rows = self._block_units(), self._block_rows()
        self.direction, unit_block, row_block = kernel.split_into_tasks(
            directions,
            dims.ceil_divide(units, block_units),
            dims.ceil_divide(self.batch, block_rows),
        )
        self.units = kernel.block(units, block_units, unit_block)
        self.rows = kernel.block(self.batch, block_rows, row_block)
        self.tiling = self._tiling(self.rows.length)
        stride = dims.round_up(block_units * self.gates, self.tiling.group_width)
        sums = kernel.scratch(self.dtype, dims.minimum(block_rows, self.batch) * stride)
        self.sums = Matrix(sums, kernel.value(stride))

    def _block_units(self) -> int:
        """The units of a task, which begin where a panel does."""
        every = int(dims.round_up(self.size, self.op.run))
        if self.is_small:
            return every
        width = int(self.given.matrices.shape[-1]) * (NIBBLES if self.op.group_size else 1)
        fewest = math.lcm(width, int(self.gates) * self.op.run) // int(self.gates)
        return int(dims.round_up(math.ceil(every * _LEAST_SHARE / self.matrix_bytes), fewest))

    def _block_rows(self) -> Size:
        """The rows of a task. Of a small matrix, even two rows are worth two threads."""
        if not self.is_small:
            return _MOST_ROWS
        half = dims.ceil_divide(self.batch * self.op.directions, 2)
        return dims.maximum(dims.minimum(half, _ENOUGH_ROWS), 1)

    def _tiling(self, rows: Size) -> Tiling:
        kernel, matrices = self.kernel, self.given.matrices
        width = int(matrices.shape[-1])
        if self.op.group_size:
            return Int4Tiling(kernel, rows, self.op.group_size, width, self.block_depth)
        return Tiling(kernel.target, rows, self.dtype, matrices.dtype, width)

    def emit(self) -> None:
        """The first state takes the place of a step, since other tasks may wait for it too."""
        kernel, b, steps = self.kernel, self.kernel.builder, _STEPS_IN_ROUND if self.is_small else 1
        rounds = dims.ceil_divide(self.time + 1, steps)
        number, time = kernel.repeat_in_rounds(rounds), kernel.value(self.time)
        with b.when(number.eq(0)):
            self._for_each_vector(self._load_state)
        first = number * steps - 1
        with b.loop(first.maximum(0), (first + steps).minimum(time)) as step:
            self._multiply(step)
            self._for_each_vector(partial(self._update, step))
        with b.when((number + 1).eq(kernel.value(rounds))):
            self._for_each_vector(self._store_state)

    def _for_each_vector(self, body: Callable[[Size, Lanes], None]) -> None:
        with self.kernel.each(self.rows) as row:
            self.kernel.sweep(self.units, self.op.run, partial(body, row))

    # The states

    def _states(self, row: Size, step: Val) -> list[Ptr]:
        """Where a row has each state before `step`. The hidden one has two places in turn."""
        kernel, count = self.kernel, self.op.facts.states
        results = (self.time + count) * dims.product(self.result.shape[1:])
        own = (self.direction * self.batch + row) * ((count + 1) * self.padded)
        working = kernel.pointer(
            kernel.memory[self.result], dims.round_up(results, STATE_ALIGNMENT)
        )
        start = kernel.pointer(working, own)
        return [start + (step & 1) * self.padded, start + 2 * self.padded][:count]

    def _places(self, row: Size, step: Val, lanes: Lanes) -> list[Ptr]:
        unit = self.kernel.value(self.units.start + lanes.offset)
        return [state + unit for state in self._states(row, step)]

    def _load_state(self, row: Size, lanes: Lanes) -> None:
        places = self._places(row, self.kernel.builder.index(0), lanes)
        for first, place in zip(self.given.state, places, strict=True):
            x = self.kernel.elements.at(first, (self.direction, row, lanes.position), lanes.mask)
            place.store(x.spread(lanes.width))

    def _store_state(self, row: Size, lanes: Lanes) -> None:
        for i, place in enumerate(self._places(row, self.kernel.value(self.time), lanes)):
            index = self.time + i, row, self.direction, lanes.position
            self.kernel.store(self.result, index, place.load(lanes.width), lanes.mask)

    # A step

    def _multiply(self, step: Val) -> None:
        kernel, value, matrices = self.kernel, self.kernel.value, self.given.matrices
        hidden = self._states(self.rows.start, step)[0]
        stride = value((self.op.facts.states + 1) * self.padded)
        columns = dims.round_up(self.units.length, self.op.run) * self.gates
        with kernel.each(dims.ceil_divide(self.size, self.block_depth)) as number:
            depth = kernel.block(self.size, self.block_depth, number)
            corner = self.tiling.locate(depth.start, self.units.start * self.gates)
            start = kernel.address(matrices, (self.direction, *corner, 0))
            panels = Matrix(start, value(dims.product(matrices.shape[-2:])))
            left = Matrix(kernel.pointer(hidden, depth.start), stride)
            sizes = value(self.rows.length), value(columns), value(depth.length)
            block = BlockProduct(*sizes, left, panels, self.sums, value(number) > 0)
            self.tiling.multiply(kernel.builder, block)

    def _time_of(self, step: Val) -> Size:
        """The position in the sequence that this direction has at `step`."""
        kernel = self.kernel
        is_reverse = kernel.value(self.direction + (self.op.direction == "reverse")) > 0
        position = is_reverse.select(kernel.value(self.time - 1) - step, step)
        return kernel.variable(self.time, position)

    def _update(self, step: Val, row: Size, lanes: Lanes) -> None:
        kernel, given, direction = self.kernel, self.given, self.direction
        time, unit, mask = self._time_of(step), lanes.position, lanes.mask
        at, gates = kernel.elements.at, range(self.op.facts.gates)
        self._prefetch_inputs(step, row, lanes)
        inputs = [at(given.inputs, (time, row, direction, gate, unit), mask) for gate in gates]
        products = [self._product(row, gate, lanes) for gate in gates]
        state = [place.load(lanes.width) for place in self._places(row, step, lanes)]
        vectors = [at(vector, (direction, unit), mask) for vector in given.vectors]
        runs = None
        if given.lengths is not None:
            runs = kernel.value(time) < at(given.lengths, (row,)).to(DType.int64)
        output, *following = self._advance(inputs, products, state, vectors, runs)
        kernel.store(self.result, (time, row, direction, unit), output, mask)
        for place, x in zip(self._places(row, step + 1, lanes), following, strict=True):
            place.store(x)

    def _prefetch_inputs(self, step: Val, row: Size, lanes: Lanes) -> None:
        """Asks for those of the next step, which lie too far away for the hardware to guess."""
        kernel = self.kernel
        time = self._time_of((step + 1).minimum(kernel.value(self.time - 1)))
        for gate in range(self.op.facts.gates):
            index = time, row, self.direction, gate, lanes.position
            if found := kernel.elements.address(self.given.inputs, index):
                kernel.indexer.prefetch(*found)

    def _product(self, row: Size, gate: int, lanes: Lanes) -> Val:
        """A gate's product with the hidden state."""
        kernel, column = self.kernel, lanes.offset * self.gates + gate * lanes.width
        sums = kernel.pointer(self.sums.row(kernel.value(row - self.rows.start)), column)
        if self.given.scales is None:
            return sums.load(lanes.width)
        index = self.direction, 0, self.units.start * self.gates + column
        return sums.load(lanes.width) * kernel.address(self.given.scales, index).load(lanes.width)

    def _advance(
        self,
        inputs: Sequence[Val],
        products: Sequence[Val],
        state: Sequence[Val],
        vectors: Sequence[Val],
        runs: Val | None,
    ) -> list[Val]:
        """The output and the next state, by evaluating the op's own formulas on these values."""
        graph, elements = Graph("cell"), Elements(self.kernel.indexer, {})

        def as_term(x: Val) -> Term:
            parameter = graph.add_parameter(TensorType(x.dtype, ()))
            elements.given[parameter] = x
            return Term(lambda op, operands: graph.add(op, operands).output, parameter)

        shares, sums, old, own = ([*map(as_term, x)] for x in (inputs, products, state, vectors))
        new = self.op.advance(shares, old, own, lambda hidden, gates: sums)
        results = [new[0], *new] if runs is None else self.op.only_where(as_term(runs), new, old)
        return [elements.at(x.value, ()) for x in results]
