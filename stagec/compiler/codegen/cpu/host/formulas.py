"""The table of sizes, and the checked arithmetic that fills it while a program runs.

A formula applies one operation to two polynomials over the words of the table. Formulas are data,
which one routine interprets. As code, those of a large model would delay its first result.

A polynomial's terms may leave 64 bits though its value does not, as when a minimum is multiplied
out. So it is evaluated twice: in integers that wrap, and in floats that tell whether they did.
"""

from __future__ import annotations

import enum
import struct
from collections.abc import Iterable, Sequence
from typing import Any

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.host.routines import call_unoptimized, fail, has_not_failed
from stagec.compiler.codegen.math.arithmetic import floor_divide
from stagec.ir import dims
from stagec.ir.dims import Atom, Dim, Size
from stagec.ir.dtypes import DType
from stagec.ir.rules import Check
from stagec.runtime.cpu.interface import Context, Failure

_LARGEST = 2**63 - 1


class _Operation(enum.IntEnum):
    """The first word of a formula. Two words follow it, and then the left and the right polynomial.

    Those two words are the code and the number of a check's failure. For any other operation, the
    first is the word that gets the result.
    """

    END, EQUAL, AT_LEAST, MAXIMUM, DIVIDE, MODULO = range(6)


_OF_ATOMS = {"//": _Operation.DIVIDE, "%": _Operation.MODULO, "clip": _Operation.MAXIMUM}


class SizeTable:
    """Hands out the words of the table of sizes, and collects the constants of the host code."""

    def __init__(self, dim_names: Sequence[str]) -> None:
        self._words = {name: word for word, name in enumerate(dim_names)}
        self.length = len(dim_names)
        self.constants: list[int] = []

    def reserve(self, count: int) -> int:
        """The first of `count` new words."""
        self.length += count
        return self.length - count

    def new_symbol(self) -> Dim:
        """A name for a new word."""
        word = self.reserve(1)
        self._words[name := f"\0word{word}"] = word
        return Dim(name)

    def word_of(self, symbol: Size) -> int:
        (name,) = dims.symbols(symbol)
        return self.word_named(name)

    def word_named(self, name: str) -> int:
        return self._words[name]

    def add_constants(self, words: Iterable[int]) -> int:
        """Where these words begin among the constants."""
        start = len(self.constants)
        self.constants += words
        return start


class Formulas:
    """Formulas that are evaluated together and in order. The first that fails ends the run."""

    def __init__(self, table: SizeTable) -> None:
        self._table = table
        self._words: list[int] = []
        #: What has been computed so far.
        self._atoms: dict[Atom, int] = {}
        self._maxima: dict[frozenset[Size], Size] = {}

    def assign(self, word: int, size: Size) -> None:
        self._add(_Operation.MAXIMUM, word, 0, size, -_LARGEST - 1)

    def compute(self, size: Size) -> Dim:
        """The name of a new word that gets the value of `size`."""
        symbol = self._table.new_symbol()
        self.assign(self._table.word_of(symbol), size)
        return symbol

    def largest(self, sizes: Iterable[Size]) -> Size:
        """The largest of `sizes`, or 0: as a number, or as the name of a word."""
        key = frozenset(sizes)
        if key not in self._maxima:
            most: Size = max([0, *(size for size in key if isinstance(size, int))])
            for size in sorted((size for size in key if isinstance(size, Dim)), key=dims.key_of):
                most, earlier = self._table.new_symbol(), most
                self._add(_Operation.MAXIMUM, self._table.word_of(most), 0, size, earlier)
            self._maxima[key] = most
        return self._maxima[key]

    def require(self, check: Check, code: int, number: int = 0) -> None:
        """Fails the run with `code` and `number` unless the check holds."""
        operation = _Operation.EQUAL if check.relation == "==" else _Operation.AT_LEAST
        self._add(operation, code, number, check.left, check.right)

    def limit(self, size: Size, most: int) -> None:
        """Fails the run as an overflow if `size` is more than `most`."""
        if dims.bounds(size)[1] > most:
            self._add(_Operation.AT_LEAST, Failure.OVERFLOW, 0, most, size)

    def _add(self, operation: _Operation, target: int, number: int, *operands: Size) -> None:
        polynomials = [word for operand in operands for word in self._polynomial(operand)]
        self._words += [operation, target, number, *polynomials]

    def _polynomial(self, size: Size) -> list[int]:
        """The count of its terms. Each is its coefficient twice, and its counted factors."""
        if isinstance(size, int):  # So large a number divides and compares as the largest one does.
            size = min(max(size, -_LARGEST - 1), _LARGEST)
        words = [len(terms := dims.terms_of(size))]
        for monomial, coefficient in terms.items():
            low_bits = (coefficient + 2**63) % 2**64 - 2**63
            as_float = struct.pack("d", min(max(coefficient, -1e300), 1e300))
            factors = [self._word_for(atom) for atom in monomial]
            words += [low_bits, *struct.unpack("q", as_float), len(factors), *factors]
        return words

    def _word_for(self, atom: Atom) -> int:
        if atom.kind == "symbol":
            return self._table.word_named(atom.name)
        if atom not in self._atoms:
            left, right, *_ = *atom.operands, 0
            self._atoms[atom] = word = self._table.reserve(1)
            self._add(_OF_ATOMS[atom.kind], word, 0, left, right)
        return self._atoms[atom]

    def evaluate(self, b: Builder, context: Ptr) -> None:
        """Emits the call that evaluates them. It does nothing in a run that has failed."""
        if self._words:
            start = self._table.add_constants([*self._words, _Operation.END])
            call_unoptimized(b, "evaluate", _evaluate, context, start)


def _evaluate(b: Builder, context: Ptr, start: Val) -> None:
    sizes, constants = (
        (context + word).load_pointer(DType.int64) for word in (Context.SIZES, Context.CONSTANTS)
    )
    operands = b.stack(DType.int64, 2)

    def read_operand(side: Val, cursor: list[Ptr]) -> list[Ptr]:
        operands[side], fits, end = _polynomial(b, sizes, cursor[0])
        with b.when(~fits):
            fail(context, Failure.OVERFLOW)
        return [end]

    def apply(cursor: list[Ptr]) -> list[Ptr]:
        (formula,) = cursor
        following = b.fold(0, 2, [formula + 3], read_operand)
        operation, left, right = formula[0], operands[0], operands[1]

        def check() -> None:
            with b.when(operation.eq(_Operation.EQUAL).select(left.ne(right), left < right)):
                fail(context, formula[1], formula[2])

        def keep_larger() -> None:
            sizes[formula[1]] = left.maximum(right)

        def divide() -> None:
            quotient = floor_divide(left, right)
            is_quotient = operation.eq(_Operation.DIVIDE)
            sizes[formula[1]] = is_quotient.select(quotient, left - quotient * right)
            with b.when(right.eq(0)):
                fail(context, Failure.ZERO_DIVISOR)

        def compute() -> None:
            b.branch(operation.eq(_Operation.MAXIMUM), keep_larger, divide)

        with b.when(has_not_failed(context)):
            b.branch(operation <= _Operation.AT_LEAST, check, compute)
        return following

    def goes_on(cursor: list[Ptr]) -> Val:
        return cursor[0].load().ne(_Operation.END) & has_not_failed(context)

    b.repeat([constants + start], goes_on, apply)


def _polynomial(b: Builder, sizes: Ptr, cursor: Ptr) -> tuple[Val, Val, Ptr]:
    """The value of the polynomial at `cursor`, whether it has not wrapped, and where it ends."""

    def add_term(_: Val, carried: list[Any]) -> list[Any]:
        term, total, estimate, magnitude = carried

        def multiply(position: Val, product: list[Val]) -> list[Val]:
            factor = sizes[(term + 3)[position]]
            return [product[0] * factor, product[1] * factor.to(DType.float64)]

        count = term[2]
        exact, rough = b.fold(0, count, [term[0], term.cast(DType.float64)[1]], multiply)
        return [term + 3 + count, total + exact, estimate + rough, magnitude + abs(rough)]

    zero = b.constant(0, DType.float64)
    first: list[Any] = [cursor + 1, b.index(0), zero, zero]
    end, total, estimate, magnitude = b.fold(0, cursor.load(), first, add_term)
    # A total that has wrapped is off by 2**64 or more. The estimate's error is below the margin.
    fits = abs(estimate - total.to(DType.float64)) + magnitude * 2.0**-38 < 2.0**63
    return total, fits, end
