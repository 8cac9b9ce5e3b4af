"""The checks on the run-time indices of an extension op's kernel.

An access that fails one touches no memory, and the first such failure ends the run once the
kernel is done.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple, TypeAlias

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType

#: Gives the number, among the program's checks, of the one for an axis of this size.
CheckNumbers: TypeAlias = Callable[[Size], int]

_MONOTONIC = "2 : i64"


class Bound(NamedTuple):
    """`position` must lie in an axis of `extent`, whose value in the kernel is `end`."""

    position: Val
    extent: Size
    end: Val

    def holds(self) -> Val:
        return self.position.to(DType.uint64) < self.end.to(DType.uint64)


class Guard(NamedTuple):
    """`status` is two words: 0 or one more than the number of a failed check, and its index."""

    status: Ptr
    numbers: CheckNumbers

    def allows(self, bounds: Sequence[Bound]) -> Val:
        """Whether all of `bounds` hold. One that does not is reported."""
        for bound in bounds:
            with self.status.builder.when(~bound.holds()):
                self._report(bound)
        return all_hold(bounds)

    def _report(self, bound: Bound) -> None:
        """Of several threads that fail at once, only one gets to write its index."""
        b = self.status.builder
        healthy, failed = b.index(0), b.index(self.numbers(bound.extent) + 1)
        orderings = {"success_ordering": _MONOTONIC, "failure_ordering": _MONOTONIC}
        outcome = b.emit(
            "llvm.cmpxchg",
            [self.status, healthy, failed],
            [b.unit.type("!llvm.struct<(i64, i1)>")],
            orderings,
        )
        pair = healthy.alike(outcome.result, b.scope)
        is_first = b.pure("llvm.extractvalue", [pair], DType.bool, 1, position="array<i64: 1>")
        with b.when(is_first):
            self.status[1] = bound.position


def all_hold(bounds: Sequence[Bound]) -> Val:
    return reduce(operator.and_, (bound.holds() for bound in bounds))
