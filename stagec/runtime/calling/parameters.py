"""Checks a call's arrays against the entry's parameters, and finds the values of the dims."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stagec.errors import InvalidTypeError, InvalidValueError, ShapeError
from stagec.ir import dims
from stagec.ir.dims import Atom, Dim, Size
from stagec.ir.dtypes import Array
from stagec.ir.types import BufferType, ShapedType, format_shape
from stagec.runtime.arrays.host import neighbours, overlap, overlaps_itself
from stagec.runtime.arrays.placement import Memory


class Solution(NamedTuple):
    """An axis of a parameter whose size is `factor * symbol + rest`."""

    symbol: Atom
    position: int
    axis: int
    factor: Size
    rest: Size


def _difficulty(solution: Solution) -> tuple[bool, bool]:
    return isinstance(solution.factor, Dim), solution.rest != 0


class Parameters:
    """The types of a program's parameters, and the paths by which messages name them."""

    def __init__(self, types: Sequence[ShapedType], paths: Sequence[str]) -> None:
        self.types, self.paths = types, paths
        self.buffer_positions = [i for i, type in enumerate(types) if isinstance(type, BufferType)]
        self._solutions: dict[str, Solution] = {}
        # Solving for one dim may make another axis solvable. The simplest equations go first.
        while candidates := list(self._candidates()):
            simplest = min(map(_difficulty, candidates))
            chosen = [solution for solution in candidates if _difficulty(solution) == simplest]
            # A symbolic factor may be zero, so take only one: it may give the others simpler ones.
            for solution in chosen[:1] if isinstance(chosen[0].factor, Dim) else chosen:
                self._solutions.setdefault(solution.symbol.name, solution)
        for type, path in zip(types, paths, strict=True):
            if unknown := self.unknown_dims(*type.shape):
                raise ShapeError(
                    f"the shape {format_shape(type.shape)} of argument {path} does not tell the "
                    f"value of {', '.join(unknown)}; give some argument an axis of just that size"
                )

    @property
    def dim_names(self) -> set[str]:
        """The dims to which the arguments give a value."""
        return set(self._solutions)

    @property
    def solutions(self) -> list[Solution]:
        """The axis of each dim, in an order in which each needs only the dims before it."""
        return list(self._solutions.values())

    def solution(self, name: str) -> Solution:
        """The axis that gives one of `dim_names` its value."""
        return self._solutions[name]

    def unknown_dims(self, *sizes: Size) -> list[str]:
        """The names in `sizes` to which the arguments give no value. A late size needs none."""
        names = dims.symbols(*sizes)
        return [x for x in names if x not in self._solutions and not dims.is_late_name(x)]

    def _candidates(self) -> Iterator[Solution]:
        """The axes whose size is linear in its only unknown dim."""
        for position, type in enumerate(self.types):
            for axis, size in enumerate(type.shape):
                if len(unknown := self.unknown_dims(size)) != 1:
                    continue
                symbol = dims.symbols(size)[unknown[0]]
                terms = dims.terms_of(size).items()
                rest = dims.from_terms({term: n for term, n in terms if symbol not in term})
                factor = dims.substitute(dims.subtract(size, rest), {symbol.name: 1})
                linear = dims.add(dims.multiply(factor, dims.from_atom(symbol)), rest)
                if linear == size and not self.unknown_dims(rest):
                    yield Solution(symbol, position, axis, factor, rest)

    def solve(self, arrays: Sequence[Memory]) -> dict[str, int]:
        """The value of each named dim. Raises unless every array has its parameter's type."""
        for position, (type, array) in enumerate(zip(self.types, arrays, strict=True)):
            if array.dtype.name != type.dtype.name:
                message = self._mismatch(position, array.shape, "the dtypes differ", array.dtype)
                raise InvalidTypeError(f"{message}; convert it with .astype('{type.dtype}')")
        return self.solve_shapes([array.shape for array in arrays])

    def solve_shapes(self, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
        """Like `solve`, for arrays of the right dtypes."""
        for position, (type, shape) in enumerate(zip(self.types, shapes, strict=True)):
            if len(shape) != type.rank:
                reason = f"its rank is {len(shape)}, not {type.rank}"
                raise ShapeError(self._mismatch(position, shape, reason))
        values: dict[str, int] = {}
        for name, solution in self._solutions.items():
            values[name] = self._value(solution, shapes[solution.position], values)
        for position, (type, shape) in enumerate(zip(self.types, shapes, strict=True)):
            for axis, (size, given) in enumerate(zip(type.shape, shape, strict=True)):
                if (needed := dims.evaluate(size, values)) != given:
                    reason = f"axis {axis} has size {given}, not {needed}"
                    for name in dims.symbols(size):
                        path = self.paths[self._solutions[name].position]
                        reason += f"; argument {path} makes {name} {values[name]}"
                    raise ShapeError(self._mismatch(position, shape, reason))
        return values

    def _value(self, solution: Solution, shape: Sequence[int], known: dict[str, int]) -> int:
        symbol, position, axis, factor, rest = solution
        given, step = int(shape[axis]), dims.evaluate(factor, known)
        value, remainder = divmod(given - dims.evaluate(rest, known), step or 1)
        low, high = symbol.bounds
        if step == 0 or remainder:
            reason = f"no single value of {symbol} gives axis {axis} the size {given}"
        elif value < low:
            reason = f"{symbol} is {value}, below its minimum of {low}"
        elif value > high:
            reason = f"{symbol} is {value}, above its maximum of {high}"
        else:
            return value
        raise ShapeError(self._mismatch(position, shape, reason))

    def _mismatch(
        self, position: int, shape: Sequence[int], reason: str, dtype: object = None
    ) -> str:
        type = self.types[position]
        given = f"{type.dtype if dtype is None else dtype}{format_shape(shape)}"
        return (
            f"argument {self.paths[position]} was staged as {type}, "
            f"but the call passes {given}: {reason}"
        )

    def check_buffers(self, arrays: Sequence[Array]) -> None:
        """Refuses a buffer that is read-only, or that shares memory with any argument."""
        for position in self.buffer_positions:
            buffer, path = arrays[position], self.paths[position]
            if not buffer.flags.writeable:
                raise InvalidValueError(f"argument {path} is a buffer, but it is read-only")
            if overlaps_itself(buffer):
                raise InvalidValueError(f"argument {path} is a buffer, but its elements overlap")
        for first, second in neighbours(arrays):
            for position, other in ((first, second), (second, first)):
                if position in self.buffer_positions and overlap(arrays[position], arrays[other]):
                    raise InvalidValueError(
                        f"argument {self.paths[position]} is a buffer, but it overlaps argument "
                        f"{self.paths[other]}; pass a copy of one"
                    )
