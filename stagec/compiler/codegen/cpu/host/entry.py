"""The native entry of a program. `runtime/cpu/interface.py` says how it is called.

What it knows about the arguments is constant data too, so its code is the same for any number.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.host import blocks, routines
from stagec.compiler.codegen.cpu.host.formulas import Formulas, SizeTable
from stagec.compiler.codegen.cpu.host.routines import fail, has_not_failed
from stagec.compiler.schedule.launches import LinkageTables
from stagec.compiler.schedule.plan import Schedule
from stagec.ir import dims
from stagec.ir.dims import Dim, Size
from stagec.ir.dtypes import DType
from stagec.ir.limits import MAX_SIZE
from stagec.ir.rules import Check
from stagec.ir.types import ShapedType
from stagec.runtime.arrays.memory import ALIGNMENT
from stagec.runtime.calling.parameters import Parameters
from stagec.runtime.cpu.interface import (
    DTYPE_CODES,
    Context,
    Failure,
    TensorWord,
    kind_word,
    word_of,
)

CONSTANTS_SYMBOL = "stagec_constants"


class Entry:
    """Plans the table of sizes before any function is emitted, and emits the entry after all."""

    def __init__(self, schedule: Schedule, tables: LinkageTables) -> None:
        self._program = program = schedule.program
        self._inputs = [value.type for value in schedule.entry.graph.parameters]
        self.table = SizeTable(program.all_dims)
        #: The last block is the scratch memory of kernels whose need is late.
        self.block_count = program.blocks + 1 if program.late_dims else 0
        self.first_block = self.table.reserve(self.block_count * blocks.WORDS)
        every_step = [step for steps in schedule.steps for step in steps]
        #: The blocks whose memory the caller may get, and free.
        self.result_blocks = blocks.reaching(program.late_results.values(), every_step)
        self._layout = Formulas(self.table)
        #: For each axis of each input: its fixed size, or the name of the word that gets it.
        self._axes = [
            [size if isinstance(size, int) else self.table.new_symbol() for size in type.shape]
            for type in self._inputs
        ]
        self._solve_dims()
        for check in program.checks:
            self._layout.require(check.check, tables.add_check(check) + 1)
        #: For each slot of each frame: its offset, or the name of the word that holds it.
        self.offsets, self._frame_bytes = program.lay_out(self._layout.largest)

    def _solve_dims(self) -> None:
        layout = self._layout

        def require(left: Size, relation: Any, right: Size, position: int) -> None:
            layout.require(Check(left, relation, right, ""), Failure.BAD_ARGUMENT, position)

        parameters = Parameters(self._inputs, [str(i) for i in range(len(self._inputs))])
        for symbol, position, axis, factor, rest in parameters.solutions:
            dim, (low, high) = dims.from_atom(symbol), symbol.bounds
            if isinstance(factor, Dim):
                require(dims.maximum(factor, -factor), ">=", 1, position)
            quotient = dims.floor_divide(self._axes[position][axis] - rest, factor)
            layout.assign(self.table.word_of(dim), quotient)
            require(dim, ">=", int(low), position)
            require(int(min(high, 2**63)), ">=", dim, position)
        for position, (type, axes) in enumerate(zip(self._inputs, self._axes, strict=True)):
            for size, given in zip(type.shape, axes, strict=True):
                if isinstance(size, Dim):
                    require(size, "==", given, position)
        for nbytes in dict.fromkeys(type.nbytes for type in self._inputs):
            layout.limit(nbytes, MAX_SIZE)

    def emit(
        self,
        function: str,
        scratch: Iterable[Size],
        polls: bool,
        b: Builder,
        context: Ptr,
        tensors: Ptr,
        run: Val,
    ) -> None:
        """The body of the entry, which calls `function`. Kernels need the bytes of `scratch`."""
        constants = b.address_of(CONSTANTS_SYMBOL).cast(DType.int64)
        sizes = (context + Context.SIZES).load_pointer(DType.int64)
        context[Context.FAILED_CHECK] = 0
        (context + Context.CONSTANTS).store_pointer(constants)
        self._read_inputs(b, context, tensors, sizes, constants)
        with b.when(has_not_failed(context) & context[Context.IS_LAID_OUT].eq(0)):
            at_end = self._lay_out(b, context, tensors, sizes, constants, scratch)
        with b.when(has_not_failed(context) & context[Context.ARENA].eq(0)):
            context[Context.FAILED_CHECK] = Failure.NEEDS_MEMORY
        late_results = {
            word_of(len(self._inputs) + position, TensorWord.DATA): block
            for position, block in self._program.late_results.items()
        }
        for word in late_results:
            tensors[word] = 0
        with b.when(has_not_failed(context) & run.ne(0)):
            if polls:
                routines.start_polling(context)
            frame, weights = (
                (context + x).load_pointer() for x in (Context.ARENA, Context.WEIGHTS)
            )
            first = sizes + self.first_block
            if self.block_count:
                blocks.take_shares(b, context, first, self.block_count)
            b.call(function, context, frame, weights, tensors)
            if self.block_count:
                at_end.evaluate(b, context)
                with b.when(has_not_failed(context)):
                    for word, block in late_results.items():
                        blocks.hand_out(first + block * blocks.WORDS, tensors + word)
                blocks.empty_all(b, first, self.block_count)

    def _read_inputs(
        self, b: Builder, context: Ptr, tensors: Ptr, sizes: Ptr, constants: Ptr
    ) -> None:
        """Compares each input with its kind and its axes. A negative axis stands for a word."""
        listed = []
        for type, axes in zip(self._inputs, self._axes, strict=True):
            listed.append(_kind_of(type))
            listed += [x if isinstance(x, int) else ~self.table.word_of(x) for x in axes]

        def read(position: Val, cursor: list[Ptr]) -> list[Ptr]:
            tensor, kind, axes = tensors + position * len(TensorWord), cursor[0][0], cursor[0] + 1
            rank = kind >> 32

            def read_axis(axis: Val, fits: list[Val]) -> list[Val]:
                given = (tensor + TensorWord.SHAPE).load_pointer(DType.int64)[axis]
                wanted = axes[axis]
                if not self._program.dims:
                    return [fits[0] & given.eq(wanted)]
                with b.when(wanted < 0), b.when(sizes[~wanted].ne(given)):
                    sizes[~wanted], context[Context.IS_LAID_OUT] = given, 0
                return [fits[0] & (wanted < 0).select(given >= 0, given.eq(wanted))]

            has_kind = tensor[TensorWord.KIND].eq(kind)
            (fits,) = b.fold(0, has_kind.select(rank, 0), [has_kind], read_axis)
            with b.when(~fits & has_not_failed(context)):
                fail(context, Failure.BAD_ARGUMENT, position)
            return [axes + rank]

        b.fold(0, len(self._inputs), [constants + self.table.add_constants(listed)], read)

    def _lay_out(
        self,
        b: Builder,
        context: Ptr,
        tensors: Ptr,
        sizes: Ptr,
        constants: Ptr,
        scratch: Iterable[Size],
    ) -> Formulas:
        """Gives the formulas of the late results' shapes, which wait for the end of the run."""
        layout, at_end = self._layout, Formulas(self.table)
        scratch_bytes = layout.largest([dims.round_up(layout.largest(scratch), ALIGNMENT)])
        needs = {Context.ARENA_BYTES: self._frame_bytes[-1], Context.SCRATCH_BYTES: scratch_bytes}
        for nbytes in needs.values():
            layout.limit(nbytes, MAX_SIZE)
        has_table = bool(self._program.all_dims)
        listed = []
        for position, type in enumerate(self._program.results):
            formulas = at_end if position in self._program.late_results else layout
            formulas.limit(type.nbytes, MAX_SIZE)
            listed += [_kind_of(type), self._place_shape(type.shape, formulas, has_table)]
        layout.evaluate(b, context)
        outputs, shapes = (
            constants + self.table.add_constants(listed),
            sizes if has_table else constants,
        )
        with b.loop(0, len(self._program.results)) as number:
            tensor = tensors + (number + len(self._inputs)) * len(TensorWord)
            tensor[TensorWord.KIND] = outputs[2 * number]
            (tensor + TensorWord.SHAPE).store_pointer(shapes + outputs[2 * number + 1])
        for word, nbytes in needs.items():
            context[word] = nbytes if isinstance(nbytes, int) else sizes[self.table.word_of(nbytes)]
        if self.block_count:
            shares = blocks.shared_bytes(b, sizes + self.first_block, self.block_count)
            context[Context.ARENA_BYTES] = context[Context.ARENA_BYTES] + shares
        context[Context.ARENA] = 0
        context[Context.IS_LAID_OUT] = has_not_failed(context).to(DType.int64)
        return at_end

    def _place_shape(self, shape: Sequence[Size], formulas: Formulas, has_table: bool) -> int:
        """Where a result's shape begins: in the table of sizes, or else among the constants."""
        if not has_table:
            return self.table.add_constants(map(int, shape))
        start = self.table.reserve(len(shape))
        for word, size in enumerate(shape, start):
            formulas.assign(word, size)
        return start


def _kind_of(type: ShapedType) -> int:
    return kind_word(DTYPE_CODES[type.dtype], type.rank)
