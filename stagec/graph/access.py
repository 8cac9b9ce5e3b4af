"""Checks the graphs and views that users pass, and gives the program and records behind them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from stagec.errors import InvalidTypeError
from stagec.graph.core.conversion import Emission
from stagec.graph.core.program import Program
from stagec.graph.core.store import NodeRecord, Store, ValueRecord
from stagec.graph.errors import FailedPreconditionError, InvalidArgumentError, as_list, as_refusal
from stagec.graph.views import Node, Value
from stagec.ir.scopes import check_scope

if TYPE_CHECKING:
    from stagec.graph.model import ModelGraph


def program_of(graph: ModelGraph, action: str) -> Program:
    """The program of a whole model. Refuses a body, for which `action` is not possible."""
    store = graph._store
    if not store.is_entry:
        raise FailedPreconditionError(
            f"{action} is for a whole model, but {store.name!r} is one of its bodies"
        )
    return store.program


@contextmanager
def editing(graph: ModelGraph, action: str) -> Iterator[Store]:
    """The block of an edit. It is refused unless the graph may change, and undone if it raises."""
    program = graph._program
    with program.guard.changing(action, is_edit=True), program.journal.transaction():
        program.guard.check_not_finalized(action)
        yield graph._store
        _check_late_sizes(graph._store)
        program.drop_unused_snapshots()


def _check_late_sizes(store: Store) -> None:
    if store.size_makers:
        with as_refusal("a size that depends on data would be missing"):
            check_scope(Emission(store, is_deep=False).graph)


def record_of(node: Node) -> NodeRecord:
    """The record of a node of any graph. Refuses a stale view."""
    if not isinstance(node, Node):
        raise InvalidTypeError(f"a Node is needed, not {node!r:.80}")
    return node._record


def node_in(store: Store, node: Node) -> NodeRecord:
    """The record of a node. Refuses a stale view, and one of another graph."""
    record = record_of(node)
    if record.store is not store:
        raise InvalidArgumentError(f"the node {record.name!r} belongs to another graph")
    return record


def value_in(store: Store, value: Value) -> ValueRecord:
    """The record of a value. Refuses a stale view, and one of another graph."""
    if not isinstance(value, Value):
        hint = "; take its output(0)" if isinstance(value, Node) else ""
        raise InvalidTypeError(f"a Value is needed, not {value!r:.80}{hint}")
    record = value._record
    if record.store is not store:
        raise InvalidArgumentError(f"the value {record.name!r} belongs to another graph")
    return record


def values_in(store: Store, values: Iterable[Value] | None, role: str) -> list[ValueRecord]:
    """The record of each of `values`. None stands for no values."""
    return [] if values is None else [value_in(store, v) for v in as_list(values, role, "Values")]
