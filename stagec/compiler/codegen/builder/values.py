"""Typed SSA values, with the operators that let an emitter read like its kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from stagec.errors import InternalError
from stagec.ir.dtypes import DType

if TYPE_CHECKING:
    from stagec.compiler.codegen.builder.builder import Builder, Scope

Operand: TypeAlias = "Val | float"
Combine: TypeAlias = Callable[["Val", "Val"], "Val"]
_Method: TypeAlias = Callable[["Val", Operand], "Val"]

# The `arith` op for floats, for signed integers, and for unsigned integers and bools.
_ARITHMETIC = {
    "+": ("addf", "addi", "addi"),
    "-": ("subf", "subi", "subi"),
    "*": ("mulf", "muli", "muli"),
    "/": ("divf", None, None),
    "//": (None, "divsi", "divui"),
    "%": (None, "remsi", "remui"),
    "&": (None, "andi", "andi"),
    "|": (None, "ori", "ori"),
    "^": (None, "xori", "xori"),
    "<<": (None, "shli", "shli"),
    ">>": (None, "shrsi", "shrui"),
    "min": ("minimumf", "minsi", "minui"),
    "max": ("maximumf", "maxsi", "maxui"),
}
# The predicates of `arith.cmpf` and `arith.cmpi`, in the same order.
_PREDICATES = {
    "==": (1, 0, 0),
    "!=": (13, 1, 1),
    "<": (4, 2, 6),
    "<=": (5, 3, 7),
    ">": (2, 4, 8),
    ">=": (3, 5, 9),
}


def _position_in_tables(dtype: DType) -> int:
    return 0 if dtype.is_float else 1 if dtype.is_signed else 2


def _arithmetic(symbol: str, a: Val, b: Val) -> Val:
    """The op that `symbol` stands for, on two values of one type."""
    name = _ARITHMETIC[symbol][_position_in_tables(a.dtype)]
    if name is None or a.dtype.is_half:
        raise InternalError(f"`{symbol}` is not defined for {a.dtype} in a kernel")
    if not a.dtype.is_float and symbol in ("+", "*"):
        neutral = 1 if symbol == "*" else 0
        if neutral in (a.known, b.known):
            return b if a.known == neutral else a
    return a.builder.pure(f"arith.{name}", [a, b], a.dtype, a.lanes)


def _operator(symbol: str) -> _Method:
    return lambda x, y: _arithmetic(symbol, *x.builder.unify(x, y))


def _reflected(symbol: str) -> _Method:
    return lambda x, y: _arithmetic(symbol, *x.builder.unify(y, x))


def _comparison(symbol: str) -> _Method:
    def compare(x: Val, y: Operand) -> Val:
        a, b = x.builder.unify(x, y)
        name = "arith.cmpf" if a.dtype.is_float else "arith.cmpi"
        predicate = str(_PREDICATES[symbol][_position_in_tables(a.dtype)])
        return x.builder.pure(name, [a, b], DType.bool, a.lanes, predicate=predicate)

    return compare


class Handle:
    """An MLIR value, and the scope that defines it."""

    __slots__ = ("builder", "dtype", "ir", "scope")

    def __init__(self, builder: Builder, ir: Any, scope: Scope, dtype: DType) -> None:
        self.builder, self.ir, self.scope, self.dtype = builder, ir, scope, dtype

    def alike(self, ir: Any, scope: Scope) -> Any:
        """Another MLIR value of this one's type."""
        raise NotImplementedError


class Val(Handle):
    """A number, or a vector of `lanes` numbers.

    Operators take Python numbers too, and spread a scalar over a vector. They are the machine's:
    `//` and `%` round towards zero and need a divisor that is never zero, even where the result
    goes unused. `eq` and `ne` stand for `==` and `!=`. A 16-bit float is only bits in a register:
    `math.conversions` widens it.
    """

    __slots__ = ("known", "lanes", "stored")

    def __init__(self, builder: Builder, ir: Any, scope: Scope, dtype: DType, lanes: int) -> None:
        super().__init__(builder, ir, scope, dtype)
        self.lanes = lanes
        #: The value in every lane, for a constant.
        self.known: float | None = None
        #: The 16-bit float that this value was widened from. Storing it needs no conversion.
        self.stored: Val | None = None

    def alike(self, ir: Any, scope: Scope) -> Val:
        return Val(self.builder, ir, scope, self.dtype, self.lanes)

    @property
    def is_conjunction(self) -> bool:
        """Whether `&` made this value."""
        return getattr(self.ir.owner, "name", None) == "arith.andi"

    def like(self, number: float) -> Val:
        """A constant of this value's type."""
        return self.builder.constant(number, self.dtype, self.lanes)

    def spread(self, lanes: int) -> Val:
        """This value in each of `lanes` lanes."""
        if lanes == self.lanes:
            return self
        if self.lanes != 1:
            raise InternalError(f"vectors of {self.lanes} and {lanes} lanes meet")
        if self.known is not None:
            return self.builder.constant(self.known, self.dtype, lanes)
        return self.builder.pure("vector.broadcast", [self], self.dtype, lanes)

    __add__, __radd__ = _operator("+"), _reflected("+")
    __sub__, __rsub__ = _operator("-"), _reflected("-")
    __mul__, __rmul__ = _operator("*"), _reflected("*")
    __truediv__, __rtruediv__ = _operator("/"), _reflected("/")
    __floordiv__, __mod__ = _operator("//"), _operator("%")
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")
    eq, ne = _comparison("=="), _comparison("!=")

    def __neg__(self) -> Val:
        return self.unary("arith.negf") if self.dtype.is_float else 0 - self

    def __abs__(self) -> Val:
        return self.unary("math.absf") if self.dtype.is_float else (self < 0).select(-self, self)

    def __invert__(self) -> Val:
        return self ^ (-1 if self.dtype.is_signed else self.dtype.highest)

    def __bool__(self) -> bool:
        raise InternalError("a kernel's value is no Python bool; use select() or Builder.when()")

    def minimum(self, other: Operand) -> Val:
        """The smaller value. NaN wins."""
        return _arithmetic("min", *self.builder.unify(self, other))

    def maximum(self, other: Operand) -> Val:
        """The larger value. NaN wins."""
        return _arithmetic("max", *self.builder.unify(self, other))

    def ceil_divide(self, divisor: int) -> Val:
        """This count divided by `divisor`, rounded up."""
        return (self + (divisor - 1)) // divisor

    def round_down(self, power_of_two: int) -> Val:
        """The largest multiple of `power_of_two` that is at most this count."""
        return self & -power_of_two

    def unary(self, name: str) -> Val:
        """An op from this type to itself, such as "math.sqrt"."""
        return self.builder.pure(name, [self], self.dtype, self.lanes)

    def select(self, if_true: Operand, if_false: Operand) -> Val:
        """Chooses by this bool, lane by lane."""
        a, b = self.builder.unify(if_true, if_false, lanes=self.lanes)
        return self.builder.pure("arith.select", [self, a, b], a.dtype, a.lanes)

    def bitcast(self, dtype: DType) -> Val:
        """The same bits as another dtype of the same size."""
        if self.builder.type(dtype) == self.builder.type(self.dtype):
            return Val(self.builder, self.ir, self.scope, dtype, self.lanes)
        return self.builder.pure("arith.bitcast", [self], dtype, self.lanes)

    def to(self, dtype: DType) -> Val:
        """The machine's conversion. A float must fit the integer dtype that it is converted to."""
        source = self.dtype
        if dtype is source:
            return self
        if source.is_half or dtype.is_half:
            raise InternalError("16-bit floats are converted by math.conversions")
        if dtype.is_bool:
            return self.ne(0)
        if source.is_float and dtype.is_float:
            name = "extf" if dtype.bits > source.bits else "truncf"
        elif source.is_float:
            name = "fptosi" if dtype.is_signed else "fptoui"
        elif dtype.is_float:
            name = "sitofp" if source.is_signed else "uitofp"
        elif source.is_bool or dtype.bits > source.bits:
            name = "extsi" if source.is_signed else "extui"
        elif dtype.bits < source.bits:
            name = "trunci"
        else:
            return self.bitcast(dtype)
        return self.builder.pure(f"arith.{name}", [self], dtype, self.lanes)

    def lane(self, position: int) -> Val:
        """One lane, as a scalar."""
        if self.lanes == 1:
            return self
        where = f"array<i64: {position}>"
        return self.builder.pure("vector.extract", [self], self.dtype, 1, static_position=where)

    def shuffle(self, other: Val, positions: list[int]) -> Val:
        """Two or more lanes picked from those of this vector followed by those of `other`."""
        mask = f"array<i64: {', '.join(map(str, positions))}>"
        operands = [self, other]
        return self.builder.pure("vector.shuffle", operands, self.dtype, len(positions), mask=mask)

    def first(self, count: int) -> Val:
        """The first `count` lanes."""
        return self.lane(0) if count == 1 else self.shuffle(self, list(range(count)))

    def halves(self) -> tuple[Val, Val]:
        """The lower and the upper half of the lanes."""
        half = self.lanes // 2
        if half == 1:
            return self.lane(0), self.lane(1)
        lanes = list(range(self.lanes))
        return self.shuffle(self, lanes[:half]), self.shuffle(self, lanes[half:])

    def fold(self, combine: Combine, lanes: int = 1) -> Val:
        """Combines the halves of this vector until only so many `lanes` are left."""
        return self if self.lanes <= lanes else combine(*self.halves()).fold(combine, lanes)

    def any(self) -> Val:
        """Whether this bool holds in some lane."""
        if self.lanes == 1:
            return self
        return self.builder.pure("vector.reduction", [self], self.dtype, 1, kind="#vector.kind<or>")
