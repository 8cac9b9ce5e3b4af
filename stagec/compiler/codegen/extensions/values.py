"""The values of an extension op's kernel, the arithmetic on them, and elemental rules."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from stagec.compiler.codegen.builder.values import Val as OwnVal
from stagec.compiler.codegen.math import conversions, elementwise
from stagec.errors import InvalidTypeError, InvalidValueError
from stagec.ir import ops
from stagec.ir.dims import Dim
from stagec.ir.dtypes import DType, DTypeLike, as_dtype
from stagec.ir.families import blaming
from stagec.ir.graph import Node
from stagec.ir.ops import FUNCTIONS

if TYPE_CHECKING:
    from stagec.compiler.codegen.builder.builder import Builder

Operand: TypeAlias = "Val | float"
_Operator: TypeAlias = Callable[["Val", Operand], "Val"]

_LANES = (1, 2, 4, 8, 16, 32, 64)


def _operators(function: str) -> tuple[_Operator, _Operator]:
    """The method for an operator, and the one for its reflection."""
    return (
        lambda x, y: compute(x._own.builder, function, x, y),
        lambda x, y: compute(x._own.builder, function, y, x),
    )


class Val:
    """A number, or a vector of numbers, that a kernel computes when it runs.

    The operators `+ - * / // % **`, `& | ^ ~ << >>`, `== != < <= > >=`, negation and `abs` mean
    what they do on tensors. They take values of one dtype, and Python numbers that it can hold.
    Nothing is promoted, but a scalar is spread where it meets a vector. A value is no Python bool.
    """

    __slots__ = ("_own",)
    __array_ufunc__ = None

    def __init__(self, own: OwnVal) -> None:
        self._own = own

    @property
    def dtype(self) -> DType:
        """The dtype. A 16-bit float is a float32 here, rounded where it is returned or stored."""
        return self._own.dtype

    @property
    def lanes(self) -> int:
        """How many numbers the value holds: 1 for a scalar."""
        return self._own.lanes

    def spread(self, lanes: int) -> Val:
        """This scalar in each of `lanes` lanes, which is a power of two up to 64."""
        check_lanes(lanes)
        return Val(self._own.spread(lanes))

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("remainder")
    __pow__, __rpow__ = _operators("pow")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __xor__, __rxor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__ = _operators("bitwise_right_shift")
    __lt__, __gt__ = _operators("less")
    __le__, __ge__ = _operators("less_equal")

    def __eq__(self, other: Operand) -> Val:  # type: ignore[override]
        return compute(self._own.builder, "equal", self, other)

    def __ne__(self, other: Operand) -> Val:  # type: ignore[override]
        return compute(self._own.builder, "not_equal", self, other)

    def __neg__(self) -> Val:
        return compute(self._own.builder, "negative", self)

    def __abs__(self) -> Val:
        return compute(self._own.builder, "abs", self)

    def __invert__(self) -> Val:
        return compute(self._own.builder, "bitwise_invert", self)

    def __bool__(self) -> bool:
        raise InvalidTypeError("a kernel's value is no Python bool; use where() or when()")

    def __repr__(self) -> str:
        return f"<Val: {describe(self)}>"


class MathBuilder:
    """Computes with the values of a kernel. An elemental rule gets one as its first argument.

    Each elementwise op of the `stage` dialect is a method, and emits the same code as it does for
    `F`: `b.exp(x)`, `b.maximum(x, y)`, `b.where(x < 0, 0, x)` and so on.
    """

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def constant(self, number: float, dtype: DTypeLike) -> Val:
        """`number` as a scalar of `dtype`. Operators and functions take plain numbers too."""
        return Val(as_own(self._builder, number, as_dtype(dtype)))

    def cast(self, x: Operand, dtype: DTypeLike) -> Val:
        """`x` converted to `dtype`, as by `F.astype`."""
        (value,) = unify(self._builder, x)
        return Val(conversions.convert(value, value.dtype, as_dtype(dtype)))

    def fma(self, a: Operand, b: Operand, c: Operand) -> Val:
        """`a * b + c`, rounded once where the target has the instruction."""
        return Val(self._builder.fma(*unify(self._builder, a, b, c)))

    def __getattr__(self, name: str) -> Callable[..., Val]:
        if name not in FUNCTIONS:
            raise AttributeError(f"{type(self).__name__} has no function {name!r}")
        return partial(compute, self._builder, name)


def apply_elemental(
    b: Builder, node: Node, op: ops.ExtensionMap, operands: Sequence[OwnVal]
) -> OwnVal:
    """The op's output for one element, or one vector, of each operand."""
    lanes, dtype = max(x.lanes for x in operands), op.dtypes[op.output]
    with blaming(op.family, "elemental", node.location):
        b.checks_operands = True
        values = [Val(x.spread(lanes)) for x in operands]
        outputs = op.definition.op.elemental(MathBuilder(b), *values)
        if not isinstance(outputs, list | tuple):
            raise InvalidTypeError(f"it must return a list of values, not {describe(outputs)}")
        if len(outputs) != len(op.dtypes):
            raise InvalidValueError(
                f"it returned {len(outputs)} outputs, but declares {len(op.dtypes)}"
            )
        result = as_own(b, outputs[op.output], dtype)
        if result.dtype is not dtype.widened:
            raise InvalidTypeError(
                f"output {op.output} is {result.dtype}, but {dtype} was inferred; cast it"
            )
        return conversions.round_to(result.spread(lanes), dtype)


def compute(builder: Builder, function: str, *operands: Operand) -> Val:
    """One of the dialect's elementwise ops."""
    facts = FUNCTIONS[function]
    if len(operands) != facts.arity:
        raise InvalidTypeError(f"{function} takes {facts.arity} operands, not {len(operands)}")
    conditions = [as_condition(builder, operands[0])] if function == "where" else []
    values = unify(builder, *operands[len(conditions) :])
    if values[0].dtype not in facts.dtypes:
        raise InvalidTypeError(f"{function} is not defined for {values[0].dtype}")
    return Val(elementwise.apply(function, *conditions, *values))


def unify(builder: Builder, *operands: Operand) -> list[OwnVal]:
    """`operands` as values of one type. Numbers alone are bool, int64 or float32, as in `F`."""
    dtype = next((x.dtype for x in operands if isinstance(x, Val)), None)
    if dtype is None:
        is_bool = all(isinstance(x, bool | np.bool_) for x in operands)
        is_integer = all(isinstance(x, numbers.Integral) for x in operands)
        dtype = DType.bool if is_bool else DType.int64 if is_integer else DType.float32
    return builder.unify(*[as_own(builder, x, dtype) for x in operands])


def as_own(builder: Builder, operand: Any, dtype: DType) -> OwnVal:
    """What is behind a `Val`, or a number as a constant of `dtype`, which must hold it."""
    if isinstance(operand, Val):
        builder.check_operands([operand._own])
        return operand._own
    number = operand.item() if isinstance(operand, np.generic) else operand
    if not isinstance(number, int | float):
        advice = "; make a value of it with index()" if isinstance(number, Dim) else ""
        raise InvalidTypeError(f"a value or a number is needed, not {describe(number)}{advice}")
    if not dtype.is_float:
        if isinstance(number, float) and not number.is_integer():
            raise InvalidTypeError(f"{number} is no {dtype}; cast the value to a float first")
        if not dtype.lowest <= number <= dtype.highest:
            raise InvalidValueError(f"{number} is out of range for {dtype}")
    return builder.constant(number, dtype.widened)


def as_condition(builder: Builder, value: object) -> OwnVal:
    if not (value.dtype.is_bool if isinstance(value, Val) else isinstance(value, bool | np.bool_)):
        raise InvalidTypeError(f"a condition is a bool value, not {describe(value)}")
    return as_own(builder, value, DType.bool)


def check_lanes(lanes: int) -> None:
    if type(lanes) is not int or lanes not in _LANES:
        raise InvalidValueError(f"a vector has a power of two of lanes up to 64, not {lanes!r}")


def describe(value: object) -> str:
    """What an error says about something that should be a value of a kernel."""
    if not isinstance(value, Val):
        return f"a {type(value).__name__}"
    return f"{value.dtype}" if value.lanes == 1 else f"{value.lanes} lanes of {value.dtype}"
