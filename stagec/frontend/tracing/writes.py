"""Writes to traced tensors that are no buffers: the tensor comes to stand for another value.

Each scope keeps a journal of them. When a body, a branch or a loop has been traced, the tensors of
enclosing scopes get their earlier values back, and the new ones leave the graph as its results.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from stagec.errors import CaptureError, Location, user_location
from stagec.frontend import functions
from stagec.frontend.state.walk import Policy, State
from stagec.frontend.state.walker import read_state, read_within_budget
from stagec.frontend.tensor import Tensor, not_writable, traced
from stagec.frontend.tracing.capture import Capture, Scope, Write
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import View
from stagec.ir.ops import DynamicSlice
from stagec.runtime.arrays.host import is_array
from stagec.runtime.calling import trees


class Change(NamedTuple):
    """What a scope has made of a tensor: its last value, or else why it has none."""

    value: Value | str
    by_subscript: bool
    location: Location | None

    def apply(self, target: Tensor, scope: Scope) -> None:
        """Changes `target`, which may be a view, likewise. The value is one of `scope`."""
        if isinstance(self.value, str):
            supersede(target, self.value, scope, by_subscript=self.by_subscript)
        else:
            functions.regions.store_whole(target, traced(self.value, scope), self.by_subscript)


def can_assign(base: Tensor, scope: Scope) -> bool:
    """Whether `base` is a value of this capture, and not memory that outlives it."""
    if base._traced_value is None:
        return scope.maker_of(base) is not None
    return not base.is_buffer and not base._is_weight


def assign(base: Tensor, value: Value, scope: Scope, by_subscript: bool) -> None:
    """Lets `base` stand for `value` from now on."""
    if not can_assign(base, scope) or (by_subscript and base._traced_value is None):
        raise not_writable(base)
    _note(base, scope, by_subscript)
    base._become(value, scope)


def supersede(
    target: Tensor,
    reason: str,
    scope: Scope,
    result: Value | None = None,
    by_subscript: bool = False,
) -> None:
    """Makes each later read of `target` and its aliases raise, as they have missed a write."""
    base = target._base
    if not can_assign(base, scope):
        raise CaptureError(reason)
    _note(base, scope, by_subscript)
    base._become(Value(base.type, result.node if result else None), scope.refusing(reason))


def _note(base: Tensor, scope: Scope, by_subscript: bool) -> None:
    if earlier := scope.writes.get(base):
        before, by_subscript = earlier.before, by_subscript or earlier.by_subscript
    else:
        value = base._traced_value
        if value is not None and base._scope.refusal is None:
            scope.check_sees(value, base._scope)
        owner = scope.maker_of(base) if value is None else base._scope
        assert owner is not None
        before = None if owner is scope else (value, owner, base._writes)
    scope.writes[base] = Write(before, by_subscript, user_location())


def change_of(base: Tensor, scope: Scope) -> Change | None:
    """What `scope` has made of `base`, if it has written it."""
    write = scope.writes.get(base)
    if write is None:
        return None
    assert base._traced_value is not None
    return Change(base._scope.refusal or base._traced_value, write.by_subscript, write.location)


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
    if any(other._base is base for other in others) or any(
        _is_part_of(value, base._traced_value) for value in captured
    ):
        raise CaptureError(
            f"{role} is written in place, but its elements are also used under another name, "
            "which would not see the write; pass a copy, Tensor(x), or write x = x + y",
            change.location,
        )


def check_not_overtaken(view: Tensor, parameter: Value, scope: Scope, role: str) -> None:
    """Refuses a read of `parameter`, a copy of `view`, after a write to the view's buffer."""
    base, graph = view._base, scope.graph
    if view.is_buffer or not base.is_buffer or base._traced_value is None:
        return
    _, buffer = scope.captured.get(base._traced_value, (scope, base._traced_value))
    for position, node in enumerate(graph.nodes):
        if any(node.inputs[i] is buffer for i in node.op.written_operands):
            later = [*(x for n in graph.nodes[position + 1 :] for x in n.inputs), *graph.results]
            if any(_is_part_of(value, parameter) for value in later):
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
            for path, x in zip(trees.leaf_paths(tree, name), leaves, strict=True):
                value = x._traced_value if type(x) is Tensor and x._view is None else None
                if value and value.node and x._scope is scope and not x._writes:
                    stored[path] = value.node
    used = _used_nodes(scope.graph) if stored else set()
    for path, node in stored.items():
        if node not in used:
            raise CaptureError(
                f"a tensor is stored in {path}, but the caller would not see that: the function "
                "has a copy of that container; return the tensor",
                node.location,
            )


def check_no_array_is_updated(capture: Capture, roots: Iterable[tuple[str, object]]) -> None:
    """`array += x` has given the name a tensor. That is right only if nothing keeps the array."""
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


_POLICY = Policy(is_guarded=False, budget=100_000)


@contextmanager
def refusing_python_state(cond: object, body: object) -> Iterator[None]:
    """Goes around the tracing of a loop, which must leave what its code reads as it was."""
    before = _read(cond, body)
    positions = before and before.positions()
    yield
    if before is None or (after := _read(cond, body)) is None:
        return
    path = after.key.replaced_since(before.key)
    if path is not None or before.positions() != positions:
        change = f"changes {path}, which it also reads" if path else "draws from a generator"
        raise CaptureError(
            f"the loop {change}, but its Python code runs once and not at each turn; carry that "
            "value in the loop's state, or compute it before the loop"
        )


def _read(cond: object, body: object) -> State | None:
    return read_within_budget([("cond", cond), ("body", body)], _POLICY)
