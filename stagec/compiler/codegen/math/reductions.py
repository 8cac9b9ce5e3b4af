"""The arithmetic of reductions and scans, and the order of a stable sort."""

from __future__ import annotations

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.math import conversions, elementwise
from stagec.compiler.codegen.math.floats import bits_of, either_is_nan
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.ops.reductions import FOLDS, Reducer, identity_of

#: A float32 sum of more terms than this would drift, so it is carried in float64.
MOST_NARROW_STEPS = 32
#: An integer key, then the position that breaks ties and so keeps order.
Entry = tuple[Val, Val]


class Accumulator:
    """How a reducer folds values of one dtype over a number of steps.

    As in NumPy, a sum starts from 0.0. If it `keeps_sign`, as a running total does, it starts from
    -0.0, which changes no other number.
    """

    def __init__(
        self, builder: Builder, reducer: Reducer, dtype: DType, steps: Size, keeps_sign: bool
    ) -> None:
        self.builder, self.reducer, self.result_dtype = builder, reducer, dtype
        drifts = reducer in ("sum", "prod") and dims.bounds(steps)[1] > MOST_NARROW_STEPS
        self.dtype = DType.float64 if dtype.is_float and drifts else dtype.widened
        self.identity = identity_of(reducer, dtype)
        if keeps_sign and reducer == "sum" and dtype.is_float:
            self.identity = -0.0

    def start(self, lanes: int) -> Val:
        return self.builder.constant(self.identity, self.dtype, lanes)

    def add(self, total: Val, x: Val) -> Val:
        """Folds `x` in. If it has more lanes than `total`, its halves meet first."""
        return self.combine(total, x.fold(self.combine, total.lanes).to(self.dtype))

    def combine(self, total: Val, x: Val) -> Val:
        if x.dtype.is_float and self.reducer in ("max", "min"):
            wins = x > total if self.reducer == "max" else x < total
            extreme = bits_of(wins.select(x, total))
            # A float with every bit set is a NaN, and setting bits is cheaper than a blend.
            poison = either_is_nan(total, x).select(extreme.like(extreme.dtype.highest), 0)
            return (extreme | poison).bitcast(x.dtype)
        return elementwise.apply(FOLDS[self.reducer], total, x)

    def finish(self, total: Val) -> Val:
        return conversions.convert(total, self.dtype, self.result_dtype)


def ordered_key(x: Val, dtype: DType = DType.int64) -> Val:
    """A signed integer that orders as `x` does, with both zeros equal and NaN above everything.

    `dtype` is int64, or int32 if `x` is no wider.
    """
    if x.dtype.is_float:
        bits = (x.to(DType.float64 if dtype.bits == 64 else DType.float32) + 0.0).bitcast(dtype)
        key = (bits < 0).select(bits ^ dtype.highest, bits)
        return x.ne(x).select(key.like(dtype.highest), key)
    key = x.to(dtype)
    return key ^ dtype.lowest if x.dtype.highest > dtype.highest else key


def precedes(first: Entry, second: Entry) -> Val:
    return (first[0] < second[0]) | (first[0].eq(second[0]) & (first[1] < second[1]))
