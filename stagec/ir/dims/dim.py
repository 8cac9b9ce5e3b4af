"""`Dim` and `Condition`: symbolic sizes with Python's operators."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any, ClassVar, Literal, SupportsIndex

from stagec.errors import CaptureError, InvalidTypeError, InvalidValueError
from stagec.ir import dims  # The algebra builds on `Dim`, so it is looked up at each call.
from stagec.ir.dims.atoms import LONGEST_WRITTEN, Atom, Bounds, Monomial, Size, Terms
from stagec.ir.dims.comparing import check_hashable, compares_values
from stagec.ir.limits import check_size

_NUMBERS: Any = (int, numbers.Real)


def _operator(
    symbol: Callable[..., Any], rule: Callable[[Size, Size], Any], *, flip: bool = False
) -> Callable[[Dim, Any], Any]:
    """A method that applies `rule` to two sizes, and `symbol` to a dim and any other operand.

    With `flip`, the dim is the right operand.
    """

    def method(self: Dim, other: Any) -> Any:
        if type(other) is int or isinstance(other, Dim):
            return rule(other, self) if flip else rule(self, other)
        if issubclass(type(other), numbers.Integral):  # `isinstance` would take a number of `jit`.
            return method(self, int(other))
        operands = (other, self) if flip else (self, other)
        return Dim._as_scalar(symbol, *operands)

    return method


class Dim:
    """A size that is known only when the program is called.

    `Dim("seq", min=1, max=1024)` names a size and bounds it. One name is one size throughout a
    program. Each call takes its value from the shapes of the arguments, and one binary serves every
    value. A size that depends on data, such as the length of `x[mask]`, is a `Dim` too. It is
    named `#` and a number, which no other dim may be.

    - `+ - * // %`, `abs`, `minimum` and `maximum` derive further sizes. These are kept in a
      canonical form, which is an `int` if the dims cancel.
    - In other arithmetic, such as `n / 2`, `n ** -0.5` or `n * tensor`, a dim is a weak scalar.
    - `<`, `<=`, `>` and `>=` give a condition, and `&`, `|`, `^` and `~` combine conditions.
      `F.where` and `F.cond` take any condition. As a Python `bool`, it raises a `CaptureError`
      unless the bounds decide it.
    - In a traced function, `==` and `!=` give a `bool` if every call would give the same answer,
      and a condition otherwise. Shapes, types and `in` compare their sizes in this way too. A dim
      cannot be a key of a dict or a set there; use `str(n)` as the key.
    - `int(n)`, `range(n)` and `math.sqrt(n)` raise a `CaptureError`.

    Outside a traced function, `==` says whether two sizes have the same canonical form, or whether
    a dim is certainly that number.
    """

    __slots__ = ("_bounds", "_key", "_terms", "name")
    __array_ufunc__ = None

    #: Applies a Python operator to a dim that acts as a scalar tensor. The front end sets it.
    _as_scalar: ClassVar[Callable[..., Any]]

    _terms: Terms
    _key: str
    #: The name of a named dim; None for a derived one.
    name: str | None
    _bounds: Bounds | None

    def __init__(self, name: str, min: int = 0, max: int | None = None) -> None:
        if not isinstance(name, str) or not name:
            raise InvalidTypeError(f"a dim needs a non-empty name, not {name!r}")
        if dims.is_late_name(name):
            raise InvalidValueError(
                f"the name {name!r} is reserved for a size that depends on data; to use such a "
                "size, take it from the shape of a tensor"
            )
        self._assign({(Atom("symbol", (), checked_bounds(name, min, max), name),): 1})

    def _assign(self, terms: Terms) -> Dim:
        check_size(sum(map(len, terms)), degree=max(map(len, terms)))
        self._terms = dict(sorted(terms.items(), key=_term_order)) if len(terms) > 1 else terms
        self._key = "+".join(
            [
                "*".join([str(factor), *[atom.key for atom in monomial]])
                for monomial, factor in self._terms.items()
            ]
        )
        atom = dims.lone_atom(self)
        self.name = atom.name if atom is not None and atom.kind == "symbol" else None
        self._bounds = None
        return self

    @property
    def min(self) -> int | None:
        """A value that this size never falls below. None if no such bound is known."""
        return None if math.isinf(low := dims.bounds(self)[0]) else int(low)

    @property
    def max(self) -> int | None:
        """A value that this size never exceeds. None if no such bound is known."""
        return None if math.isinf(high := dims.bounds(self)[1]) else int(high)

    def minimum(self, other: Size) -> Size:
        """The smaller of this size and `other`, which is an `int` or a `Dim`."""
        return dims.minimum(self, _as_bound(other))

    def maximum(self, other: Size) -> Size:
        """The larger of this size and `other`, which is an `int` or a `Dim`."""
        return dims.maximum(self, _as_bound(other))

    __add__ = _operator(operator.add, lambda a, b: dims.add(a, b))
    __radd__ = _operator(operator.add, lambda a, b: dims.add(a, b), flip=True)
    __sub__ = _operator(operator.sub, lambda a, b: dims.subtract(a, b))
    __rsub__ = _operator(operator.sub, lambda a, b: dims.subtract(a, b), flip=True)
    __mul__ = _operator(operator.mul, lambda a, b: dims.multiply(a, b))
    __rmul__ = _operator(operator.mul, lambda a, b: dims.multiply(a, b), flip=True)
    __floordiv__ = _operator(operator.floordiv, lambda a, b: dims.floor_divide(a, b))
    __rfloordiv__ = _operator(operator.floordiv, lambda a, b: dims.floor_divide(a, b), flip=True)
    __mod__ = _operator(operator.mod, lambda a, b: dims.modulo(a, b))
    __rmod__ = _operator(operator.mod, lambda a, b: dims.modulo(a, b), flip=True)
    __ge__ = _operator(operator.ge, lambda a, b: Condition(a, ">=", b))
    __gt__ = _operator(operator.gt, lambda a, b: Condition(a, ">", b))
    __le__ = _operator(operator.le, lambda a, b: Condition(b, ">=", a))
    __lt__ = _operator(operator.lt, lambda a, b: Condition(b, ">", a))

    def __neg__(self) -> Size:
        return dims.multiply(self, -1)

    def __pos__(self) -> Size:
        return self

    def __abs__(self) -> Size:
        return dims.maximum(self, -self)

    def __truediv__(self, other: Any) -> Any:
        return Dim._as_scalar(operator.truediv, self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return Dim._as_scalar(operator.truediv, other, self)

    def __pow__(self, other: Any) -> Any:
        if isinstance(other, int) and other >= 0:
            check_size(degree=other)
            return dims.product([self] * other)
        return Dim._as_scalar(operator.pow, self, other)

    def __rpow__(self, other: Any) -> Any:
        return Dim._as_scalar(operator.pow, other, self)

    def __eq__(self, other: object) -> Any:
        if compares_values() and not isinstance(other, str):
            return self._compare_values(other, "==")
        if isinstance(other, Dim):
            return self._key == other._key
        if isinstance(other, _NUMBERS):
            return dims.bounds(self) == (other, other)
        return self.name == other if isinstance(other, str) else NotImplemented

    def __ne__(self, other: object) -> Any:
        if compares_values() and not isinstance(other, str):
            return self._compare_values(other, "!=")
        return not self == other if isinstance(other, (Dim, str, *_NUMBERS)) else NotImplemented

    def _compare_values(self, other: Any, relation: Literal["==", "!="]) -> Any:
        """A `bool` if every call gives the same answer, and else a condition."""
        if isinstance(other, Dim):  # One name is one size, whatever bounds each mention has.
            own = {name: dims.from_atom(atom) for name, atom in dims.symbols(self).items()}
            other = dims.substitute(other, own)
        elif not issubclass(type(other), _NUMBERS):
            return Dim._as_scalar(operator.eq if relation == "==" else operator.ne, self, other)
        elif isinstance(other, numbers.Integral) or float(other).is_integer():
            other = int(other)
        else:
            return relation == "!="
        if dims.always_equal(self, other):
            return relation == "=="
        low, high = dims.bounds(dims.subtract(self, other))
        may_be_equal = low <= 0 <= high
        return Condition(self, relation, other) if may_be_equal else relation == "!="

    def __hash__(self) -> int:
        if compares_values():
            check_hashable(self)
        return hash(self.name or self._key)

    def __bool__(self) -> bool:
        return bool(Condition(self, "!=", 0))

    def __int__(self) -> int:
        if dims.is_late(self):
            raise CaptureError(
                f"the size {self} depends on data, so it is no Python number while a function is "
                "traced; use it as a size, in arithmetic with tensors or through F.asarray()"
            )
        raise CaptureError(
            f"the size {self} is known only at the call, so it is no Python number; use it as a "
            "size, in arithmetic with tensors or through F.asarray(), or stage with a fixed size"
        )

    __index__ = __float__ = __int__

    def __repr__(self) -> str:
        is_short = sum([atom.length for atom in dims.atoms_of(self)]) <= LONGEST_WRITTEN
        split = next(dims.splits_at_clips(self), None) if is_short else None
        if split is not None and abs(self._terms.get(split[0], 0)) == 1:
            _, choose, first, second = split
            return f"{choose.__name__}({first}, {second})"
        text = _spell_sum(self._terms)
        has_spare_brackets = dims.lone_atom(self) is not None and text.startswith("(")
        return text[1:-1] if has_spare_brackets else text

    def __reduce__(self) -> tuple[Any, ...]:
        return dims.from_terms, (self._terms,)


class Condition:
    """A comparison of sizes. It is a Python `bool` only where the bounds decide it.

    `&`, `|`, `^` and `~` combine conditions as they do truth values.
    """

    def __init__(self, left: Size, relation: Literal[">", ">=", "==", "!="], right: Size) -> None:
        self.left, self.relation, self.right = left, relation, right

    @property
    def margin(self) -> Size:
        """The size that is at least zero exactly where the condition holds."""
        gap = dims.subtract(self.left, self.right)
        if self.relation in ("==", "!="):
            distance = dims.maximum(gap, -gap)
            return -distance if self.relation == "==" else dims.subtract(distance, 1)
        return dims.subtract(gap, int(self.relation == ">"))

    def __invert__(self) -> Condition:
        if self.relation in ("==", "!="):
            return Condition(self.left, "!=" if self.relation == "==" else "==", self.right)
        return Condition(self.right, ">=" if self.relation == ">" else ">", self.left)

    def _join(self, other: Any, choose: Callable[[Size, Size], Size], symbol: Any) -> Any:
        if not isinstance(other, Condition | bool):
            return Dim._as_scalar(symbol, self, other)
        margin = other.margin if isinstance(other, Condition) else int(other) - 1
        return Condition(choose(self.margin, margin), ">=", 0)

    def __and__(self, other: Any) -> Any:
        return self._join(other, dims.minimum, operator.and_)

    def __or__(self, other: Any) -> Any:
        return self._join(other, dims.maximum, operator.or_)

    def __xor__(self, other: Any) -> Any:
        if not isinstance(other, Condition | bool):
            return Dim._as_scalar(operator.xor, self, other)
        return (self | other) & ~(self & other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __eq__(self, other: object) -> Any:
        if not compares_values():
            return self is other
        if isinstance(other, Condition | bool):
            return ~(self ^ other)
        return Dim._as_scalar(operator.eq, self, other)

    def __ne__(self, other: object) -> Any:
        if not compares_values():
            return self is not other
        if isinstance(other, Condition | bool):
            return self ^ other
        return Dim._as_scalar(operator.ne, self, other)

    def __hash__(self) -> int:
        return hash(bool(self)) if compares_values() else object.__hash__(self)

    def __bool__(self) -> bool:
        low, high = dims.bounds(self.margin)
        if low < 0 <= high and dims.is_late(self.margin):
            raise CaptureError(
                f"`{self}` depends on data, so it is no Python bool while a function is traced; "
                "branch with F.cond or F.where"
            )
        if low < 0 <= high:
            raise CaptureError(
                f"`{self}` depends on sizes that are known only at the call; narrow them with "
                "Dim(name, min=..., max=...), or branch with F.cond or F.where"
            )
        return low >= 0

    def __repr__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"


def checked_bounds(name: str, min: int = 0, max: int | None = None) -> Bounds:
    """The bounds that are given for the dim `name`."""
    if not isinstance(min, SupportsIndex) or not isinstance(max, SupportsIndex | None):
        raise InvalidTypeError(f"the bounds of dim {name!r} must be ints: {min!r}, {max!r}")
    low, high = operator.index(min), math.inf if max is None else operator.index(max)
    if not 0 <= low <= high:
        raise InvalidValueError(f"dim {name!r} needs 0 <= min <= max, not {min} and {max}")
    return low, high


def _as_bound(size: object) -> Size:
    """A `Dim` or a plain `int`. The algebra's caches could not tell 1.0 or True from 1."""
    if isinstance(size, Dim):
        return size
    if not isinstance(size, numbers.Integral):
        raise InvalidTypeError(
            f"minimum and maximum of a dim take an int or a Dim, not {size!r}; for numbers and "
            "tensors, use F.minimum and F.maximum"
        )
    return int(size)


def _spell_sum(terms: Terms) -> str:
    text = ""
    for monomial, factor in terms.items():
        if text:
            text += " - " if factor < 0 else " + "
        elif factor < 0:
            text = "-"
        coefficient = [] if abs(factor) == 1 and monomial else [str(abs(factor))]
        text += "*".join([*coefficient, *map(str, monomial)])
    return text


def _term_order(term: tuple[Monomial, int]) -> tuple[int, Monomial]:
    """Puts the terms of the highest degree first."""
    monomial, _ = term
    return -len(monomial), monomial
