"""Adding, removing and renaming operators and constants."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from stagec.errors import InvalidTypeError
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.capture import tracing
from stagec.frontend.tracing.trace import as_tensor
from stagec.graph.core.records import ValueRecord
from stagec.graph.core.store import Store
from stagec.graph.edits.checks import (
    check_new_name,
    check_not_buffer,
    check_operator,
    check_removable,
    check_unread,
)
from stagec.graph.edits.operators import add_operator
from stagec.graph.errors import InvalidArgumentError
from stagec.graph.opcodes import OpCode
from stagec.graph.part import GraphPart
from stagec.graph.views import Node, Value
from stagec.ir.types import ShapedType


class NodeEdits(GraphPart):
    """The edits of single nodes and constants."""

    def add_constant(self, tensor: object) -> Value:
        """A new constant. Once it has been read, it stays for as long as something reads it.

        A `Tensor` is not copied. Memory that others can write, such as a NumPy array's, is.
        """
        with self._editing("add_constant()") as store:
            return Value(new_constant(store, tensor))

    def add_node(
        self,
        code: OpCode,
        inputs: Iterable[Value | None] | None,
        attributes: Mapping[str, object] | None = None,
    ) -> Node:
        """A new operator, which nothing reads yet. None omits an optional input.

        `attributes` has the keys of `Node.attributes`, and the defaults of the function in `F`.
        """
        if not isinstance(code, OpCode):
            raise InvalidTypeError(f"code must be an OpCode, not {code!r:.80}")
        if not isinstance(inputs, Iterable | None):
            raise InvalidTypeError(f"inputs must be a sequence of Values, not {inputs!r:.80}")
        if not isinstance(attributes, Mapping | None):
            raise InvalidTypeError(f"attributes must be a mapping, not {attributes!r:.80}")
        given = [] if inputs is None else list(inputs)
        with self._editing("add_node()") as store:
            values = [None if value is None else self._value_record(value) for value in given]
            for value in filter(None, values):
                check_not_buffer(value, "which a new node cannot read")
            return Node(add_operator(store, code, values, attributes or {}))

    def remove_node(self, node: Node) -> None:
        """Removes an operator that nothing reads, and the constants that only it read."""
        with self._editing("remove_node()") as store:
            record = self._node_record(node)
            check_operator(record, "remove it with remove_input()")
            check_removable(record)
            for value in record.outputs:
                check_unread(value)
            store.remove(record)

    def rename_node(self, node: Node, name: str) -> None:
        """Renames an operator, which ends its views. Its values keep their names and views."""
        with self._editing("rename_node()") as store:
            record = self._node_record(node)
            check_operator(record, "rename it with rename_input()")
            if name != record.name:
                check_new_name(name, store.nodes, "node")
                store.rename(record, name)


def new_constant(store: Store, data: object) -> ValueRecord:
    """A constant with the present values of a tensor, an array or Python numbers."""
    is_traced = isinstance(data, Tensor) and data._traced_value is not None
    if is_traced or isinstance(data, ShapedType):
        raise InvalidArgumentError(f"a constant needs data, and {data!r} has none")
    with tracing(None):
        frozen = as_tensor(data)._frozen_memory()
    return store.add_constant(store.program.source_of(frozen))
