"""Finds the blocks that a graph repeats with other weights, and makes each a shared body.

`sharing` merges equal nodes, `cuts` finds the values that kernels would store anyway, and `pieces`
takes the graph apart at those. `order` lines the pieces up, `repeats` groups the line into blocks,
and `bodies` builds the graph that calls them.
"""

from __future__ import annotations

from stagec.compiler.passes.outline.kinds import may_repeat
from stagec.ir.graph import Module
from stagec.support.forks import importing

__all__ = ["outline"]


def outline(module: Module) -> Module:
    """`module` with its repeated blocks shared, in every graph; `module` itself if it has none.

    A constant that differs between sites becomes one more of the module's snapshots.
    """
    if not any(map(may_repeat, module.entry.reachable())):
        return module
    with importing:
        from stagec.compiler.passes.outline.driver import (
            share_blocks,
        )  # Small programs are spared the import.

    return share_blocks(module)
