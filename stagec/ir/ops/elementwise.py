"""Ops that map elements to elements. Their operands broadcast, and are never promoted."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from stagec.errors import InvalidTypeError, InvalidValueError
from stagec.ir.dtypes import Array, DType, as_dtype, convert
from stagec.ir.op import Batching, Category, Op, Pointwise
from stagec.ir.rules import Rules, same_dtype
from stagec.ir.types import TensorType

FLOATS = frozenset(dtype for dtype in DType if dtype.is_float)
INTEGERS = frozenset(dtype for dtype in DType if dtype.is_integer)
NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | {DType.bool}
ALL = frozenset(DType)


class Function(NamedTuple):
    """The facts of one elementwise function."""

    arity: int
    #: The dtypes of the operands that it is defined for.
    dtypes: frozenset[DType]
    #: The function in NumPy.
    meaning: Callable[..., Any]
    #: Roughly, the vector instructions that it takes.
    cost: int = 1
    #: Whether it gives bools, and not the dtype of its operands.
    is_predicate: bool = False


def _integer_power(base: Array, exponent: Array) -> Any:
    """A negative exponent gives the exact power rounded towards zero, and 0 for a base of 0."""
    negative = exponent < 0
    power = np.power(base, np.where(negative, exponent & 1, exponent))
    return np.where(negative & (np.abs(base) != 1), 0, power)


def _power(base: Array, exponent: Array) -> Any:
    return _integer_power(base, exponent) if base.dtype.kind in "iu" else np.power(base, exponent)


def _through_float64(function: Callable[[float], float]) -> Callable[[Array], Any]:
    return np.vectorize(function, otypes=[np.float64])


_TRANSCENDENTAL: dict[str, Callable[..., Any]] = {
    "exp": np.exp, "expm1": np.expm1,
    "log": np.log, "log1p": np.log1p, "log2": np.log2, "log10": np.log10,
    "sin": np.sin, "cos": np.cos, "tan": np.tan,
    "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan,
    "sinh": np.sinh, "cosh": np.cosh, "tanh": np.tanh,
    "asinh": np.arcsinh, "acosh": np.arccosh, "atanh": np.arctanh,
    "erf": _through_float64(math.erf), "erfc": _through_float64(math.erfc),
    "normal_cdf": _through_float64(lambda x: math.erfc(-x / math.sqrt(2)) / 2),
}  # fmt: skip

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")

FUNCTIONS: dict[str, Function] = {
    "add": Function(2, NUMBERS, np.add),
    "subtract": Function(2, NUMBERS, np.subtract),
    "multiply": Function(2, NUMBERS, np.multiply),
    "divide": Function(2, FLOATS, np.divide, cost=4),
    "floor_divide": Function(2, NUMBERS, np.floor_divide, cost=40),
    "remainder": Function(2, NUMBERS, np.remainder, cost=40),
    "pow": Function(2, NUMBERS, _power, cost=80),
    "maximum": Function(2, ALL, np.maximum),
    "minimum": Function(2, ALL, np.minimum),
    "negative": Function(1, NUMBERS, np.negative),
    "abs": Function(1, NUMBERS, np.abs),
    "sign": Function(1, NUMBERS, np.sign),
    "floor": Function(1, FLOATS, np.floor),
    "ceil": Function(1, FLOATS, np.ceil),
    "trunc": Function(1, FLOATS, np.trunc),
    "round": Function(1, FLOATS, np.rint),
    "sqrt": Function(1, FLOATS, np.sqrt, cost=6),
    "rsqrt": Function(1, FLOATS, lambda x: 1 / np.sqrt(x), cost=10),
    **{name: Function(1, FLOATS, meaning, cost=20) for name, meaning in _TRANSCENDENTAL.items()},
    "atan2": Function(2, FLOATS, np.arctan2, cost=40),
    "hypot": Function(2, FLOATS, np.hypot, cost=20),
    "logaddexp": Function(2, FLOATS, np.logaddexp, cost=40),
    "copysign": Function(2, FLOATS, np.copysign),
    "nextafter": Function(2, FLOATS, np.nextafter, cost=8),
    "bitwise_and": Function(2, BITS, np.bitwise_and),
    "bitwise_or": Function(2, BITS, np.bitwise_or),
    "bitwise_xor": Function(2, BITS, np.bitwise_xor),
    "bitwise_invert": Function(1, BITS, np.invert),
    "bitwise_left_shift": Function(2, INTEGERS, np.left_shift),
    "bitwise_right_shift": Function(2, INTEGERS, np.right_shift),
    **{name: Function(2, ALL, getattr(np, name), is_predicate=True) for name in _COMPARISONS},
    "isnan": Function(1, FLOATS, np.isnan, is_predicate=True),
    "isinf": Function(1, FLOATS, np.isinf, is_predicate=True),
    "isfinite": Function(1, FLOATS, np.isfinite, is_predicate=True),
    "signbit": Function(1, FLOATS, np.signbit, is_predicate=True),
    "where": Function(3, ALL, np.where),
}


class Elementwise(Pointwise):
    """One of `FUNCTIONS`, which mean what they do in the Array API standard.

    The operands broadcast together and have one dtype, except for the bool condition of `where`. In
    the dialect each `function` is an op of its own, such as `stage.add`.
    """

    promotes = True
    function: str

    @property
    def name(self) -> str:
        return self.function

    @property
    def facts(self) -> Function:
        return FUNCTIONS[self.function]

    @property
    def cost(self) -> int:
        return self.facts.cost

    def infer(self, rules: Rules, *operands: TensorType) -> TensorType:
        if self.function not in FUNCTIONS:
            raise InvalidValueError("there is no such elementwise function")
        if len(operands) != self.facts.arity:
            raise InvalidTypeError(f"{self.facts.arity} operands are needed, not {len(operands)}")
        values = operands
        if self.function == "where":
            if not operands[0].dtype.is_bool:
                raise InvalidTypeError(f"the condition must be bool, not {operands[0].dtype}")
            values = operands[1:]
        dtype = same_dtype(*values)
        if dtype not in self.facts.dtypes:
            raise InvalidTypeError(f"it is not defined for {dtype}")
        shape = rules.broadcast(*(operand.shape for operand in operands))
        return TensorType(DType.bool if self.facts.is_predicate else dtype, shape)

    def evaluate(self, *operands: Array) -> Array:
        dtype = as_dtype(operands[-1].dtype)
        if dtype.is_half and self.function != "nextafter":
            operands = tuple(x if x.dtype == bool else x.astype(np.float32) for x in operands)
        with np.errstate(all="ignore"):
            result = np.asarray(self.facts.meaning(*operands))
            return result if self.facts.is_predicate else result.astype(dtype.dtype)


class Cast(Op):
    """`x` converted to `dtype`.

    Integers wrap, and floats round to the nearest. From a float to an integer, the fraction is
    dropped, values out of range saturate, and NaN gives 0.
    """

    mnemonic = "cast"
    category = Category.LAYOUT
    batching = Batching.ELEMENTWISE
    dtype: DType

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        return TensorType(self.dtype, x.shape)

    def evaluate(self, x: Array) -> Array:
        target = self.dtype
        with np.errstate(all="ignore"):
            if not (target.is_integer and as_dtype(x.dtype).is_float):
                return convert(x, target)
            wide = np.nan_to_num(x.astype(np.float64))
            too_high = wide >= float(target.highest)
            fitting = np.where(too_high, 0, np.maximum(wide, target.lowest)).astype(target.dtype)
            return np.where(too_high, target.dtype.type(target.highest), fitting)
