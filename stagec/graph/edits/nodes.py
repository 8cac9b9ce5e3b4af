"""Adding, removing, renaming and rewiring single operators and constants."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.capture import tracing
from stagec.frontend.tracing.emit import as_tensor
from stagec.graph.access import editing, node_in, value_in
from stagec.graph.core.store import NodeRecord, Store, ValueRecord
from stagec.graph.edits import checks
from stagec.graph.edits.operators import add_operator
from stagec.graph.errors import InvalidArgumentError, as_list, check_type
from stagec.graph.opcodes import OpCode
from stagec.graph.views import Node, Value, value_at
from stagec.ir.types import ShapedType

if TYPE_CHECKING:
    from stagec.graph.model import ModelGraph


def add_constant(graph: ModelGraph, tensor: object) -> Value:
    """Adds a constant, and gives its value. It leaves the graph when it loses its last reader.

    A `Tensor` is not copied. Memory that others can write, such as a NumPy array's, is copied.
    """
    with editing(graph, "add_constant()") as store:
        return Value(new_constant(store, tensor))


def add_node(
    graph: ModelGraph,
    code: OpCode,
    inputs: Iterable[Value | None] | None,
    attributes: Mapping[str, object] | None = None,
) -> Node:
    """Adds an operator that nothing reads yet. None among `inputs` omits an optional operand.

    `attributes` has the keys of `Node.attributes`, and the defaults of the op's function in `F`.
    """
    check_type(code, OpCode, "code", "an OpCode")
    check_type(attributes, Mapping | None, "attributes", "a mapping")
    given = [] if inputs is None else as_list(inputs, "inputs", "Values")
    with editing(graph, "add_node()") as store:
        values = [None if value is None else value_in(store, value) for value in given]
        for value in filter(None, values):
            checks.check_not_buffer(value, "which a new node cannot read")
        return Node(add_operator(store, code, values, attributes or {}))


def remove_node(graph: ModelGraph, node: Node) -> None:
    """Removes an operator that nothing reads, and the constants that only it read."""
    with editing(graph, "remove_node()") as store:
        record = node_in(store, node)
        checks.check_operator(record, "remove it with remove_input()")
        checks.check_removable(record)
        for value in record.outputs:
            checks.check_unread(value)
        store.remove(record)


def rename_node(graph: ModelGraph, node: Node, name: str) -> None:
    """Renames an operator, which makes its views stale. Its values keep their names and views."""
    with editing(graph, "rename_node()") as store:
        record = node_in(store, node)
        checks.check_operator(record, "rename it with rename_input()")
        if name != record.name:
            checks.check_new_name(name, store.nodes, "node")
            store.rename(record, name)


def new_constant(store: Store, data: object) -> ValueRecord:
    """A constant with the present values of a tensor, an array or Python numbers."""
    is_traced = isinstance(data, Tensor) and data._traced_value is not None
    if is_traced or isinstance(data, ShapedType):
        raise InvalidArgumentError(f"a constant needs data, and {data!r} has none")
    with tracing(None):
        frozen = as_tensor(data)._frozen_memory()
    return store.add_constant(store.program.source_of(frozen))


def set_input(graph: ModelGraph, node: Node, port: int, value: Value) -> None:
    """Makes an input port of `node` read `value`.

    The types must agree, and no cycle may arise. If one dynamic dim stands for another, each run
    checks that their sizes are equal.
    """
    with editing(graph, "set_input()") as store:
        _rewire(node_in(store, node), port, value_in(store, value))


def set_constant_input(graph: ModelGraph, node: Node, port: int, tensor: object) -> None:
    """Makes a port read a new constant that holds `tensor`, as `add_constant` makes it."""
    with editing(graph, "set_constant_input()") as store:
        _rewire(node_in(store, node), port, new_constant(store, tensor))


def replace_all_uses_with(graph: ModelGraph, old_value: Value, replacement: Value) -> None:
    """Makes every port and graph output that takes `old_value` take `replacement`.

    The rules of `set_input` hold. The view of `old_value` goes stale, unless it is a graph input.
    Its node stays.
    """
    with editing(graph, "replace_all_uses_with()") as store:
        old, new = value_in(store, old_value), value_in(store, replacement)
        if old is new:
            raise InvalidArgumentError(f"{old.name!r} cannot be replaced by itself")
        checks.move_reads(old, new)


def bypass_node(graph: ModelGraph, node: Node, input_port: int = 0, output_port: int = 0) -> None:
    """Makes the readers of one output of `node` read one of its inputs instead.

    The node is removed if nothing reads its other outputs.
    """
    with editing(graph, "bypass_node()") as store:
        record = node_in(store, node)
        checks.check_operator(record, "it has no input to pass on")
        source = value_at(record, input_port, "input")
        checks.check_removable(record)
        output = value_at(record, output_port, "output")
        if not output.is_read:
            raise InvalidArgumentError(
                f"nothing reads output port {output_port} of the node {record.name!r}"
            )
        checks.move_reads(output, source)
        if not record.is_read:
            store.remove(record)


def _rewire(node: NodeRecord, port: int, value: ValueRecord) -> None:
    checks.check_operator(node, "it has no input ports")
    old, uses = value_at(node, port, "input"), [(node, int(port))]
    checks.check_can_replace(value, old, uses)
    node.store.redirect(uses, value)
