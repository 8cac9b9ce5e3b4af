"""Turns index expressions into values, and chooses how a vector reaches memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import power_of_two_below
from stagec.compiler.codegen.math import elementwise
from stagec.compiler.passes.accesses import Variables, division_depth, stride_of, variables_in
from stagec.errors import ShapeError
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType

#: Lanes that lie within this many vectors of memory are loaded as vectors, and then shuffled.
_MOST_SPREAD = 4


class Mask(NamedTuple):
    """The lanes whose indices are real. With `has_lane`, at least one of them is."""

    lanes: Val
    has_lane: bool
    #: Their number, if they are known to be just the first few.
    leading: Size | None = None


def any_lane(mask: Mask | None) -> Val | None:
    """Whether some lane is real; None if that is certain."""
    return None if mask is None or mask.has_lane else mask.lanes.any()


class Indexer:
    """Knows the value of each dim and loop variable of one function.

    A vector variable stands for `width * block + lane`. Expressions are simplified while it is one
    symbol with its true range, and split only to be emitted. That shows which parts are the same in
    all lanes, and whether a load is contiguous.
    """

    #: Whether indices in memory are best loaded lane by lane, as their elements will be.
    loads_indices_apart = True

    def __init__(self, builder: Builder, known: Mapping[str, Val]) -> None:
        self.builder = builder
        self.variables = Variables("k")
        self._known, self._values = known, dict[str, Val]()
        self._splits: dict[str, Size] = {}
        self._lanes: dict[int, Size] = {}
        self._widths: dict[str, int] = {}
        self._emitted: dict[Size, Val] = {}

    def variable(self, extent: Size, value: Val) -> Size:
        """A symbol for `value`, each real lane of which is from 0 to `extent - 1`."""
        variable = self.variables.below(extent)
        for name in variables_in((variable,)):
            self._values[name], self._widths[name] = value, value.lanes
        return variable

    def vector_variable(self, extent: Size, block: Size, width: int) -> Size:
        """A symbol for the `width` consecutive indices of `block`, along an axis of `extent`."""
        if width == 1:
            return block
        if width not in self._lanes:
            numbers = self.builder.vector(range(width), DType.int64)
            self._lanes[width] = self.variable(width, numbers)
        variable = self.variables.below(extent)
        for name in variables_in((variable,)):
            self._splits[name] = self._lanes[width] + block * width
            self._widths[name] = width
        return variable

    def width(self, *sizes: Size) -> int:
        """The lanes that `sizes` have: 1 unless they depend on a vector."""
        return max([1, *(self._widths.get(name, 1) for name in dims.symbols(*sizes))])

    def value(self, size: Size) -> Val:
        """`size` as an int64 scalar or vector."""
        return self._emit(self._split(size))

    def is_negative(self, size: Size) -> Val | bool:
        """Whether `size < 0`: a `bool` if that is certain, and a scalar if all lanes agree."""
        rejoined = dims.expand_remainders(size)
        for form in (size, rejoined):
            if dims.bounds(form)[0] >= 0 or dims.stays_below(form, 0):
                return dims.bounds(form)[0] < 0
        split = self._split(size if division_depth(rejoined) else rejoined)
        width = self.width(split)
        coarse = split // width  # If this is the same in all lanes, so is the sign.
        if self.width(coarse) == 1:
            return self._emit(coarse) < 0
        lane = self._lanes.get(width, 0)
        for step in (1, -1):  # The lanes may count up or down from the first.
            first = split - lane * step
            if self.width(first) == 1:
                # Clamped, the first lane's value fits 32 bits, which halves the registers.
                near = self._emit(first).maximum(-width).minimum(width).to(DType.int32)
                limits = [-step * number for number in range(width)]
                return near < self.builder.vector(limits, DType.int32)
        return self._emit(split) < 0

    def offset(self, base: Ptr, offset: Size) -> Ptr:
        """`base + offset`, for an offset that all lanes share."""
        for term in self._terms(offset):
            base += term
        return base

    def load(self, base: Ptr, offset: Size, mask: Mask | None, *, constant: bool = True) -> Val:
        """The element at `offset`, in each lane. `constant` is as in `Ptr.load`."""
        pointer, spread, stride = self._locate(base, offset)
        width, active = self.width(spread), mask and mask.lanes
        if width == 1:
            return pointer.load(1, any_lane(mask), constant=constant)
        if stride == 1:
            return pointer.load(width, active, constant=constant)
        if active is not None:
            return pointer.gather(self._emit(spread), active)
        offsets = [self.in_lane(spread, lane) for lane in range(width)]
        numbers = [offset for offset in offsets if isinstance(offset, int)]
        if len(numbers) == width and 0 < max(numbers) - min(numbers) < _MOST_SPREAD * width:
            return _load_nearby(pointer, numbers, constant)
        return self.builder.join([self.offset(pointer, x).load(constant=constant) for x in offsets])

    def in_lane(self, size: Size, lane: int) -> Size:
        """What `size` is in one lane."""
        split, scalars = self._split(size), dict[str, Size]()
        for name, symbol in dims.symbols(split).items():
            if self._widths.get(name, 1) == 1:
                continue
            if dims.from_atom(symbol) in self._lanes.values():
                scalars[name] = lane
            else:
                assert symbol.limit is not None
                scalars[name] = self.variable(symbol.limit, self._values[name].lane(lane))
        return dims.substitute(split, scalars)

    def first_lane(self, base: Ptr, offset: Size) -> Ptr:
        """The address of the element that the first lane has at `offset`."""
        return self.offset(base, self.in_lane(dims.expand_remainders(offset), 0))

    def store(self, base: Ptr, offset: Size, value: Val, mask: Mask | None) -> None:
        """Writes each real lane to its own element."""
        pointer, spread, stride = self._locate(base, offset)
        width, active = self.width(spread), mask and mask.lanes
        if width == 1:
            pointer.store(value.lane(0))
        elif stride == 1 and mask is not None and mask.leading is not None:
            self._store_leading(pointer, value.spread(width), mask.leading)
        elif stride == 1:
            pointer.store(value.spread(width), active)
        elif stride is None or active is not None:
            pointer.scatter(self._emit(spread), value, active)
        else:
            for lane in range(width):
                (pointer + self._emit(stride * lane)).store(value.lane(lane))

    def _store_leading(self, pointer: Ptr, value: Val, count: Size) -> None:
        """Stores in pieces, as some CPUs take far longer over one masked store."""
        if isinstance(count, int):
            pointer.store(value.first(count))
            return
        remaining = self._emit(count)
        while value.lanes > 1:
            low, high = value.halves()
            piece = remaining & low.lanes
            with self.builder.when(piece.ne(0)):
                pointer.store(low)
            pointer, value = pointer + piece, piece.ne(0).select(high, low)

    def prefetch(self, base: Ptr, offset: Size) -> None:
        """Asks for the memory of a contiguous vector ahead of its use."""
        pointer, spread, stride = self._locate(base, offset)
        if stride == 1:
            pointer.prefetch_run(self.width(spread))

    def _locate(self, base: Ptr, offset: Size) -> tuple[Ptr, Size, Size | None]:
        """The address that all lanes share, each lane's offset, and their stride if it is even."""
        split = self._split(dims.expand_remainders(offset))
        terms = dims.terms_of(split)
        varying = [monomial for monomial in terms if self.width(*map(dims.from_atom, monomial)) > 1]
        spread = dims.from_terms({monomial: terms[monomial] for monomial in varying})
        base = self.offset(base, split - spread)
        lane = self._lanes.get(self.width(spread))
        if lane is None or (stride := stride_of(spread, lane)) is None:
            return base, spread, None
        is_even = self.width(stride) == 1 and stride * lane == spread
        return base, spread, stride if is_even else None

    def _split(self, size: Size) -> Size:
        if self._splits.keys().isdisjoint(dims.symbols(size)):
            return size
        return dims.substitute(size, self._splits)

    def _emit(self, size: Size) -> Val:
        if isinstance(size, int):
            return self.builder.index(size)
        found = self._emitted.get(size)
        if found is None or not found.scope.is_open:
            first, *others = self._terms(size)
            found = self._emitted[size] = sum(others, first)
        return found

    def _terms(self, size: Size) -> list[Val]:
        """The terms of a sum, outermost first, so that partial sums stay out of inner loops."""
        terms = []
        for monomial, factor in dims.terms_of(size).items():
            if not -(2**63) <= factor < 2**64:
                raise ShapeError(f"the size {size} does not fit in 64 bits")
            term = self.builder.index(factor)
            for value in sorted(map(self._atom, monomial), key=_nesting):
                term = term * value
            terms.append(term)
        return sorted(terms, key=_nesting)

    def _atom(self, atom: dims.Atom) -> Val:
        if atom.kind == "symbol":
            return (self._values if atom.name in self._values else self._known)[atom.name]
        if atom.kind == "clip":
            return self._emit(atom.operands[0]).maximum(0)
        dividend, divisor = (self._emit(_clamped(operand)) for operand in atom.operands)
        least = [dims.bounds(operand)[0] for operand in atom.operands]
        if min(least) < 0:
            function = "floor_divide" if atom.kind == "//" else "remainder"
            return elementwise.apply(function, dividend, divisor)
        # A divisor of zero means an empty tensor, whose indices may be computed yet go unused.
        divisor = divisor.maximum(1) if least[1] == 0 else divisor
        dtype = self._dtype_to_divide(atom)
        left, right = dividend.to(dtype), divisor.to(dtype)
        return (left // right if atom.kind == "//" else left % right).to(DType.int64)

    def _dtype_to_divide(self, atom: dims.Atom) -> DType:
        """The dtype in which to find a quotient or remainder of sizes that are not negative."""
        return DType.uint64


def _load_nearby(pointer: Ptr, offsets: list[int], constant: bool) -> Val:
    """The elements at `offsets`, by a few vectors that lie between the first and the last."""
    low, end, width = min(offsets), max(offsets) + 1, len(offsets)
    length, result = power_of_two_below(min(end - low, width)), None
    for start in (*range(low, end - length, length), end - length):
        vector, places = (
            (pointer + start).load(length, constant=constant),
            range(start, start + length),
        )
        moved = vector.shuffle(vector, [at - start if at in places else 0 for at in offsets])
        chosen = [lane + width * (at in places) for lane, at in enumerate(offsets)]
        result = moved if result is None else result.shuffle(moved, chosen)
    assert result is not None
    return result


def _clamped(size: Size) -> Size:
    """A number beyond int64 must not wrap where it divides: that could make it zero."""
    return min(max(size, -(2**63)), 2**63 - 1) if isinstance(size, int) else size


def _nesting(value: Val) -> tuple[int, int]:
    return value.lanes, value.scope.depth
