"""Leaves out the last keys of a block if a mask hides them from a whole band of queries.

That covers causal masks and padding, whether they replace the scores or are added to them. The
results stay the same to the bit. A key is left out only if even the largest product that it could
have gives a score so far below the row's maximum that its weight is zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.contractions import Scoring
from stagec.compiler.codegen.common.sizes import Span
from stagec.compiler.codegen.cpu.attention.products import Products, first_keys
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes
from stagec.compiler.codegen.math.floats import is_finite
from stagec.compiler.passes.patterns import scalar_of
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Value

#: With no more keys than this, the search would take longer than the products that it saves.
_FEW_KEYS = 64
#: A score below this is likely to come from a mask.
_HIDDEN = -1000
#: No factor up to this makes a finite bound overflow unnoticed.
_MODEST = 2.0**20


def larger(x: Val, y: Val) -> Val:
    """A maximum that passes over a NaN `x`."""
    return (x > y).select(x, y)


def _keeps_order(step: ops.ScoreStep, others: list[Value]) -> bool:
    """Whether a larger score never gives a smaller one."""
    match step.op.function, step.position:
        case ("add" | "where" | "tanh", _) | ("subtract", 0):
            return True
        case ("multiply", _) | ("divide", 0):
            return 1 / _MODEST <= (scalar_of(others[0]) or 0) <= _MODEST
    return False


class Limits(NamedTuple):
    """What is known about a block of keys."""

    #: Whether a search for hidden keys may pay.
    is_masked: Val
    #: No product of a query and a key is larger than this. It is NaN if one may be anything.
    product: Val
    has_finite_values: Val


@dataclass(frozen=True)
class Trimming:
    """The search for hidden keys in one task."""

    kernel: Kernel
    scoring: Scoring
    products: Products
    keeps_order: bool

    @staticmethod
    def of(kernel: Kernel, scoring: Scoring, products: Products) -> Trimming | None:
        """None if the steps have no mask, or if nothing follows from it."""
        steps = scoring.steps
        has_mask = any(x.shape and x.shape[-1] != 1 for _, others in steps for x in others)
        if not has_mask or dims.bounds(scoring.key_count)[1] <= _FEW_KEYS:
            return None
        keeps_order = all(_keeps_order(*step) for step in steps)
        # Any steps before a last `where` are of no account for the keys that it hides.
        is_decided_last = steps[-1][0].op.function == "where"
        decides_nothing = not keeps_order and not is_decided_last
        return None if decides_nothing else Trimming(kernel, scoring, products, keeps_order)

    def limits(self, first_query: Size, keys: Span) -> Limits:
        """A block counts as masked if its last key is hidden from the task's first query."""
        b, dtype = self.kernel.builder, self.scoring.dtype
        last_key = self.kernel.bind(keys.stop - 1, keys.extent)
        is_masked = self.scoring.adjust(b.constant(0, dtype), first_query, last_key) < _HIDDEN
        unknown = b.constant(math.nan, dtype)
        squares, values = b.choose(
            is_masked, lambda: self.products.squares(keys), lambda: [unknown, unknown]
        )
        # A product is at most half of the squares of its factors, which leaves room for rounding.
        product = is_finite(squares).select(squares, unknown) if self.keeps_order else unknown
        return Limits(is_masked, product, is_finite(values))

    def score(
        self, band: Span, keys: Span, limits: Limits, score: Callable[[Span, Span], Val]
    ) -> Val:
        """Has the keys that count scored, and gives their number.

        `score` gives the least maximum of the band. If that turns out so low that hidden keys have
        a weight, as where a finite mask hides all keys from a query, it runs again on all of them.
        """
        kernel, b = self.kernel, self.kernel.builder
        every, nothing = kernel.value(keys.length), b.constant(-math.inf, self.scoring.dtype)
        count, highest = b.choose(
            limits.is_masked,
            lambda: self._search(band, keys, limits.product),
            lambda: [every, nothing],
        )

        def attempt(state: list[Val]) -> list[Val]:
            count, _ = state
            least = score(band, first_keys(kernel, keys, count))
            is_negligible = (highest < least - self.scoring.underflow) | highest.eq(-math.inf)
            is_done = is_negligible | count.eq(every)
            return [is_done.select(count, every), ~is_done]

        return b.repeat([count, b.constant(True, DType.bool)], lambda state: state[1], attempt)[0]

    def _search(self, band: Span, keys: Span, product: Val) -> list[Val]:
        """The number of keys before those that seem hidden, and the highest score of those."""
        kernel, b, width = self.kernel, self.kernel.builder, self.kernel.width
        every, nothing = kernel.value(keys.length), product.like(-math.inf).spread(width)

        def ceiling(query: Size, lanes: Lanes) -> Val:
            """The highest score that a key may have, or infinity unless it is hidden."""
            score = self.scoring.adjust(product.spread(width), query, lanes.position, lanes.mask)
            return lanes.masked((score < _HIDDEN).select(score, math.inf), -math.inf)

        def extend(lanes: Lanes, count: Val) -> Val:
            is_seen = (ceiling(last_query, lanes) >= _HIDDEN).any()
            return is_seen.select(kernel.value(lanes.offset) + width, count)

        # Under the usual masks, a band's last query sees furthest.
        last_query = kernel.bind(band.stop - 1, band.extent)
        count = kernel.accumulate(keys, width, b.index(0), extend).minimum(every)
        start = keys.start + kernel.variable(keys.extent + 1, count.ceil_divide(width)) * width
        rest = first_keys(kernel, keys._replace(start=start), every - count)

        def add_row(number: Val, highest: list[Val]) -> list[Val]:
            def add(lanes: Lanes, highest: Val) -> Val:
                return larger(ceiling(kernel.variable(band.extent, number), lanes), highest)

            return [kernel.accumulate(rest, width, highest[0], add)]

        (lanes,) = b.fold(kernel.value(band.start), kernel.value(band.stop), [nothing], add_row)
        highest = lanes.fold(larger)
        return [(highest < _HIDDEN).select(count, every), highest]
