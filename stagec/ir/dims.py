"""Symbolic sizes: integer polynomials over named dims, kept in a canonical form.

The same algebra describes the shapes of tensors and, in kernels, the indices into them. An
expression whose symbols cancel becomes a plain `int`, so `isinstance(size, int)` tests for a
static size.
"""

from __future__ import annotations

import builtins
import keyword
import math
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, ClassVar, Literal, SupportsIndex, TypeAlias

from stagec.errors import CaptureError, InvalidTypeError, InvalidValueError, ShapeError

Size: TypeAlias = "int | Dim"
Shape: TypeAlias = "tuple[Size, ...]"
Bounds: TypeAlias = tuple[float, float]
Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "dict[Monomial, int]"

_MOST_CASE_SPLITS = 6


class Atom:
    """A factor of a polynomial: a symbol, `a // b`, `a % b` or `max(a, 0)`.

    Atoms with one `key` are equal. `limit`, where known, is a size that the atom stays below.
    """

    __slots__ = ("bounds", "key", "kind", "limit", "name", "operands")

    def __init__(
        self,
        kind: Literal["symbol", "//", "%", "clip"],
        operands: Shape,
        bounds: Bounds,
        name: str = "",
        limit: Size | None = None,
    ) -> None:
        self.kind, self.operands, self.bounds = kind, operands, bounds
        self.name, self.limit = name, limit
        if kind == "symbol":
            self.key = f"{name!r}{bounds}{'' if limit is None else key_of(limit)}"
        else:
            self.key = f"{kind}({','.join(map(key_of, operands))})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key

    def __str__(self) -> str:
        if self.kind == "symbol":
            plain = self.name.isascii() and self.name.isidentifier()
            return self.name if plain and not keyword.iskeyword(self.name) else repr(self.name)
        if self.kind == "clip":
            return f"max({self.operands[0]}, 0)"
        left, right = (
            f"({size})" if " " in str(size) or "*" in str(size) else str(size)
            for size in self.operands
        )
        return f"({left} {self.kind} {right})"


class Dim:
    """A size that is known only when the program is called.

    `Dim("seq", min=1, max=1024)` names one, and `+ - * // %`, `minimum` and `maximum` derive
    others. `==` compares canonical forms. `<` and its kin give a `Condition`, which is usable as
    a `bool` where the bounds decide it.
    """

    __slots__ = ("_bounds", "key", "terms")
    __array_ufunc__ = None

    #: Applies a Python operator to a dim that acts as a scalar tensor. The front end sets it.
    as_scalar: ClassVar[Callable[..., Any]]

    terms: Terms
    key: str
    _bounds: Bounds | None

    def __init__(self, name: str, min: int = 0, max: int | None = None) -> None:
        if not isinstance(name, str) or not name:
            raise InvalidTypeError(f"a dim needs a non-empty name, not {name!r}")
        if not isinstance(min, SupportsIndex) or not isinstance(max, SupportsIndex | None):
            raise InvalidTypeError(f"the bounds of dim {name!r} must be ints: {min!r}, {max!r}")
        low, high = operator.index(min), math.inf if max is None else operator.index(max)
        if not 0 <= low <= high:
            raise InvalidValueError(f"dim {name!r} needs 0 <= min <= max, not {min} and {max}")
        self._assign({(Atom("symbol", (), (low, high), name),): 1})

    def _assign(self, terms: Terms) -> Dim:
        self.terms = dict(sorted(terms.items(), key=_term_order))
        self.key = "+".join(
            "*".join([str(factor), *(atom.key for atom in monomial)])
            for monomial, factor in self.terms.items()
        )
        self._bounds = None
        return self

    @property
    def name(self) -> str | None:
        """The name of a named dim; None for a derived one."""
        atom = lone_atom(self)
        return atom.name if atom is not None and atom.kind == "symbol" else None

    @property
    def min(self) -> int | None:
        """A value that this dim never falls below, if one is known."""
        return None if math.isinf(low := bounds(self)[0]) else int(low)

    @property
    def max(self) -> int | None:
        """A value that this dim never exceeds, if one is known."""
        return None if math.isinf(high := bounds(self)[1]) else int(high)

    def minimum(self, other: Size) -> Size:
        """The smaller of two sizes."""
        return minimum(self, other)

    def maximum(self, other: Size) -> Size:
        """The larger of two sizes."""
        return maximum(self, other)

    def _combine(self, other: Any, rule: Callable[..., Any], symbol: Any, flip: bool) -> Any:
        left, right = (other, self) if flip else (self, other)
        if isinstance(other, int | Dim):
            return rule(left, right)
        if isinstance(other, numbers.Integral):
            return self._combine(int(other), rule, symbol, flip)
        return Dim.as_scalar(symbol, left, right)

    def __add__(self, other: Any) -> Any:
        return self._combine(other, add, operator.add, False)

    def __radd__(self, other: Any) -> Any:
        return self._combine(other, add, operator.add, True)

    def __sub__(self, other: Any) -> Any:
        return self._combine(other, subtract, operator.sub, False)

    def __rsub__(self, other: Any) -> Any:
        return self._combine(other, subtract, operator.sub, True)

    def __mul__(self, other: Any) -> Any:
        return self._combine(other, multiply, operator.mul, False)

    def __rmul__(self, other: Any) -> Any:
        return self._combine(other, multiply, operator.mul, True)

    def __floordiv__(self, other: Any) -> Any:
        return self._combine(other, floor_divide, operator.floordiv, False)

    def __rfloordiv__(self, other: Any) -> Any:
        return self._combine(other, floor_divide, operator.floordiv, True)

    def __mod__(self, other: Any) -> Any:
        return self._combine(other, modulo, operator.mod, False)

    def __rmod__(self, other: Any) -> Any:
        return self._combine(other, modulo, operator.mod, True)

    def __neg__(self) -> Size:
        return multiply(self, -1)

    def __pos__(self) -> Size:
        return self

    def __truediv__(self, other: Any) -> Any:
        return Dim.as_scalar(operator.truediv, self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return Dim.as_scalar(operator.truediv, other, self)

    def __pow__(self, other: Any) -> Any:
        if isinstance(other, int) and other >= 0:
            return product([self] * other)
        return Dim.as_scalar(operator.pow, self, other)

    def __rpow__(self, other: Any) -> Any:
        return Dim.as_scalar(operator.pow, other, self)

    def __ge__(self, other: Any) -> Any:
        return self._combine(other, lambda a, b: Condition(a, ">=", b), operator.ge, False)

    def __gt__(self, other: Any) -> Any:
        return self._combine(other, lambda a, b: Condition(a, ">", b), operator.gt, False)

    def __le__(self, other: Any) -> Any:
        return self._combine(other, lambda a, b: Condition(b, ">=", a), operator.le, False)

    def __lt__(self, other: Any) -> Any:
        return self._combine(other, lambda a, b: Condition(b, ">", a), operator.lt, False)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Dim):
            return self.key == other.key
        if isinstance(other, int):
            return bounds(self) == (other, other)
        return self.name == other if isinstance(other, str) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.name or self.key)

    def __bool__(self) -> bool:
        return bool(Condition(maximum(self, -self), ">", 0))

    def __int__(self) -> int:
        raise CaptureError(
            f"the size {self} is known only at the call, so it is no Python number; use it as a "
            "size, in arithmetic with tensors or through F.asarray(), or stage with a fixed size"
        )

    __index__ = __float__ = __int__

    def __repr__(self) -> str:
        if (split := _split_clip(self)) is not None and abs(self.terms.get(split[0], 0)) == 1:
            _, choose, first, second = split
            return f"{choose.__name__}({first}, {second})"
        text = ""
        for monomial, factor in self.terms.items():
            factors = [] if abs(factor) == 1 and monomial else [str(abs(factor))]
            text += (" - " if factor < 0 else " + ") + "*".join([*factors, *map(str, monomial)])
        if lone_atom(self) is not None and text.startswith(" + ("):
            return text[4:-1]
        return text[3:] if text.startswith(" + ") else "-" + text[3:]

    def __reduce__(self) -> tuple[Any, ...]:
        return from_terms, (self.terms,)


class Condition:
    """A comparison of sizes. It is a Python `bool` only where the bounds decide it."""

    def __init__(self, left: Size, relation: Literal[">", ">="], right: Size) -> None:
        self.left, self.relation, self.right = left, relation, right

    @property
    def margin(self) -> Size:
        """The size that is at least zero exactly where the condition holds."""
        return subtract(subtract(self.left, self.right), int(self.relation == ">"))

    def __bool__(self) -> bool:
        low, high = bounds(self.margin)
        if low < 0 <= high:
            raise CaptureError(
                f"`{self}` depends on sizes that are known only at the call; narrow them with "
                "Dim(name, min=..., max=...), or branch with F.cond or F.where"
            )
        return low >= 0

    def __repr__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"


def _term_order(term: tuple[Monomial, int]) -> tuple[int, Monomial]:
    return -len(term[0]), term[0]


def key_of(size: Size) -> str:
    """Text that is equal for equal sizes, and only for them."""
    return str(size) if isinstance(size, int) else size.key


def terms_of(size: Size) -> Terms:
    """The coefficient of each monomial, highest degree first."""
    return size.terms if isinstance(size, Dim) else {(): size} if size else {}


def from_terms(terms: Terms) -> Size:
    """The size with these coefficients."""
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    if not any(terms):
        return terms.get((), 0)
    return Dim.__new__(Dim)._assign(terms)


def from_atom(atom: Atom) -> Size:
    """The size that is just `atom`."""
    low, high = atom.bounds
    return int(low) if low == high else from_terms({(atom,): 1})


def lone_atom(size: Size) -> Atom | None:
    """The atom that `size` consists of, if it is no more than that."""
    if isinstance(size, Dim) and len(size.terms) == 1:
        ((monomial, factor),) = size.terms.items()
        if factor == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def add(left: Size, right: Size, scale: int = 1) -> Size:
    """`left + scale * right`."""
    if isinstance(right, int) and (not right or isinstance(left, int)):
        return left + scale * right if isinstance(left, int) else left
    terms = dict(terms_of(left))
    for monomial, factor in terms_of(right).items():
        terms[monomial] = terms.get(monomial, 0) + scale * factor
    return from_terms(terms)


def subtract(left: Size, right: Size) -> Size:
    """`left - right`."""
    return add(left, right, -1)


def multiply(left: Size, right: Size) -> Size:
    """`left * right`."""
    if isinstance(left, int) and isinstance(right, int):
        return left * right
    terms: Terms = {}
    for first, first_factor in terms_of(left).items():
        for second, second_factor in terms_of(right).items():
            monomial = tuple(sorted(first + second)) if first and second else first or second
            terms[monomial] = terms.get(monomial, 0) + first_factor * second_factor
    return from_terms(terms)


def product(sizes: Iterable[Size]) -> Size:
    """The product of `sizes`; 1 for none."""
    result: Size = 1
    for size in sizes:
        result = multiply(result, size)
    return result


def maximum(left: Size, right: Size) -> Size:
    """The larger of two sizes."""
    return add(right, _clip(subtract(left, right)))


def minimum(left: Size, right: Size) -> Size:
    """The smaller of two sizes."""
    return subtract(left, _clip(subtract(left, right)))


def _clip(size: Size) -> Size:
    """`max(size, 0)`, with a positive leading coefficient inside the atom."""
    low, high = bounds(size)
    if low >= 0 or high <= 0:
        return size if low >= 0 else 0
    if next(iter(terms_of(size).values())) < 0:
        return add(size, _clip(-size))
    return from_atom(Atom("clip", (size,), (0, high)))


def floor_divide(dividend: Size, divisor: Size) -> Size:
    """`dividend // divisor`, rounded down as in Python."""
    return _divide(dividend, divisor)[0]


def modulo(dividend: Size, divisor: Size) -> Size:
    """`dividend % divisor`, with the divisor's sign as in Python."""
    return _divide(dividend, divisor)[1]


def ceil_divide(dividend: Size, divisor: Size) -> Size:
    """`dividend / divisor` rounded up, for a positive divisor."""
    return floor_divide(add(dividend, subtract(divisor, 1)), divisor)


def round_up(size: Size, multiple: int) -> Size:
    """The least multiple of `multiple` that is at least `size`."""
    return multiply(ceil_divide(size, multiple), multiple)


@lru_cache(maxsize=4096)
def _divide(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    if divisor == 0:
        raise ShapeError(f"the size {dividend} is divided by zero")
    if isinstance(dividend, int) and isinstance(divisor, int):
        return divmod(dividend, divisor)
    if isinstance(divisor, int) and divisor < 0:
        quotient, rest = _divide(-dividend, -divisor)
        return quotient, -rest
    whole, rest = _take_multiples(dividend, divisor)
    if rest == 0 or (bounds(rest)[0] >= 0 and stays_below(rest, divisor)):
        return whole, rest
    if isinstance(divisor, int) and (parts := _split_aligned(rest, divisor)) is not None:
        unit, coarse, fine = parts
        quotient, remainder = _divide(coarse, divisor // unit)
        return add(whole, quotient), add(fine, remainder, unit)
    return add(whole, _quotient_atom(rest, divisor)), _remainder_atom(rest, divisor)


def _take_multiples(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """Splits `dividend` into `whole * divisor + rest` by long division."""
    leading, leading_factor = next(iter(terms_of(divisor).items()))
    whole: Terms = {}
    for monomial, factor in terms_of(dividend).items():
        remaining = list(monomial)
        for atom in leading:
            if atom not in remaining:
                break
            remaining.remove(atom)
        else:
            if factor % leading_factor == 0 or not monomial:
                whole[tuple(remaining)] = factor // leading_factor
    quotient = from_terms(whole)
    return quotient, subtract(dividend, multiply(quotient, divisor))


def _split_aligned(size: Size, divisor: int) -> tuple[int, Size, Size] | None:
    """Writes `size` as `unit * coarse + fine`, where `unit` divides `divisor` and bounds `fine`."""
    units = {math.gcd(factor, divisor) for monomial, factor in terms_of(size).items() if monomial}
    for unit in sorted(units - {1, divisor}, reverse=True):
        coarse, fine = _take_multiples(size, unit)
        low, high = bounds(fine)
        if low >= 0 and high < unit:
            return unit, coarse, fine
    return None


def _quotient_atom(dividend: Size, divisor: Size) -> Size:
    inner = lone_atom(dividend)
    (low, high), (least, most) = bounds(dividend), bounds(divisor)
    if least < 0:
        return from_atom(Atom("//", (dividend, divisor), (-math.inf, math.inf)))
    if inner is not None and inner.kind == "//":
        return floor_divide(inner.operands[0], multiply(inner.operands[1], divisor))
    least = builtins.max(least, 1)
    low = _floor_ratio(low, least if low < 0 else most)
    high = _floor_ratio(high, most if high < 0 else least)
    limit = None
    if (ceiling := _ceiling(dividend)) is not None and low >= 0:
        whole, rest = _take_multiples(ceiling, divisor)
        limit = whole if rest == 0 else None
    return from_atom(Atom("//", (dividend, divisor), (low, high), limit=limit))


def _floor_ratio(dividend: float, divisor: float) -> float:
    if math.isinf(dividend):
        return dividend
    return -(dividend < 0) if math.isinf(divisor) else dividend // builtins.max(divisor, 1)


def _remainder_atom(dividend: Size, divisor: Size) -> Size:
    least, most = bounds(divisor)
    if least < 0:
        return from_atom(Atom("%", (dividend, divisor), (-math.inf, math.inf)))
    return from_atom(Atom("%", (dividend, divisor), (0, builtins.max(most - 1, 0)), limit=divisor))


def _ceiling(size: Size) -> Size | None:
    """A size that `size` stays below, from the limits of its atoms."""
    total: Size = 1
    for monomial, factor in terms_of(size).items():
        if any(atom.bounds[0] < 0 for atom in monomial):
            return None
        term: Size = factor
        for atom in monomial:
            largest = from_atom(atom) if atom.limit is None else subtract(atom.limit, 1)
            term = multiply(term, largest if factor > 0 else from_atom(atom))
        total = add(total, term)
    return total


def stays_below(size: Size, limit: Size) -> bool:
    """Whether `size < limit` is certain."""
    if bounds(size)[1] < bounds(limit)[0]:
        return True
    ceiling = _ceiling(size)
    return ceiling is not None and bounds(subtract(limit, ceiling))[0] >= 0


def bounds(size: Size) -> Bounds:
    """An interval that holds every value of `size`. Its ends may be infinite."""
    if isinstance(size, int):
        return size, size
    if size._bounds is None:
        low: float = 0
        high: float = 0
        for monomial, factor in size.terms.items():
            term: Bounds = (factor, factor)
            for atom in monomial:
                corners = [a and b and a * b for a in term for b in atom.bounds]
                term = min(corners), max(corners)
            low, high = low + term[0], high + term[1]
        if (split := _split_clip(size)) is not None:
            _, choose, first, second = split
            (low1, high1), (low2, high2) = bounds(first), bounds(second)
            low, high = max(low, choose(low1, low2)), min(high, choose(high1, high2))
        size._bounds = low, high
    return size._bounds


def _split_clip(size: Dim) -> tuple[Monomial, Callable[..., float], Size, Size] | None:
    """Writes a size that has a term `factor * max(a, 0)` as the `max` or `min` of two others."""
    clipped = [monomial for monomial in size.terms if any(a.kind == "clip" for a in monomial)]
    if len(clipped) <= _MOST_CASE_SPLITS:
        for monomial in clipped:
            position = next(i for i, atom in enumerate(monomial) if atom.kind == "clip")
            others = monomial[:position] + monomial[position + 1 :]
            if all(atom.bounds[0] >= 0 for atom in others):
                factor = size.terms[monomial]
                rest = from_terms({**size.terms, monomial: 0})
                extra = multiply(from_terms({others: factor}), monomial[position].operands[0])
                return (
                    monomial[position : position + 1],
                    (max if factor > 0 else min),
                    add(rest, extra),
                    rest,
                )
    return None


def symbols(*sizes: Size) -> dict[str, Atom]:
    """The symbols in `sizes`, by name, in order of appearance."""
    found: dict[str, Atom] = {}
    for size in sizes:
        if isinstance(size, Dim):
            for monomial in size.terms:
                for atom in monomial:
                    found |= {atom.name: atom} if atom.kind == "symbol" else symbols(*atom.operands)
    return found


_REBUILD: dict[str, Callable[..., Size]] = {"//": floor_divide, "%": modulo, "clip": _clip}


def _map_atoms(size: Size, replace: Callable[[Atom], Size]) -> Size:
    if isinstance(size, int):
        return size
    total: Size = 0
    for monomial, factor in size.terms.items():
        total = add(total, product(map(replace, monomial)), factor)
    return total


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """`size` with the named symbols replaced, simplified again."""

    def replace(atom: Atom) -> Size:
        if atom.kind == "symbol":
            return values[atom.name] if atom.name in values else from_atom(atom)
        return _REBUILD[atom.kind](*(substitute(operand, values) for operand in atom.operands))

    return _map_atoms(size, replace)


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    """The value of `size`, given that of each of its symbols."""
    result = substitute(size, values)
    if isinstance(result, Dim):
        raise ShapeError(f"no argument's shape gives a value to {', '.join(symbols(result))}")
    return result


def expand_remainders(size: Size) -> Size:
    """`size` with each `a % b` written as `a - b * (a // b)`, which lets split parts rejoin."""

    def replace(atom: Atom) -> Size:
        if atom.kind != "%":
            return from_atom(atom)
        dividend, divisor = atom.operands
        whole = multiply(floor_divide(dividend, divisor), divisor)
        return expand_remainders(subtract(dividend, whole))

    return _map_atoms(size, replace)


def always_equal(left: Size, right: Size) -> bool:
    """Whether `left == right` is certain."""
    return left == right or bounds(expand_remainders(subtract(left, right))) == (0, 0)
