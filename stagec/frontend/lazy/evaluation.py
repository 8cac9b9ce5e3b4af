"""Computes pending values, in segments that are one program each.

A segment's *form* is its ops, their connections and its input types. Programs are kept by form, so
finding one needs no graph. Every computed operand is a parameter, even a scalar, so segments that
differ only in their numbers share a program.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence, Set
from contextlib import suppress
from typing import Any

import numpy as np

from stagec.errors import CaptureError, ExtensionError, OutOfRangeError, ShapeError, index_error
from stagec.frontend.lazy.values import LazyValue, pending_in_order
from stagec.frontend.lazy.varying import with_dims
from stagec.frontend.tables import ProgramTable
from stagec.frontend.tracing.capture import tracing
from stagec.ir import ops
from stagec.ir.graph import Graph
from stagec.ir.op import Op
from stagec.ir.types import HOST, BufferType, DeviceRef, TensorType
from stagec.runtime.arrays.placement import Memory, check_ops_can_run, on_host
from stagec.runtime.function import ArrayFunction
from stagec.support.process import importing, lock_freed_by_fork

#: No program has more ops than this, which bounds the time to compile it.
_MOST_OPS = 1024
#: For values that nobody has asked for yet, a program may store this much more than it reads.
_SPARE_BYTES = 16 << 20
#: Copying fewer bytes than this before a write is quicker than running a program.
_SMALL_COPY = 256 << 10

#: Held while values are computed, so that none is computed twice, or written while it is read.
_lock = lock_freed_by_fork()
_programs: ProgramTable[ArrayFunction] = ProgramTable()


def compute(roots: Sequence[LazyValue]) -> None:
    """Gives each root its array. If that fails, what was not computed stays pending."""
    with _lock, tracing(None):  # A host reference may use tensors, even during a capture.
        for device in dict.fromkeys([root.device or HOST for root in roots]):
            _compute_on(device, [root for root in roots if (root.device or HOST) == device])


def _compute_on(device: DeviceRef, roots: Sequence[LazyValue]) -> None:
    order, wanted = pending_in_order(roots), set(roots)
    unfinished = set(order)
    for start in range(0, len(order), _MOST_OPS):
        segment = order[start : start + _MOST_OPS]
        unfinished.difference_update(segment)
        outputs = _outputs_of(segment, wanted, unfinished)
        try:
            arrays = _run_segment(segment, outputs, device)
        except OutOfRangeError:
            _raise_at_indexing_line(segment)
            raise
        for value, array in zip(outputs, arrays, strict=True):
            value.fill(array if value.device else on_host(array))


def _outputs_of(
    segment: Sequence[LazyValue], wanted: Collection[LazyValue], unfinished: set[LazyValue]
) -> list[LazyValue]:
    """The values to store: those that are needed now, and some of those that may be needed later.

    Of the latter, the newest come first, since a loop's next iteration starts from them. One that
    does not fit the budget is stored the next time that a program computes it.
    """
    inside = set(segment)
    sources = {operand for value in segment for operand in value.operands} - inside
    budget = _SPARE_BYTES + sum(source.nbytes for source in sources)
    outputs, stored_instead = [], set[LazyValue]()
    for value in reversed(segment):
        users = value.users()
        if value in wanted or not unfinished.isdisjoint(users):
            outputs.append(value)
        elif value in stored_instead or _may_be_read_later(users, inside):
            if isinstance(value.op, ops.Broadcast | ops.Iota):  # Cheaper to make than to read.
                stored_instead.update(value.operands)
            elif value.was_discarded or value.nbytes <= budget:
                budget = max(budget - value.nbytes, 0)
                outputs.append(value)
            else:
                value.was_discarded = True
    return outputs[::-1]


def _may_be_read_later(users: list[Any], segment: set[LazyValue]) -> bool:
    """Whether a user lies outside `segment`. A base that only its views reach does not count."""
    if segment.issuperset(users):
        return False
    return any(isinstance(x, LazyValue) or not x._is_hidden for x in users if x not in segment)


def _raise_at_indexing_line(segment: Sequence[LazyValue]) -> None:
    """Raises at the line of the first op with an index out of range, which no program records."""
    for value in segment:
        if value.location is not None and value.array is None:
            check_indices(value, compute_them=True)


def check_indices(value: LazyValue, compute_them: bool = False) -> None:
    """Raises if an index of a pending op is out of range.

    It looks only at indices that are known and on the host, unless it is told to `compute_them`.
    """
    assert isinstance(value.op, ops.Indexed)
    for allowed in value.op.index_ranges(*(operand.type for operand in value.operands)):
        indices = value.operands[allowed.operand]
        if compute_them:
            compute([indices])
        array = indices.array
        if compute_them and array is not None:
            array = on_host(array)
        if not isinstance(array, np.ndarray) or not array.size:
            continue
        extent, span = int(allowed.extent), int(allowed.span)
        for index in (int(array.max()), int(array.min())):
            position = index + extent if index < 0 and not allowed.is_length else index
            if not 0 <= position <= extent - span:
                raise index_error(index, span, extent, allowed.is_length, value.location)


def release(value: LazyValue, owner: object) -> bool:
    """Whether `owner` may write the value's array, since nothing else will read it any more.

    Pending readers are computed for that, unless a copy for `owner` is cheaper.
    """
    with _lock:
        others = [user for user in value.users() if user is not owner]
        readers = [user for user in others if isinstance(user, LazyValue)]
        is_worthwhile = sum(reader.nbytes for reader in readers) < value.nbytes - _SMALL_COPY
        if readers and is_worthwhile and len(readers) == len(others):
            # An error is raised again when its reader is read.
            with suppress(OutOfRangeError, ExtensionError):
                compute(readers)
        return all(user is owner for user in value.users())


def _run_segment(
    segment: Sequence[LazyValue], outputs: Sequence[LazyValue], device: DeviceRef
) -> Sequence[Memory]:
    """The values of `outputs`. Each operand in `segment` is computed, or comes earlier in it."""
    check_ops_can_run(device)
    numbers = {value: number for number, value in enumerate(segment)}
    inputs: list[LazyValue] = []
    form: list[object] = []
    for value in segment:
        form.append(_key_of(value.op))
        for operand in value.operands:
            if operand not in numbers:
                numbers[operand] = len(numbers)
                inputs.append(operand)
            form.append(numbers[operand])
    if varying := {size for value in numbers for size in value.varying}:
        graph, arrays = _graph_of(segment, inputs, outputs), [value.array for value in inputs]
        if (results := _run_with_dims(graph, varying, arrays, device)) is not None:
            return results
    fixed_types = tuple([value.fixed_type for value in inputs])
    key = tuple(form), fixed_types, tuple([numbers[value] for value in outputs]), device
    run = _programs.find(key)
    if run is None:
        run = _compile(key, _graph_of(segment, inputs, outputs), device)
    return run([value.array for value in inputs])


def _graph_of(
    segment: Sequence[LazyValue], inputs: Sequence[LazyValue], outputs: Sequence[LazyValue]
) -> Graph:
    graph = Graph("lazy", [value.type for value in inputs])
    values = dict(zip(inputs, graph.parameters, strict=True))
    for value in segment:
        values[value] = graph.add(value.op, [values[operand] for operand in value.operands]).output
    graph.results = tuple(values[value] for value in outputs)
    return graph


def run_op(
    op: Op, arrays: Sequence[Memory], device: DeviceRef, varying: Set[int] = frozenset()
) -> Sequence[Memory]:
    """The outputs of one op, which may write some of `arrays` in place."""
    check_ops_can_run(device)
    if varying and not op.graphs:
        results = _run_with_dims(_graph_of_op(op, arrays), varying, arrays, device)
        if results is not None:
            return results
    key = _key_of(op), device, *[(array.dtype, array.shape) for array in arrays]
    run = _programs.find(key) or _compile(key, _graph_of_op(op, arrays), device)
    return run(arrays)


def _graph_of_op(op: Op, arrays: Sequence[Memory]) -> Graph:
    graph = Graph(op.name)
    for position, array in enumerate(arrays):
        kind = BufferType if position in op.written_operands else TensorType
        graph.add_parameter(kind(array.dtype, array.shape))
    graph.results = graph.add(op, graph.parameters).outputs
    return graph


def run_graph(graph: Graph, arrays: Sequence[Any], device: DeviceRef) -> Sequence[Memory]:
    """The results of a graph without locations or extension ops."""
    check_ops_can_run(device)
    key = graph.digest, device
    return (_programs.find(key) or _compile(key, graph, device))(arrays)


def _run_with_dims(
    graph: Graph, varying: Set[int], arrays: Sequence[Any], device: DeviceRef
) -> Sequence[Memory] | None:
    """Runs `graph` by a program for all `varying` sizes. None if it needs them to be fixed."""
    if any(isinstance(node.op, ops.Foreign) for node in graph.nodes):
        return None
    try:
        general, carriers = with_dims(graph, varying)
        return run_graph(general, [*arrays, *carriers], device)
    except (ShapeError, CaptureError):  # Only a fixed 1 broadcasts, for example.
        return None


def _key_of(op: Op) -> Hashable:
    return op.identity if isinstance(op, ops.Foreign) else op.key


def _compile(key: Hashable, graph: Graph, device: DeviceRef) -> ArrayFunction:
    """Compiles and keeps a graph. It has no locations, as other lines will share the program."""
    with importing:
        from stagec.compiler.cache.lookup import compile_graph

    with tracing(None):
        run = compile_graph(graph, device)
    # The key does not describe an extension op whose code has changed since it was applied.
    definitions = [node.op.definition for node in graph.nodes if isinstance(node.op, ops.Foreign)]
    is_as_keyed = all(each.digest == each.present_digest() for each in definitions)
    return _programs.add(key, run) if is_as_keyed else run
