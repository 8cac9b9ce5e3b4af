"""Products by AMX whose terms come in groups, each with scales of its own.

The unit sums a group as integers, and stores those sums for vectors to scale. A load would wait
long for such a store, so the vectors stay two groups behind, and both work at the same time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.amx import BAND, SIDE, Band
from stagec.compiler.codegen.cpu.rows import Matrix
from stagec.ir.dtypes import DType

_LAG = 2
#: A group takes the unit about as long as vectors need for one row of so many steps.
_BREAK_EVEN_STEPS = 256


class Group(NamedTuple):
    """The operands of one group, in words. `add_scaled(row, vector, sums, total)` is a new total.

    Its `row` is where that row of `left` begins. `fetch` asks for weights that are needed later.
    """

    left: Matrix
    right: Matrix
    add_scaled: Callable[[Ptr, int, Val, Val], Val]
    fetch: Callable[[], None]


def fewest_rows(steps: int) -> int | None:
    """From how many rows on the unit is the faster for groups of so many `steps`, if it ever is."""
    rows = _BREAK_EVEN_STEPS // steps
    return rows if rows <= BAND else None


def steps_at_once(steps: int) -> int:
    """How many of a group's `steps` one instruction takes."""
    return next(count for count in range(SIDE, 0, -1) if steps % count == 0)


def add_groups(
    band: Band,
    count: Val,
    steps: int,
    group_at: Callable[[Val], Group],
    product: Matrix,
    vectors: int,
) -> None:
    """Adds `count` groups of `steps` steps to one or two `vectors` of the band's `product`."""
    b, width = count.builder, vectors * SIDE
    waiting = b.stack(DType.int32, _LAG * BAND * width)
    with b.loop(0, count + _LAG) as number:
        sums = Matrix(waiting + number % _LAG * (BAND * width), b.index(width))
        with b.when(number < count):
            left, right, _, fetch = group_at(number)
            fetch()
            band.clear(vectors)
            for step in range(0, steps, band.steps):
                own_rows = Matrix(left.start + step, left.stride)
                band.add(own_rows, right.from_row(b.index(step)), vectors)
        with b.when(number >= _LAG):
            _scale(group_at(number - _LAG), band.count, sums, product, vectors)
        with b.when(number < count):
            band.store(sums, vectors)


def _scale(group: Group, rows: Val, sums: Matrix, product: Matrix, vectors: int) -> None:
    with rows.builder.loop(0, rows, runs=True) as row:
        places = [[x.row(row) + i * SIDE for x in (sums, product)] for i in range(vectors)]
        totals = [
            group.add_scaled(group.left.row(row), vector, own.load(SIDE), total.load(SIDE))
            for vector, (own, total) in enumerate(places)
        ]
        for (_, place), total in zip(places, totals, strict=True):
            place.store(total)
