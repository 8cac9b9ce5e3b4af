"""The refusals that several edits share."""

from __future__ import annotations

from collections.abc import Collection, Container

from stagec.errors import ShapeError
from stagec.graph.core.order import by_rank
from stagec.graph.core.store import NodeRecord, ValueRecord, upstream
from stagec.graph.errors import FailedPreconditionError, InvalidArgumentError, check_type
from stagec.graph.views import dims_of
from stagec.ir.rules import Rules
from stagec.ir.types import ShapedType


def check_new_name(name: str, taken: Container[str], kind: str) -> None:
    check_type(name, str, "a name")
    if not name:
        raise InvalidArgumentError("a name cannot be empty")
    if name in taken:
        raise InvalidArgumentError(f"another {kind} is already named {name!r}")


def check_operator(node: NodeRecord, instead: str) -> None:
    if node.op is None:
        raise InvalidArgumentError(f"{node.name!r} is an Input node; {instead}")


def check_not_buffer(value: ValueRecord, reason: str) -> None:
    if value.is_buffer:
        raise InvalidArgumentError(f"{value.name!r} is a state buffer, {reason}")


def check_removable(node: NodeRecord) -> None:
    """Refuses a node that uses a state buffer, or that a KV cache depends on."""
    for _, value in node.reads():
        if value.is_buffer:
            raise InvalidArgumentError(
                f"{node.name!r} reads the state buffer {value.name!r}, so it cannot be taken out"
            )
    for layer in node.store.cache_layers:
        if layer.attention is node:
            raise InvalidArgumentError(
                f"{node.name!r} is the attention of the KV cache layer {layer.name!r}"
            )


def first_reader(value: ValueRecord, ignored: Container[NodeRecord] = ()) -> str | None:
    """What reads `value` first, in words. The graph's outputs come after its nodes."""
    for node, _ in value.ordered_uses():
        if node not in ignored:
            return f"the node {node.name!r}"
    if value.returns:
        name = next(output.name for output in value.store.outputs if output.value is value)
        return f"the graph output {name!r}"
    return None


def check_unread(value: ValueRecord) -> None:
    if reader := first_reader(value):
        raise FailedPreconditionError(
            f"{value.name!r} is still read by {reader}; rewire or remove that first"
        )


def check_can_replace(
    new: ValueRecord, old: ValueRecord, uses: Collection[tuple[NodeRecord, int]]
) -> None:
    """Refuses a value that these ports cannot read in place of `old`.

    One dynamic dim may stand for another. A run then checks that their sizes are equal.
    """
    check_not_buffer(old, "whose reads cannot be rewired")
    check_not_buffer(new, f"whose type cannot stand in for the tensor {old.name!r}")
    wanted = {old.type, *(node.input_types[port] or old.type for node, port in uses)}
    is_alike = (new.type.dtype, dims_of(new.type)) == (old.type.dtype, dims_of(old.type))
    if not is_alike or not all(_may_be_equal(new.type, type) for type in wanted):
        raise InvalidArgumentError(
            f"type mismatch: {new.name!r} is {new.type}, but {old.name!r} is {old.type}"
        )
    check_independent(new, {node for node, _ in uses}, old)


def _may_be_equal(first: ShapedType, second: ShapedType) -> bool:
    try:
        Rules().same_shape(first.shape, second.shape, "")
    except ShapeError:
        return False
    return True


def check_independent(new: ValueRecord, readers: set[NodeRecord], old: ValueRecord) -> None:
    """Refuses a value that cannot be computed before the `readers` of `old`."""
    needed = upstream([new.node], min(map(by_rank, readers))) if readers else ()
    if cyclic := [node.name for node in needed if node in readers]:
        raise InvalidArgumentError(
            f"{new.name!r} is computed from or after {min(cyclic)!r}, which reads {old.name!r}, "
            "so this would make a cycle"
        )


def move_reads(old: ValueRecord, new: ValueRecord) -> None:
    """Makes all that reads or returns `old` take `new` instead, or refuses."""
    store = old.store
    check_can_replace(new, old, old.uses)
    returning = [output for output in store.outputs if output.value is old] if old.returns else []
    for output in returning:
        if new.node is None:
            raise InvalidArgumentError(
                f"the graph output {output.name!r} cannot return the constant {new.name!r} directly"
            )
        if not _may_be_equal(new.type, output.type):
            raise InvalidArgumentError(
                f"type mismatch: {new.name!r} is {new.type}, but {output.name!r} is {output.type}"
            )
    store.redirect_all(old, new)
    if old.node is None and old.is_live:
        store.remove_constant(old)
    elif not old.is_input:
        store.end_views(old)
