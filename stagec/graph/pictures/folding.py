"""Which nodes share a box: the calls of one body, and what repeats along with them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence

from stagec.graph.core.records import NodeRecord


def fold(nodes: Sequence[NodeRecord]) -> list[list[NodeRecord]]:
    """The nodes of each box, given those of a graph in execution order."""
    groups = _fold_operators([node for node in nodes if node.op is not None])
    leaders = {node: group[0] for group in groups for node in group if len(group) > 1}
    inputs: dict[Hashable, list[NodeRecord]] = {}
    for node in nodes:
        if node.op is None:
            inputs.setdefault(_input_key(node, leaders), []).append(node)
    return [*inputs.values(), *groups]


def _fold_operators(nodes: Sequence[NodeRecord]) -> list[list[NodeRecord]]:
    """Besides the calls, like operators fold if they follow different nodes of one box."""
    groups: dict[Hashable, list[NodeRecord]] = {}
    leaders: dict[NodeRecord, NodeRecord] = {}
    siblings: Counter[Hashable] = Counter()
    for node in nodes:
        assert node.op is not None
        producers = [v.node for _, v in node.reads() if v.node is not None and v.node in leaders]
        key: Hashable
        if node.op.graphs:
            key = node.code, node.op.graphs
        elif producers:
            anchor = max(producers, key=lambda producer: producer.rank)
            likeness = node.op, node.location, tuple([value.type for value in node.outputs])
            siblings[anchor, likeness] += 1
            key = leaders[anchor], likeness, siblings[anchor, likeness]
        else:
            groups[node] = [node]
            continue
        groups.setdefault(key, []).append(node)
        leaders[node] = groups[key][0]
    return list(groups.values())


def _input_key(node: NodeRecord, leaders: dict[NodeRecord, NodeRecord]) -> Hashable:
    """Inputs fold if each feeds the same port of one node of a box, as the caches of layers do."""
    (value,) = node.outputs
    if len(value.uses) != 1 or value.returns:
        return node
    ((reader, port),) = value.uses
    return (leaders[reader], port, value.type) if reader in leaders else node
