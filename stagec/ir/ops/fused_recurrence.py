"""The internal ops by which a CPU runs all the steps of a recurrent layer in one kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from stagec.errors import InvalidValueError, ShapeError
from stagec.ir import dims
from stagec.ir.dims import Shape
from stagec.ir.op import Category
from stagec.ir.ops.cells import Recurrent
from stagec.ir.ops.int4 import Int4MatMul
from stagec.ir.ops.scheduled import PackedMatMul
from stagec.ir.rules import Rules, check_indices, check_lengths, check_rank, float_dtype
from stagec.ir.types import TensorType

_T = TypeVar("_T")

#: Each state that the steps work on begins at a multiple of this many elements, and is filled up to
#: one. Vectors then need no mask there, and two rows share no pair of cache lines.
STATE_ALIGNMENT = 32


class FusedOperands(NamedTuple, Generic[_T]):
    """The operands of a `FusedRecurrence`, or their types."""

    inputs: _T
    matrices: _T
    state: Sequence[_T]
    vectors: Sequence[_T]
    lengths: _T | None
    #: What only a `PackedRecurrence` may have.
    scales: _T | None

    @property
    def packed(self) -> list[_T]:
        """The operands that binding makes."""
        return [x for x in (self.matrices, self.scales) if x is not None]


class FusedRecurrence(Recurrent):
    """The steps of a `Recurrence` that has one product in each, as one kernel.

    `inputs` is `[time, batch, directions, gates, units]`, and `matrices` is `[directions, gates *
    units, units]`. The first states follow, then the vectors of the cell, and then the lengths.
    The result begins with that of the `Recurrence`. Its further rows are working memory, in which
    each direction of each batch row has room for its states, and for a second hidden one.
    """

    mnemonic = "fused_recurrence"
    is_sequential = True
    category = Category.REDUCTION
    is_internal = True

    def named(self, operands: Sequence[_T]) -> FusedOperands[_T]:
        rest = iter(operands)
        inputs, matrices = next(rest), next(rest)
        state = [next(rest) for _ in range(self.facts.states)]
        vectors = [next(rest) for _ in range(self.vector_count)]
        lengths = next(rest) if self.has_lengths else None
        return FusedOperands(inputs, matrices, state, vectors, lengths, next(rest, None))

    def infer(
        self, rules: Rules, inputs: TensorType, matrices: TensorType, *rest: TensorType
    ) -> TensorType:
        self.check_attributes()
        check_lengths(self._further_operands, further_operands=rest)
        check_rank(inputs, 5, "the input")
        given, (gates, states, _) = self.named([inputs, matrices, *rest]), self.facts
        time, batch, *sizes, units = inputs.shape
        if sizes != [self.directions, gates] or not isinstance(units, int) or units == 0:
            raise ShapeError("the input needs a fixed size for each gate of each direction")
        if not self.linear_before_reset and self.cell == "gru":
            raise InvalidValueError("a step of this GRU has two products")
        for state in given.state:
            rules.same_shape(state.shape, (self.directions, batch, units), "a state does not fit")
        for vector in given.vectors:
            rules.same_shape(vector.shape, (self.directions, units), "a vector does not fit")
        if given.lengths is not None:
            check_indices(given.lengths)
            rules.same_shape(given.lengths.shape, (batch,), "the lengths do not fit")
        dtype = float_dtype(inputs, *given.state, *given.vectors)
        self._check_matrices(rules, given, units)
        working = (states + 1) * dims.round_up(units, STATE_ALIGNMENT) + STATE_ALIGNMENT
        rows = time + states + dims.ceil_divide(working, units)
        return TensorType(dtype, (rows, batch, self.directions, units))

    @property
    def _further_operands(self) -> int:
        return self.facts.states + self.vector_count + self.has_lengths

    def _check_matrices(self, rules: Rules, given: FusedOperands[TensorType], units: int) -> None:
        shape: Shape = self.directions, self.facts.gates * units, units
        rules.same_shape(given.matrices.shape, shape, "the matrices do not fit")


class PackedRecurrence(FusedRecurrence):
    """A `FusedRecurrence` whose `matrices` are the weight of a `PackedMatMul`, or of int4.

    The columns of that weight have `run` units of each gate in turn, and then the next `run` units.
    With a `group_size` it is that of an `Int4MatMul`. With `has_scales`, a last operand has a
    factor for each column.
    """

    mnemonic = "packed_recurrence"
    run: int = 1
    group_size: int | None = None
    has_scales: bool = False

    @property
    def _further_operands(self) -> int:
        return super()._further_operands + self.has_scales

    def _check_matrices(self, rules: Rules, given: FusedOperands[TensorType], units: int) -> None:
        if self.run < 1 or STATE_ALIGNMENT % self.run:
            raise InvalidValueError(f"a run must divide {STATE_ALIGNMENT}, and {self.run} does not")
        columns = self.facts.gates * int(dims.round_up(units, self.run))
        matmul = Int4MatMul(columns, self.group_size) if self.group_size else PackedMatMul(columns)
        row = TensorType(given.inputs.dtype, (1, units))
        for type in filter(None, (matmul.infer(rules, row, given.matrices), given.scales)):
            rules.same_shape(type.shape, (self.directions, 1, columns), "the weight does not fit")
