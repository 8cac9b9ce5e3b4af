"""Carries the writes of an inner function out to its caller, and refuses those that would be lost.

Each scope keeps a journal of its writes to tensors that are no buffers. When a body, a branch or a
loop has been traced, the tensors of enclosing scopes get their earlier values back, and the new
values leave the graph as further results.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from stagec.errors import CaptureError, Location
from stagec.frontend.functions.regions import store_whole
from stagec.frontend.state.walk import Policy
from stagec.frontend.state.walker import read_state, read_within_budget
from stagec.frontend.tensor import Tensor, traced
from stagec.frontend.tracing.capture import Capture, Scope
from stagec.frontend.tracing.emit import invalidate
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import View
from stagec.ir.ops import DynamicSlice
from stagec.runtime.arrays.host import is_array
from stagec.runtime.calling import trees


class Change(NamedTuple):
    """The outcome of a scope's writes to one tensor."""

    #: Its last value, or else the reason why it has missed a write and has none.
    value: Value | str
    by_subscript: bool
    location: Location | None

    def apply(self, target: Tensor, scope: Scope) -> None:
        """Makes this change to `target`, which may be a view. The value must be one of `scope`."""
        if isinstance(self.value, str):
            invalidate(target, self.value, scope, by_subscript=self.by_subscript)
        else:
            store_whole(target, traced(self.value, scope), self.by_subscript)


def change_of(base: Tensor, scope: Scope) -> Change | None:
    """How `scope` has changed `base`, if it has written it."""
    write = scope.writes.get(base)
    if write is None:
        return None
    assert base._traced_value is not None
    return Change(base._scope.why_invalid or base._traced_value, write.by_subscript, write.location)


def undo_outer_writes(scope: Scope) -> dict[Tensor, Change]:
    """Gives the tensors of enclosing scopes their values back, and says what they had become."""
    changes = {}
    for base, write in scope.writes.items():
        if write.before is not None and (change := change_of(base, scope)):
            changes[base] = change
            base._traced_value, base._scope, base._writes = write.before
    return changes


def check_unaliased(
    target: Tensor, others: Iterable[Tensor], scopes: Sequence[Scope], role: str, change: Change
) -> None:
    """Refuses a write to a copy of `target`, if the scopes also reach it in another way."""
    base = target._base
    captured = (value for scope in scopes for value in scope.captured)
    is_passed_twice = any(other._base is base for other in others)
    if is_passed_twice or any(_is_part_of(value, base._traced_value) for value in captured):
        raise CaptureError(
            f"{role} is written in place, but its elements are also used under another name, "
            "which would not see the write; pass a copy, Tensor(x), or write x = x + y",
            change.location,
        )


def check_not_stale(view: Tensor, parameter: Value, scope: Scope, role: str) -> None:
    """Refuses a read of `parameter`, a copy of `view`, after a write to the view's buffer."""
    base, graph = view._base, scope.graph
    if view.is_buffer or not base.is_buffer or base._traced_value is None:
        return
    _, buffer = scope.captured.get(base._traced_value, (scope, base._traced_value))
    for position, node in enumerate(graph.nodes):
        if any(node.inputs[i] is buffer for i in node.op.written_operands):
            read_later = [value for later in graph.nodes[position + 1 :] for value in later.inputs]
            if any(_is_part_of(value, parameter) for value in (*read_later, *graph.results)):
                raise CaptureError(
                    f"{role} is a view of a buffer, and would not see this write to the buffer; "
                    "subscript the buffer where it is read, or pass a copy, Tensor(x)",
                    node.location,
                )
            return


def _is_part_of(value: Value, whole: Value | None) -> bool:
    while value is not whole and isinstance(value.op, View | DynamicSlice):
        value = value.operands[0]
    return value is whole


def check_no_write_is_lost(arguments: Mapping[Tensor, str], scope: Scope) -> None:
    """Refuses a write to an argument by subscript, or one whose result nothing uses."""
    writes = {x: write for x, write in scope.writes.items() if x in arguments}
    used = _used_nodes(scope.graph) if writes else set()
    for tensor, write in writes.items():
        last = tensor._traced_value
        if write.by_subscript or (last and last.node and last.node not in used):
            raise CaptureError(
                f"argument {arguments[tensor]} is written, but the caller would not see that: only "
                "a buffer can be written; stage it as a BufferType, or return a new tensor",
                write.location,
            )


def check_no_entry_is_lost(arguments: Mapping[str, object], scope: Scope) -> None:
    """Refuses a tensor that was computed only to be left in a container among the arguments."""
    stored = {}
    for name, argument in arguments.items():
        if trees.kind_of(argument) is not None:
            tree, leaves = trees.flatten(argument, is_array, wrappers=2)
            for path, leaf in zip(trees.leaf_paths(tree, name), leaves, strict=True):
                if node := _node_that_made(leaf, scope):
                    stored[path] = node
    used = _used_nodes(scope.graph) if stored else set()
    for path, node in stored.items():
        if node not in used:
            raise CaptureError(
                f"a tensor is stored in {path}, but the caller would not see that: the function "
                "has a copy of that container; return the tensor",
                node.location,
            )


def _node_that_made(leaf: object, scope: Scope) -> Node | None:
    """The node of `scope` that gave `leaf`, unless that is a view or has been written."""
    if type(leaf) is not Tensor or leaf._traced_value is None or leaf._view is not None:
        return None
    return leaf._traced_value.node if leaf._scope is scope and not leaf._writes else None


def check_no_array_is_updated(capture: Capture, roots: Iterable[tuple[str, object]]) -> None:
    """Refuses `array += x` with a traced `x`, if the `roots` lead to that NumPy array.

    Such a statement only binds the name to a tensor, which is right if nothing keeps the array.
    """
    updates, capture.unwritten_arrays = capture.unwritten_arrays, []
    if not updates:
        return
    for path, kept in read_state(roots, Policy(is_guarded=False)).arrays:
        for array, location in updates:
            if isinstance(kept, np.ndarray) and np.may_share_memory(array, kept):
                raise CaptureError(
                    f"{path} is a NumPy array from outside the capture, which a traced tensor "
                    "cannot be written into; pass it as an argument, or write x = x + y",
                    location,
                )


def _used_nodes(graph: Graph) -> set[Node | None]:
    """The nodes that a result or a write to a buffer depends on."""
    used = {value.node for value in graph.results}
    for node in reversed(graph.nodes):
        if node in used or node.op.written_operands:
            used.update([node, *(value.node for value in node.inputs)])
    return used


@contextmanager
def refusing_changed_state(cond: object, body: object) -> Iterator[None]:
    """Refuses a loop whose code changes what it reads, while it is traced in this block."""
    roots, policy = [("cond", cond), ("body", body)], Policy(is_guarded=False, budget=100_000)
    before = read_within_budget(roots, policy)
    positions = before and before.positions()
    yield
    if before is None or (after := read_within_budget(roots, policy)) is None:
        return
    path = after.key.replaced_since(before.key)
    if path is not None or before.positions() != positions:
        change = f"changes {path}, which it also reads" if path else "draws from a generator"
        raise CaptureError(
            f"the loop {change}, but its Python code runs once and not at each turn; carry that "
            "value in the loop's state, or compute it before the loop"
        )
