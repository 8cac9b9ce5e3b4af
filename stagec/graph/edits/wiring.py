"""Changing what ports read."""

from __future__ import annotations

from stagec.graph.core.records import NodeRecord, ValueRecord
from stagec.graph.edits.checks import check_operator, check_removable, check_stands_in, move_reads
from stagec.graph.edits.nodes import new_constant
from stagec.graph.errors import InvalidArgumentError
from stagec.graph.part import GraphPart
from stagec.graph.views import Node, Value, value_at


class Wiring(GraphPart):
    """The edits that make readers take other values."""

    def set_input(self, node: Node, port: int, value: Value) -> None:
        """Makes a port read `value` in place of the value of the same type that it reads now."""
        with self._editing("set_input()"):
            _rewire(self._node_record(node), port, self._value_record(value))

    def set_constant_input(self, node: Node, port: int, tensor: object) -> None:
        """Makes a port read a new constant that holds `tensor`, as `add_constant` makes it."""
        with self._editing("set_constant_input()") as store:
            _rewire(self._node_record(node), port, new_constant(store, tensor))

    def replace_all_uses_with(self, old_value: Value, replacement: Value) -> None:
        """Makes every port and graph output that takes `old_value` take `replacement`.

        The view of `old_value` ends, unless it is a graph input. Its node stays.
        """
        with self._editing("replace_all_uses_with()"):
            old, new = self._value_record(old_value), self._value_record(replacement)
            if old is new:
                raise InvalidArgumentError(f"{old.name!r} cannot be replaced by itself")
            move_reads(old, new)

    def bypass_node(self, node: Node, input_port: int = 0, output_port: int = 0) -> None:
        """Gives the readers of an output the value on an input. The node goes once it is unread."""
        with self._editing("bypass_node()") as store:
            record = self._node_record(node)
            check_operator(record, "it has no input to pass on")
            source = value_at(record, input_port, "input")
            check_removable(record)
            output = value_at(record, output_port, "output")
            if not output.is_read:
                raise InvalidArgumentError(
                    f"nothing reads output port {output_port} of the node {record.name!r}"
                )
            move_reads(output, source)
            if not record.is_read:
                store.remove(record)


def _rewire(node: NodeRecord, port: int, value: ValueRecord) -> None:
    check_operator(node, "it has no input ports")
    old, uses = value_at(node, port, "input"), [(node, int(port))]
    check_stands_in(value, old, uses)
    node.store.redirect(uses, value)
