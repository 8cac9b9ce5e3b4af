"""What an import refuses though MLIR and the type rules accept it, and where errors point."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from stagec.errors import ParseError, StagecError
from stagec.ir import dims
from stagec.ir.graph import Graph, Value
from stagec.ir.limits import MAX_NESTING
from stagec.ir.mlir.locations import NOWHERE, read_location
from stagec.ir.ops import Nested
from stagec.ir.types import BufferType


class _LocatedError(ParseError):
    """An error that already names its op."""


@contextmanager
def blame(operation: Any) -> Iterator[None]:
    """Turns any error about `operation` into a `ParseError` at its location."""
    try:
        yield
    except _LocatedError:
        raise
    except StagecError as error:
        raise _LocatedError(error.message, read_location(operation.location) or NOWHERE) from None


def check_nested(op: Nested, inputs: Sequence[Value]) -> None:
    """Demands distinct buffers, and graphs that do not lie too deep in each other."""
    buffers = [value for value in inputs if isinstance(value.type, BufferType)]
    if len(set(buffers)) != len(buffers):
        raise ParseError(f"a buffer is passed twice to one {op.name}")
    check_depth(1 + max(graph.depth for graph in op.graphs))


def check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ParseError(f"calls, branches and loops nest more than {MAX_NESTING} deep")


def check_dims_are_bound(entry: Graph) -> None:
    """Demands that the arguments can give every dim a value."""
    bound = dims.symbols(*[size for value in entry.parameters for size in value.shape])
    for node in entry.all_nodes():
        inner = [value for callee in node.op.graphs for value in callee.parameters]
        sizes = [size for value in (*node.outputs, *inner) for size in value.shape]
        for name in dims.symbols(*sizes, *node.op.symbolic_sizes):
            if name not in bound:
                message = f"no parameter of {entry.name} mentions dim {name!r}"
                raise _LocatedError(message, node.location or NOWHERE)
