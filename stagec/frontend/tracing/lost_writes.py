"""Refuses the changes to a function's own copies that can only have been meant for its caller."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from stagec.errors import CaptureError
from stagec.frontend.state.walk import Policy
from stagec.frontend.state.walker import read_state
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.capture import Capture, Scope
from stagec.ir.graph import Graph, Node
from stagec.runtime.arrays import is_array
from stagec.runtime.calling import trees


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
