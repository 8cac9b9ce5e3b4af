"""Numbers a program's launches and fallible steps, as the host code of either target meets them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache

from stagec.compiler.schedule.work import describe_work
from stagec.ir import ops
from stagec.ir.dims import Size
from stagec.ir.graph import Graph, Node
from stagec.runtime.program import Fallible, IndexCheck, Launch, SizeCheck


class Ledger:
    """What becomes `Linkage.checks` and `Linkage.launches`. Each `add` gives the new number."""

    def __init__(self, checks: Iterable[Fallible] = (), launches: Iterable[Launch] = ()) -> None:
        self.checks, self.launches = list(checks), list(launches)
        self.work_of = cache(describe_work)

    def add_launch(self, caller: Graph, site: Node, kernel: Graph) -> int:
        self.launches.append(
            self.work_of(kernel)._replace(body=caller.name, location=site.location)
        )
        return len(self.launches) - 1

    def add_check(self, check: Fallible) -> int:
        self.checks.append(check)
        return len(self.checks) - 1

    def add_size_check(self, node: Node, op: ops.CheckSizes) -> int:
        return self.add_check(SizeCheck(op.check, node.location))

    def axis_checks(self, site: Node) -> Callable[[Size], int]:
        """Numbers the checks that the kernel at `site` makes itself, one for each size of axis."""
        return cache(lambda size: self.add_check(IndexCheck(size, 1, True, True, site.location)))

    def add_index_check(self, node: Node, op: ops.CheckIndices) -> int:
        is_signed = node.inputs[0].dtype.is_signed
        return self.add_check(
            IndexCheck(op.extent, op.span, op.is_length, is_signed, node.location)
        )
