"""Composite ops that map elements to elements."""

from __future__ import annotations

import math
from typing import Literal

from stagec.ir.op import Batching, Category, Composite
from stagec.ir.ops.terms import Term
from stagec.ir.rules import Rules, float_dtype, number_dtype
from stagec.ir.types import TensorType


class Relu(Composite):
    """`max(x, 0)`, which keeps NaN."""

    mnemonic = "relu"
    category = Category.ELEMENTWISE
    batching = Batching.ELEMENTWISE
    keeps_type = True

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        number_dtype(x)
        return x

    def decompose(self, x: Term) -> Term:
        return x.like(0).where(x < 0, x)


class Activation(Composite):
    """A function of one float `x`, which a subclass gives as its `formula`.

    A 16-bit `x` is widened first, so the result is rounded only once.
    """

    category = Category.ELEMENTWISE
    batching = Batching.ELEMENTWISE
    keeps_type = True
    promotes = True

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        float_dtype(x)
        return x

    def decompose(self, x: Term) -> Term:
        return self.formula(x.widen()).cast(x.dtype)

    def formula(self, x: Term) -> Term:
        raise NotImplementedError


def _times_sigmoid(factor: Term, x: Term) -> Term:
    """`factor / (1 + exp(-x))`, in a form whose exponential cannot overflow."""
    small = (-abs(x)).map("exp")
    return (factor * small).where(x < 0, factor) / (small + 1)


class LeakyRelu(Activation):
    """`x * negative_slope` where `x` is negative, and otherwise `x`."""

    mnemonic = "leaky_relu"
    negative_slope: float = 0.01

    def formula(self, x: Term) -> Term:
        return (x * self.negative_slope).where(x < 0, x)


class Sigmoid(Activation):
    """`1 / (1 + exp(-x))`."""

    mnemonic = "sigmoid"

    def formula(self, x: Term) -> Term:
        return _times_sigmoid(x.like(1), x)


class Silu(Activation):
    """`x * sigmoid(x)`."""

    mnemonic = "silu"

    def formula(self, x: Term) -> Term:
        return _times_sigmoid(x, x)


class Gelu(Activation):
    """`x` times the normal distribution function of `x`.

    `approximate` is "none" for the exact function, or "tanh" for its approximation by tanh.
    """

    mnemonic = "gelu"
    approximate: Literal["none", "tanh"] = "none"

    def formula(self, x: Term) -> Term:
        if self.approximate == "none":
            return x * x.map("normal_cdf")
        # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
        slope = -2 * math.sqrt(2 / math.pi)
        exponent = x * (x * x * (0.044715 * slope) + slope)
        return x / (exponent.map("exp") + 1)


class MayRound(Activation):
    """The float `x`, which a target may round to float16 if its matmuls gain by it. A GPU does."""

    mnemonic = "may_round"
    promotes = False

    def decompose(self, x: Term) -> Term:
        return x
