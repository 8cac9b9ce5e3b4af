"""Adding operators by tracing a function, and replacing a part of the graph with them."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from stagec.errors import CaptureError, InvalidTypeError, is_users_frame
from stagec.frontend.tensor import Tensor, not_writable, traced
from stagec.frontend.tracing.callables import check_accepts
from stagec.frontend.tracing.capture import Capture, Scope, tracing
from stagec.graph.access import editing, values_in
from stagec.graph.core.conversion import splice
from stagec.graph.core.order import by_rank
from stagec.graph.core.program import read_only_tensor
from stagec.graph.core.store import NodeRecord, Store, ValueRecord, upstream
from stagec.graph.edits import checks
from stagec.graph.errors import InvalidArgumentError, as_refusal, check_callable
from stagec.graph.views import Value
from stagec.ir import dims
from stagec.ir import graph as ir
from stagec.ir.ops import Constant, Weight
from stagec.ir.weights import declared_weights

if TYPE_CHECKING:
    from stagec.graph.model import ModelGraph


def insert(
    graph: ModelGraph, fn: Callable[..., Any], inputs: Iterable[Value] | None
) -> list[Value]:
    """Traces `fn` on one tensor for each of `inputs`, and gives its results, as yet unread.

    `fn` returns a tensor or a sequence of them. A constant scalar reaches it with its data.
    """
    with editing(graph, "insert()") as store:
        values = values_in(store, inputs, "inputs")
        return [Value(value) for value in record_function(store, fn, values)]


def replace(
    graph: ModelGraph,
    old_outputs: Iterable[Value] | None,
    fn: Callable[..., Any],
    inputs: Iterable[Value] | None,
) -> list[Value]:
    """Inserts `fn`, moves the readers of each of `old_outputs` to a result, and gives the results.

    The operators between `inputs` and `old_outputs` are removed, with whatever only they read. It
    is refused if anything else reads a value between the two.
    """
    with editing(graph, "replace()") as store:
        olds = values_in(store, old_outputs, "old_outputs")
        values = values_in(store, inputs, "inputs")
        _check_old_outputs(olds, values)
        region = _region(olds, values)
        _check_self_contained(region, olds)
        news = record_function(store, fn, values)
        if len(news) != len(olds):
            raise InvalidArgumentError(
                f"fn returns {len(news)} values in place of {len(olds)} old outputs"
            )
        for old, new in zip(olds, news, strict=True):
            checks.move_reads(old, new)
        store.remove_unread(region, spared={value.node for value in values if value.node})
        return [Value(value) for value in news]


def _check_old_outputs(olds: Sequence[ValueRecord], inputs: Sequence[ValueRecord]) -> None:
    if not olds:
        raise InvalidArgumentError("replace() needs at least one old output")
    for position, old in enumerate(olds):
        checks.check_not_buffer(old, "which cannot be replaced")
        if old.node is None or old.is_input:
            kind = "a constant" if old.node is None else "a graph input"
            raise InvalidArgumentError(
                f"the old output {old.name!r} is {kind}; use replace_all_uses_with() for that"
            )
        if old in olds[:position]:
            raise InvalidArgumentError(f"the old output {old.name!r} is listed twice")
        if old in inputs:
            raise InvalidArgumentError(f"the old output {old.name!r} is also one of the inputs")
    for old in olds:
        readers = {node for node, _ in old.uses}
        for value in inputs:
            checks.check_independent(value, readers, old)


def _region(olds: Sequence[ValueRecord], inputs: Sequence[ValueRecord]) -> list[NodeRecord]:
    """The operators that compute `olds` from `inputs`, but for those that an input needs."""
    sources, producers = set(inputs), {value.node for value in inputs}

    def step_back(node: NodeRecord) -> list[NodeRecord | None]:
        return [value.node for _, value in node.reads() if value not in sources]

    # Nothing that runs before the first reader of an input is computed from one.
    ranks = [node.rank for value in inputs for node, _ in value.uses]
    candidates = upstream([old.node for old in olds], min(ranks), step_back) if ranks else ()
    computed: dict[NodeRecord, None] = {}
    for node in sorted(candidates, key=by_rank):
        if any(value in sources or value.node in computed for _, value in node.reads()):
            computed[node] = None
    for old in olds:
        if old.node not in computed and old.node not in producers:
            raise InvalidArgumentError(f"the old output {old.name!r} is not computed from inputs")
    needed = set(upstream(producers, min(map(by_rank, computed)))) if computed else ()
    return [node for node in computed if node not in needed]


def _check_self_contained(region: Sequence[NodeRecord], olds: Sequence[ValueRecord]) -> None:
    inside = set(region)
    for node in region:
        checks.check_removable(node)
        for value in node.outputs:
            if value not in olds and (reader := checks.first_reader(value, inside)):
                raise InvalidArgumentError(
                    f"{value.name!r} would go with the replaced operators, but {reader} reads it; "
                    "list it among the old outputs or the inputs"
                )


class RecordingError(InvalidArgumentError, CaptureError):
    """The function of `insert` or `replace` did something that a graph cannot hold."""


def record_function(
    store: Store, fn: Callable[..., Any], inputs: Sequence[ValueRecord], *, literals: bool = True
) -> list[ValueRecord]:
    """The values that `fn` returns. With `literals`, it gets a constant scalar with its data."""
    check_callable(fn, "fn", optional=False)
    for value in inputs:
        checks.check_not_buffer(value, "which new nodes cannot read")
    check_accepts(fn, inputs, {})
    program = store.program
    sizes = program.sizes() | {str(size.name): size for size in store.late_sizes()}
    capture = Capture(store.name, sizes, program.device, allow_subgraphs=True)
    scope, graph = capture.root, capture.root.graph
    scope.is_conditional = True  # This refuses writes to outer tensors, as a branch does.
    parameters = [graph.add_parameter(value.type) for value in inputs]
    tensors = [
        read_only_tensor(value.source.evaluate())
        if literals and isinstance(value.source, Constant) and not value.type.shape
        else traced(parameter, scope)
        for value, parameter in zip(inputs, parameters, strict=True)
    ]
    graph.results = _trace(fn, tensors, scope)

    snapshots = {
        node: store.add_constant(program.source_of(capture.unnamed_weights[node.op.weight_name]))
        for node in graph.nodes
        if isinstance(node.op, Weight) and node.op.weight_name in capture.unnamed_weights
    }
    results = splice(store, graph, inputs, kept=snapshots)
    with as_refusal("fn declares a weight in two ways"):
        if declared_weights(graph).keys() - capture.unnamed_weights.keys():
            program.weight_types()
    return results


def _trace(fn: Callable[..., Any], tensors: Sequence[Tensor], scope: Scope) -> tuple[ir.Value, ...]:
    """Calls `fn` on `tensors`, which stand for the parameters of `scope`, and gives its results."""
    unchanged = dict(zip(map(id, tensors), scope.graph.parameters, strict=True))
    try:
        with tracing(scope):
            returned = dims.by_value(fn)(*tensors)
            results = returned if isinstance(returned, list | tuple) else [returned]
            if not all(isinstance(x, Tensor) for x in results):
                raise InvalidTypeError(
                    f"fn must return a Tensor or a sequence of them, not {returned!r:.80}"
                )
            for tensor in tensors:
                if write := scope.writes.get(tensor):
                    del unchanged[id(tensor)]
                    if write.by_subscript:
                        raise not_writable(tensor, write.location)
            return tuple([unchanged.get(id(x)) or _computed(x, scope) for x in results])
    except CaptureError as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if is_users_frame(frame):
            raise
        raise RecordingError(
            f"fn may only compute new tensors from its inputs: {error.message}", error.location
        ) from None


def _computed(tensor: Tensor, scope: Scope) -> ir.Value:
    if tensor._traced_value is None:
        raise InvalidArgumentError(
            f"fn returns a {tensor.type} that holds data instead of computing it; "
            "make that a value with add_constant()"
        )
    return tensor._value_in(scope)
