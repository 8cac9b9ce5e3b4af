"""Dominators, the nodes that every path must cross, and what follows from them."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import TYPE_CHECKING

from stagec.graph.errors import InvalidArgumentError
from stagec.graph.queries.index import Index, index_of, query
from stagec.graph.views import Node

if TYPE_CHECKING:
    from stagec.graph.model import ModelGraph


#: Stands for the graph's inputs, or for its outputs, all together. It indexes a list's last entry.
_ROOT = -1


class _DominatorTree:
    """The dominator tree of an acyclic graph: a parent is the common ancestor of the sources.

    Each node also has a skew-binary jump pointer to an ancestor, so a common ancestor is found in
    logarithmic time. networkx's algorithm allows cycles, and is too slow for large graphs.
    """

    def __init__(
        self, order: Iterable[int], sources: Sequence[Sequence[int]], starts: Container[int]
    ) -> None:
        #: The nodes that a start reaches, parents first.
        self.parents: dict[int, int] = {}
        depths = self._depths = [0] * (len(sources) + 1)
        jumps = self._jumps = [_ROOT] * (len(sources) + 1)
        for node in order:
            parent = _ROOT if node in starts else self.common_ancestor(sources[node])
            if parent is not None:
                self.parents[node], depths[node] = parent, depths[parent] + 1
                jump = jumps[parent]
                # Two jumps of one length, and the step to the parent, make the next longer jump.
                first, second = depths[parent] - depths[jump], depths[jump] - depths[jumps[jump]]
                jumps[node] = jumps[jump] if first == second else parent

    def common_ancestor(self, nodes: Iterable[int]) -> int | None:
        """The lowest common ancestor of those nodes that are in the tree, if there are any."""
        found = None
        for node in nodes:
            if node in self.parents:
                found = node if found is None else self._ancestor_of_two(found, node)
        return found

    def subtree(self, top: int) -> set[int]:
        found = {top} & self.parents.keys()
        for node, parent in self.parents.items():
            if parent in found:
                found.add(node)
        return found

    def _ancestor_of_two(self, deep: int, other: int) -> int:
        parents, depths, jumps = self.parents, self._depths, self._jumps
        if depths[deep] < depths[other]:
            deep, other = other, deep
        depth = depths[other]
        while depths[deep] > depth:
            deep = jumps[deep] if depths[jumps[deep]] >= depth else parents[deep]
        while deep != other:
            if jumps[deep] == jumps[other]:
                deep, other = parents[deep], parents[other]
            else:
                deep, other = jumps[deep], jumps[other]
        return deep


@query
def dominators(graph: ModelGraph) -> dict[Node, Node]:
    """For each node, the nearest other one on all its paths from the inputs, or else itself.

    A node that no input reaches has no entry. The keys are in `nodes()` order.
    """
    index = index_of(graph)
    return _as_mapping(index, _dominator_tree(index))


@query
def post_dominators(graph: ModelGraph) -> dict[Node, Node]:
    """For each node, the nearest other one on all its paths to the outputs, or else itself.

    A node that reaches no output has no entry. The keys are in `nodes()` order.
    """
    index = index_of(graph)
    return _as_mapping(index, _post_dominator_tree(index))


@query
def region(graph: ModelGraph, entry: Node, exit: Node) -> list[Node]:
    """The nodes that `entry` dominates and `exit` post-dominates, in `nodes()` order.

    Raises `InvalidArgumentError` unless `entry` dominates `exit`, and `exit` post-dominates
    `entry`.
    """
    index = index_of(graph)
    first, last = index.number_of(entry), index.number_of(exit)
    if first == last:
        return [entry]
    if last not in (below := _dominator_tree(index).subtree(first)):
        raise InvalidArgumentError(
            f"no region: the entry {entry.name!r} does not dominate the exit {exit.name!r}"
        )
    if first not in (above := _post_dominator_tree(index).subtree(last)):
        raise InvalidArgumentError(
            f"no region: the exit {exit.name!r} does not post-dominate the entry {entry.name!r}"
        )
    return index.views(sorted(below & above))


@query
def split_points(graph: ModelGraph) -> list[Node]:
    """The nodes that lie on every path from the inputs to the outputs, first to last."""
    index = index_of(graph)
    tree, points = _dominator_tree(index), []
    node = tree.common_ancestor(_returned(index))
    while node is not None and node != _ROOT:
        points.append(node)
        node = tree.parents[node]
    return index.views(reversed(points))


@query
def merge_point(graph: ModelGraph, nodes: Iterable[Node]) -> Node | None:
    """The first node on every path from `nodes` to the outputs, if there is one."""
    index = index_of(graph)
    numbers = index.some_numbers_of(nodes)
    node = _post_dominator_tree(index).common_ancestor(numbers)
    return None if node is None or node == _ROOT else Node(index.nodes[node])


def _dominator_tree(index: Index) -> _DominatorTree:
    sources = index.predecessors
    return _DominatorTree(range(len(sources)), sources, range(len(index.store.inputs)))


def _post_dominator_tree(index: Index) -> _DominatorTree:
    sources = index.successors
    return _DominatorTree(reversed(range(len(sources))), sources, _returned(index))


def _returned(index: Index) -> set[int]:
    numbers, producers = index.numbers, (o.value.node for o in index.store.outputs)
    return {numbers[node] for node in producers if node is not None}


def _as_mapping(index: Index, tree: _DominatorTree) -> dict[Node, Node]:
    views = index.views()
    pairs = sorted(tree.parents.items())
    return {views[node]: views[node if parent == _ROOT else parent] for node, parent in pairs}
