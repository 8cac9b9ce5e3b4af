"""What each part of `ModelGraph` may use."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType

from stagec.errors import InvalidTypeError
from stagec.graph.core.program import Program, drop_unused_snapshots
from stagec.graph.core.store import NodeRecord, Store, ValueRecord
from stagec.graph.errors import FailedPreconditionError, InvalidArgumentError
from stagec.graph.queries.index import Index, index_of
from stagec.graph.views import Node, Value, record_of
from stagec.ir.dims import by_form


class GraphPart:
    """The base of the mixins of `ModelGraph`. It turns users' views into records."""

    _own_store: Store

    def __init_subclass__(cls) -> None:
        """A traced function may call any public method, and each compares dims by form."""
        for name, member in list(vars(cls).items()):
            if isinstance(member, FunctionType) and not name.startswith("_"):
                setattr(cls, name, by_form(member))

    @property
    def _store(self) -> Store:
        store = self._own_store
        if not store.is_live:
            raise InvalidArgumentError(
                f"the body {store.name!r} is no longer part of its model, since a transform "
                "replaced it; take the body from one of its calls again"
            )
        return store

    @property
    def _program(self) -> Program:
        return self._store.program

    @property
    def _index(self) -> Index:
        return index_of(self._store)

    def _node_record(self, node: Node) -> NodeRecord:
        """Refuses a stale view, and one of another graph."""
        record = record_of(node)
        if record.store is not self._store:
            raise InvalidArgumentError(f"the node {record.name!r} belongs to another graph")
        return record

    def _value_record(self, value: Value) -> ValueRecord:
        """Refuses a stale view, and one of another graph."""
        if not isinstance(value, Value):
            hint = "; take its output(0)" if isinstance(value, Node) else ""
            raise InvalidTypeError(f"a Value is needed, not {value!r:.80}{hint}")
        record = value._record
        if record.store is not self._store:
            raise InvalidArgumentError(f"the value {record.name!r} belongs to another graph")
        return record

    def _value_records(self, values: Iterable[Value] | None, role: str) -> list[ValueRecord]:
        if values is not None and not isinstance(values, Iterable):
            raise InvalidTypeError(f"{role} must be a sequence of Values, not {values!r:.80}")
        return [self._value_record(value) for value in (() if values is None else values)]

    def _check_is_entry(self, action: str) -> None:
        if not self._store.is_entry:
            raise FailedPreconditionError(
                f"{action} is for a whole model, but {self._store.name!r} is one of its bodies"
            )

    @contextmanager
    def _editing(self, action: str) -> Iterator[Store]:
        """An edit: it is refused unless the graph may change now, and undone if it raises."""
        program = self._program
        with program.guard.changing(action, is_edit=True), program.journal.transaction():
            program.guard.check_not_finalized(action)
            yield self._store
            drop_unused_snapshots(program)


def program_of(graph: GraphPart, action: str) -> Program:
    """What is behind a whole model, for the packages that build on this one."""
    graph._check_is_entry(action)
    return graph._program
