"""Composite ops that map elements to elements."""

from __future__ import annotations

import math
from typing import Literal

from stagec.ir.op import Composite
from stagec.ir.ops.terms import Term
from stagec.ir.rules import Rules, float_dtype, number_dtype
from stagec.ir.types import TensorType


class Relu(Composite):
    """`max(x, 0)`, which keeps NaN."""

    mnemonic = "relu"

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        number_dtype(x)
        return x

    def decompose(self, x: Term) -> Term:
        return x.like(0).where(x.map("less", 0), x)


class Activation(Composite):
    """A function of one float, rounded to a 16-bit dtype only at its end."""

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        float_dtype(x)
        return x

    def decompose(self, x: Term) -> Term:
        return self.formula(x.widen()).cast(x.dtype)

    def formula(self, x: Term) -> Term:
        raise NotImplementedError


def _times_sigmoid(factor: Term, x: Term) -> Term:
    """`factor / (1 + exp(-x))`, in a form whose exponential cannot overflow."""
    small = (-x.map("abs")).map("exp")
    return (factor * small).where(x.map("less", 0), factor) / (small + 1)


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
    """`x` times the normal distribution function of `x`, exact or in its tanh form."""

    mnemonic = "gelu"
    approximate: Literal["none", "tanh"]

    def formula(self, x: Term) -> Term:
        if self.approximate == "none":
            return x * 0.5 * (x * -math.sqrt(0.5)).map("erfc")
        # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
        slope = -2 * math.sqrt(2 / math.pi)
        return x / ((x * (x * x * (0.044715 * slope) + slope)).map("exp") + 1)
