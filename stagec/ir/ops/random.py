"""Ops that make random numbers. Each element follows from a key and its own position.

They use only integer arithmetic and the float operations that IEEE 754 defines exactly, so they
give the same bits on every target.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from stagec.errors import InvalidTypeError
from stagec.ir import dims
from stagec.ir.dims import Shape
from stagec.ir.dtypes import Array, DType
from stagec.ir.op import Batching, Category, Composite, Pointwise
from stagec.ir.ops.sources import Iota
from stagec.ir.ops.terms import Term
from stagec.ir.rules import Rules, float_dtype, same_dtype
from stagec.ir.types import TensorType

KEY = TensorType(DType.uint32, (2,))
#: The constants of Threefry: what its keys add up to, and how far each round rotates.
_PARITY = 0x1BD11BDA
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def threefry(key0: Any, key1: Any, x0: Any, x1: Any) -> tuple[Any, Any]:
    """The 20 rounds of Threefry-2x32, on any kind of uint32 values that have Python's operators."""
    keys = key0, key1, key0 ^ key1 ^ _PARITY
    x0, x1 = x0 + key0, x1 + key1
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            x0 = x0 + x1
            x1 = ((x1 << distance) | (x1 >> (32 - distance))) ^ x0
        x0, x1 = x0 + keys[group % 3], x1 + (keys[(group + 1) % 3] + group)
    return x0, x1


class Threefry(Pointwise):
    """The 64 bits that the cipher Threefry-2x32 makes of a key and a counter, first word highest.

    The operands are uint32, and broadcast together.
    """

    mnemonic = "threefry"

    @property
    def cost(self) -> int:
        return 60  # Each round adds, rotates and mixes.

    def infer(
        self, rules: Rules, key0: TensorType, key1: TensorType, high: TensorType, low: TensorType
    ) -> TensorType:
        words = key0, key1, high, low
        if same_dtype(*words) is not DType.uint32:
            raise InvalidTypeError(f"the operands must be uint32, not {key0.dtype}")
        return TensorType(DType.uint64, rules.broadcast(*(word.shape for word in words)))

    def evaluate(self, *words: Array) -> Array:
        with np.errstate(over="ignore"):
            first, second = threefry(*words)
        return np.asarray((first.astype(np.uint64) << 32) | second)


def _check_key(key: TensorType) -> None:
    if (key.dtype, key.shape) != (KEY.dtype, KEY.shape):
        raise InvalidTypeError(f"a key is {KEY}, not {key}")


def _encrypted(key: Term, counters: Term, is_wide: bool = True) -> Term:
    """64 bits for each of the int64 `counters`. Unless `is_wide`, they all fit in 32 bits."""
    low = counters.cast(DType.uint32)
    high = (counters >> 32).cast(DType.uint32) if is_wide else low.like(0)
    key0, key1 = (key.part(0, word, 1).reshape() for word in range(2))
    return key0.apply(Threefry(), key1, high, low)


class DeriveKeys(Composite):
    """A new key for each of the int64 `numbers`. Its two words lie along a last axis."""

    mnemonic = "derive_keys"

    def infer(self, rules: Rules, key: TensorType, numbers: TensorType) -> TensorType:
        _check_key(key)
        if numbers.dtype is not DType.int64:
            raise InvalidTypeError(f"the numbers must be int64, not {numbers.dtype}")
        return TensorType(KEY.dtype, (*numbers.shape, 2))

    def decompose(self, key: Term, numbers: Term) -> Term:
        # Each word is encrypted by itself, so that one kernel makes both.
        twice = numbers.reshape(*numbers.shape, 1).broadcast(*numbers.shape, 2)
        both = _encrypted(key, twice)
        return (both >> 32).where(both.positions(-1) < 1, both).cast(KEY.dtype)


class RandomBits(Composite):
    """Random bits of `shape` in the unsigned `dtype`. The counter is the row-major position."""

    mnemonic = "random_bits"
    shape: Shape
    dtype: DType

    def infer(self, rules: Rules, key: TensorType) -> TensorType:
        _check_key(key)
        if self.dtype.kind != "unsigned":
            raise InvalidTypeError(f"bits have an unsigned dtype, not {self.dtype}")
        for size in self.shape:
            rules.at_least(size, 0, "a size is negative")
        return TensorType(self.dtype, self.shape)

    def decompose(self, key: Term) -> Term:
        count = dims.product(self.shape)
        positions = key.make(Iota(count)).reshape(*self.shape)
        both = _encrypted(key, positions, is_wide=dims.bounds(count)[1] > 2**32)
        if self.dtype is DType.uint64:
            return both
        return ((both >> 32).cast(DType.uint32) ^ both.cast(DType.uint32)).cast(self.dtype)


#: For each dtype: a number of square roots, a center, and a polynomial P, constant term first. With
#: s as that root of 1 - x**2, sqrt(2) * erfinv(x) = x * P(s - center). P interpolates at the
#: Chebyshev nodes. Any change to it changes the numbers that a key gives.
_NORMAL_FITS = {
    DType.float32: (4, 0.6875, (
        3.2321067, -6.575759, -0.31168908, -1.7803643, 11.024996, 23.94548, 27.924143,
        -69.16021, -289.31775, -279.49734, 1004.95233, 2299.1558, -1309.1832, -5148.5815,
    )),
    DType.float64: (5, 0.65625, (
        4.96132676857723, -9.46982653647934, -1.201147250909116,
        -9.117072948807388, -7.069387521913834, -20.06958817740537,
        -9.880792486122326, 45.17254990153015, 400.61057486326314,
        1576.3883679337696, 4647.390540342159, 9637.710308113588,
        10137.340000988048, -22469.61165594754, -167941.52720605183,
        -587605.2246283939, -1234189.0140759086, -850079.5348770655,
        -5904185.73008921, -47236026.712819114, 221300267.9246321,
        2052514682.1819465, -4175330016.9968157, -48641869530.33422,
        93628975831.79721, 1005268702186.4834, -1506923350526.346,
        -16389807652895.643, 18079984708788.906, 208368372319382.84,
        -165795680375553.62, -2075114920475847.2, 1084274466214641.9,
        1.5880751942055626e+16, -4491522073816194.0, -9.047673898933142e+16,
        8759626211147566.0, 3.6898207088076915e+17, 8828495471463768.0,
        -1.0168044312204786e+18, -7.914293961966082e+16, 1.6990165524457423e+18,
        1.1583209187658618e+17, -1.304032241956726e+18,
    )),
}  # fmt: skip


class ToNormal(Composite):
    """`sqrt(2) * erfinv(x)`, which is normal if `x` is uniform between -1 and 1.

    `|x|` must be below 1. The relative error is below 1e-6 in float32, and 1e-14 in float64.
    """

    mnemonic = "to_normal"
    category = Category.ELEMENTWISE
    batching = Batching.ELEMENTWISE
    keeps_type = True

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        float_dtype(x)
        return x

    def decompose(self, x: Term) -> Term:
        # Roots take the place of the usual logarithm, whose last bit differs between targets.
        wide = x.widen()
        roots, center, coefficients = _NORMAL_FITS[wide.dtype]
        root = (1 - wide) * (1 + wide)
        for _ in range(roots):
            root = root.map("sqrt")
        z = root - center
        even, odd = (_horner(z * z, coefficients[first::2]) for first in range(2))
        return (wide * (even + z * odd)).cast(x.dtype)


def _horner(x: Term, coefficients: Sequence[float]) -> Term:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total
