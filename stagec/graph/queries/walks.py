"""Queries that start at a node and step from record to record, so they cost what they reach."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from stagec.errors import InvalidTypeError
from stagec.graph.access import node_in, record_of
from stagec.graph.core.store import NodeRecord, ValueRecord
from stagec.graph.errors import InvalidArgumentError, as_bound, check_callable, check_member
from stagec.graph.queries.index import EdgeTest, NodeTest, query
from stagec.graph.views import Edge, Node

if TYPE_CHECKING:
    from stagec.graph.model import ModelGraph


class WalkDirection(enum.Enum):
    """Whether a walk goes from a node to its readers, or to its producers."""

    Forward = "forward"
    Backward = "backward"


class VisitAction(enum.Enum):
    """A visitor's answer: go on, go no further from this node, or end the walk."""

    Continue = "continue"
    Prune = "prune"
    Stop = "stop"


Visitor: TypeAlias = Callable[[Node], VisitAction | None]
#: An edge as one of its ends sees it: the other end, the value, and the port that reads it.
_Step: TypeAlias = tuple[NodeRecord, ValueRecord, int]


@query
def walk(
    graph: ModelGraph,
    start: Node,
    *,
    direction: WalkDirection = WalkDirection.Forward,
    max_depth: int | None = None,
    max_nodes: int | None = None,
    stop_at: NodeTest | None = None,
    edge_filter: EdgeTest | None = None,
    skip_shape_lane: bool = False,
) -> list[Node]:
    """`start` and the nodes that it reaches, breadth-first.

    The walk goes no further than `max_depth` edges, or than a node that `stop_at` accepts.
    It raises rather than reach more than `max_nodes`.
    """
    nodes: list[Node] = []
    _walk(graph,
        start, nodes.append, direction, max_depth, max_nodes, stop_at, edge_filter,
        skip_shape_lane,
    )  # fmt: skip
    return nodes


@query
def visit(
    graph: ModelGraph,
    start: Node,
    visitor: Visitor,
    *,
    direction: WalkDirection = WalkDirection.Forward,
    max_depth: int | None = None,
    max_nodes: int | None = None,
    stop_at: NodeTest | None = None,
    edge_filter: EdgeTest | None = None,
    skip_shape_lane: bool = False,
) -> None:
    """Shows `visitor` the nodes of `walk`. It steers with a `VisitAction`; None continues."""
    check_callable(visitor, "visitor", optional=False)
    _walk(
        graph,
        start,
        visitor,
        direction,
        max_depth,
        max_nodes,
        stop_at,
        edge_filter,
        skip_shape_lane,
    )


def ancestors(
    graph: ModelGraph,
    node: Node,
    *,
    max_depth: int | None = None,
    max_nodes: int | None = None,
    stop_at: NodeTest | None = None,
    edge_filter: EdgeTest | None = None,
    skip_shape_lane: bool = False,
) -> list[Node]:
    """The backward `walk` from `node`, without `node`."""
    return graph.walk(
        node,
        direction=WalkDirection.Backward,
        max_depth=max_depth,
        max_nodes=max_nodes,
        stop_at=stop_at,
        edge_filter=edge_filter,
        skip_shape_lane=skip_shape_lane,
    )[1:]


def descendants(
    graph: ModelGraph,
    node: Node,
    *,
    max_depth: int | None = None,
    max_nodes: int | None = None,
    stop_at: NodeTest | None = None,
    edge_filter: EdgeTest | None = None,
    skip_shape_lane: bool = False,
) -> list[Node]:
    """The forward `walk` from `node`, without `node`."""
    return graph.walk(
        node,
        max_depth=max_depth,
        max_nodes=max_nodes,
        stop_at=stop_at,
        edge_filter=edge_filter,
        skip_shape_lane=skip_shape_lane,
    )[1:]


@query
def edges_between(graph: ModelGraph, src: Node, dst: Node) -> list[Edge]:
    """The edges from `src` to `dst`, by their ports. A node of another graph has none."""
    if not all([record_of(src).store is graph._store, record_of(dst).store is graph._store]):
        return []
    source = src._record
    ports = [(value.port, port) for port, value in dst._record.reads() if value.node is source]
    return [Edge(src, src_port, dst, dst_port) for src_port, dst_port in sorted(ports)]


@query
def would_create_cycle(graph: ModelGraph, src: Node, dst: Node) -> bool:
    """Whether `dst` reaches `src`, or is `src`."""
    pending, goal = [node_in(graph._store, src)], node_in(graph._store, dst)
    seen = set()
    while pending:
        node = pending.pop()
        if node is goal:
            return True
        if node.rank > goal.rank and node not in seen:
            seen.add(node)
            pending += [producer for producer, _, _ in _steps_back(node)]
    return False


def _walk(
    graph: ModelGraph,
    start: Node,
    visitor: Visitor,
    direction: WalkDirection,
    max_depth: int | None,
    max_nodes: int | None,
    stop_at: NodeTest | None,
    edge_filter: EdgeTest | None,
    skip_shape_lane: bool,
) -> None:
    check_member(direction, WalkDirection, "direction")
    check_callable(stop_at, "stop_at")
    check_callable(edge_filter, "edge_filter")
    max_depth, max_nodes = as_bound(max_depth, "max_depth"), as_bound(max_nodes, "max_nodes")
    is_forward = direction is WalkDirection.Forward
    steps_from = _steps_ahead if is_forward else _steps_back
    skipped = graph._store.shape_lane if skip_shape_lane else frozenset()
    queue = [(node_in(graph._store, start), 0)]
    seen = {start._record}
    for count, (record, depth) in enumerate(queue):
        if count == max_nodes:
            raise InvalidArgumentError(
                f"the walk from {start.name!r} exceeds its budget, max_nodes={max_nodes}"
            )
        action = visitor(node := Node(record))
        if action is not None and action is not VisitAction.Continue:
            if action is VisitAction.Stop:
                return
            if action is VisitAction.Prune:
                continue
            raise InvalidTypeError(f"a visitor gives a VisitAction or None, not {action!r:.80}")
        if depth == max_depth or (stop_at is not None and stop_at(node)):
            continue
        for other, value, port in steps_from(record):
            if other in seen or value in skipped:
                continue
            if edge_filter is not None:
                src, dst = (node, Node(other)) if is_forward else (Node(other), node)
                if not edge_filter(Edge(src, value.port, dst, port)):
                    continue
            seen.add(other)
            queue.append((other, depth + 1))


def _steps_ahead(node: NodeRecord) -> list[_Step]:
    """In `out_edges()` order."""
    steps = [(reader, value, port) for value in node.outputs for reader, port in value.uses]
    if len(steps) > 1:
        steps.sort(key=lambda step: (step[1].port, step[0].name, step[2]))
    return steps


def _steps_back(node: NodeRecord) -> list[_Step]:
    """In `in_edges()` order."""
    return [
        (value.node, value, port)
        for port, value in enumerate(node.inputs)
        if value is not None and value.node is not None
    ]
