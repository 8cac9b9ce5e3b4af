"""Finds the arithmetic on shapes and indices."""

from __future__ import annotations

from stagec.graph.core.records import ValueRecord
from stagec.graph.core.store import Store
from stagec.ir import ops


def mark_shape_lane(store: Store) -> None:
    """Marks the integers and bools that come from sizes and positions, and from no data."""
    lane: set[ValueRecord] = set()
    for node in store.order:
        reads = [value for _, value in node.reads() if not isinstance(value.source, ops.Constant)]
        is_derived = reads and lane.issuperset(reads) and not isinstance(node.op, ops.Nested)
        if is_derived or isinstance(node.op, ops.DimValue | ops.Iota):
            lane.update(value for value in node.outputs if not value.type.dtype.is_float)
    if lane != store.shape_lane:
        store.journal.set(store, "shape_lane", frozenset(lane))
