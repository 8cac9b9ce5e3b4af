"""Names kernels for profiles and dumps, after the ops that the user wrote: `matmul+add+gelu`."""

from __future__ import annotations

from collections.abc import Sequence

from stagec.compiler.passes.accesses import cost_of
from stagec.compiler.passes.patterns import is_contraction
from stagec.ir import ops
from stagec.ir.graph import Node
from stagec.ir.op import Category

_MOST_NAMES = 5


def name_of(node: Node) -> str:
    """What the user knows `node` as, or the op that it is a part of."""
    if isinstance(node.op, ops.RoundGroups):  # It would pass for the matmul that it serves.
        return node.op.name
    if node.origin is not None:
        return node.origin
    match node.op:
        case ops.Foreign():
            return node.op.family
        case ops.Reduce(reducer):
            return reducer
    return node.op.name


def main_node(members: Sequence[Node]) -> Node:
    """The node that takes most of a kernel's time."""
    heavy = (x for x in members if is_contraction(x.op) or x.op.category is Category.REDUCTION)
    return next(heavy, members[-1])


def kernel_name(members: Sequence[Node]) -> str:
    """The names of the ops in order, each once. Of many, only the main and last ones."""
    if isinstance(members[-1].op, ops.Extension):
        return members[-1].op.family
    working = [node for node in members if node.inputs and cost_of(node)]
    main = main_node(working or members)
    if is_contraction(main.op):  # What only feeds it, or its epilogue, would bury its name.
        following = _following(main, members)
        working = [node for node in working if node in following]
    telling = [node for node in working if not _is_slight(node)]
    names = list(dict.fromkeys(map(name_of, telling or working)))
    if len(names) > _MOST_NAMES:
        last = names[2 - _MOST_NAMES :]
        names = [names[0] if name_of(main) in last else name_of(main), "...", *last]
    return "+".join(names) or "copy"


def _following(first: Node, members: Sequence[Node]) -> set[Node]:
    """`first`, and the members that depend on it."""
    found = {first}
    for node in members:
        if any(value.node in found for value in node.inputs):
            found.add(node)
    return found


def _is_slight(node: Node) -> bool:
    """Whether `node` is worth naming only if its kernel does nothing else."""
    return isinstance(node.op, ops.Cast) or all(x.type.size == 1 for x in node.inputs)
