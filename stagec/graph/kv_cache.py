"""Finds the past and present keys and values of a decoder, and turns them into buffers.

A layer is found by structure, not by names: an input is concatenated with new entries, and the
result is both an output and what an attention reads.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from stagec.compiler.passes.patterns import operands_of
from stagec.graph.access import editing, program_of
from stagec.graph.core.kv_buffers import CacheLayout, KVCache, KVCacheLayerInfo, MaskFamily
from stagec.graph.core.names import free_name
from stagec.graph.core.program import Program
from stagec.graph.core.store import CacheLayer, NodeRecord, Store, ValueRecord, parameters_of
from stagec.graph.edits.bodies import inline
from stagec.graph.edits.checks import first_reader
from stagec.graph.errors import FailedPreconditionError, as_refusal, checked_int
from stagec.ir import dims, ops
from stagec.ir.dims import Dim, Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.indices import replace_axis
from stagec.ir.op import Op, View
from stagec.ir.types import BufferType, TensorType

if TYPE_CHECKING:
    from stagec.graph.model import ModelGraph


_FUSED = (ops.Attention, ops.StreamedAttention)
#: No more values than this lie between a cache and its attention, or between its two matmuls.
_MOST_STEPS = 64


def kv_cache_info(graph: ModelGraph) -> list[KVCacheLayerInfo]:
    """The attention layers that take past keys and values as inputs and return them lengthened.

    They are found by structure, not by names, and come in execution order. In a model that was
    loaded from ONNX, edits that would undo this wiring are refused.
    """
    program = program_of(graph, "kv_cache_info()")
    if program.kv_cache is not None:
        return list(program.kv_cache.layout.layers)
    return [layer for layer, _ in _find_layers(program)]


def attach_kv_cache(graph: ModelGraph, max_length: int | None = None) -> None:
    """Makes the graph keep its keys and values in buffers, to which each run appends in place.

    Call it before `finalize`. The past inputs and the present outputs leave the graph's lists.
    Masks and positions are still the caller's to give. A run that fails adds nothing.

    The buffers hold `max_length` positions; without it, they double as needed. Raises
    `FailedPreconditionError` if `kv_cache_info` finds no layer.
    """
    program_of(graph, "attach_kv_cache()")
    limit = None if max_length is None else checked_int(max_length, "max_length", 1)
    with editing(graph, "attach_kv_cache()") as store:
        if store.program.kv_cache is not None:
            raise FailedPreconditionError("the graph has a KV cache already")
        if not (layers := protect_layers(store)):
            raise FailedPreconditionError(
                "no attention of the graph takes past keys and values and returns longer ones"
            )
        with as_refusal("the KV cache cannot be attached"):
            layout = _attach(store, layers, limit)
        store.journal.set(store.program, "kv_cache", KVCache(layout))


def reset_kv_cache(graph: ModelGraph, length: int = 0) -> None:
    """Forgets all but the first `length` positions. An empty cache takes any batch size."""
    cache = attached_cache(graph)
    with cache.lock:
        cache.length = checked_int(length, "length", 0, cache.length)


def attached_cache(graph: ModelGraph) -> KVCache:
    if graph._program.kv_cache is None:
        raise FailedPreconditionError("the graph has no KV cache; call attach_kv_cache() first")
    return graph._program.kv_cache


def protect_layers(store: Store) -> list[KVCacheLayerInfo]:
    """Makes edits refuse to undo the cache wiring that the graph has now, and gives its layers."""
    found = _find_layers(store.program)
    layers = tuple(
        CacheLayer(
            f"layer {info.layer}",
            store.nodes.get(attention or ""),
            (info.past_key, info.past_value),
            (info.present_key, info.present_value),
        )
        for info, attention in found
    )
    store.journal.set(store, "cache_layers", layers)
    return [info for info, _ in found]


class _CachedTensor(NamedTuple):
    """The keys or the values of a layer."""

    past: str
    present: str
    joined: Value


def _find_layers(program: Program) -> list[tuple[KVCacheLayerInfo, str | None]]:
    """Each layer in execution order, with the name of the node that weighs its values."""
    store = program.entry
    possible_pasts = sum(node.outputs[0].type.rank >= 3 for node in store.inputs)
    if possible_pasts < 2 or len(store.outputs) < 2:
        return []
    emission = program.emission()
    graph = _without_calls(emission.graph)
    readers = graph.readers()
    pasts = {value: node.name for value, node in zip(graph.parameters, store.inputs, strict=True)}
    uses: dict[tuple[Node, int], _CachedTensor] = {}
    for joined, output in zip(graph.results, store.outputs, strict=True):
        match joined.op, joined.operands:
            case ops.Concat(), (past, _) if past in pasts and len(joined.shape) >= 3:
                cached = _CachedTensor(pasts[past], output.name, joined)
                _, ports = _follow(joined, readers)
                uses |= dict.fromkeys(ports, cached)
    from_inputs = set(graph.parameters)
    for node in graph.nodes:
        if not from_inputs.isdisjoint(node.inputs):
            from_inputs.update(node.outputs)
    layers: list[tuple[KVCacheLayerInfo, str | None]] = []
    for node in graph.nodes:
        if (node, 1) not in uses:  # The keys are operand 1, of an attention or of a matmul.
            continue
        last, masks = _rest_of_attention(node, readers)
        values_port = 2 if last is node else 1
        keys, values = uses[node, 1], uses.get((last, values_port))
        if values is not None and values.past != keys.past:
            queries, cache = node.inputs[0], values.joined
            names = keys.past, values.past, keys.present, values.present
            sizes = _heads(queries), _heads(cache), queries.shape[-1]
            mask = _family(node, masks, from_inputs)
            info = KVCacheLayerInfo(len(layers), *names, *sizes, cache.dtype, mask)
            layers.append((info, emission.name_of(last)))
    return layers


def _without_calls(entry: Graph) -> Graph:
    """`entry` with every call inlined. It is only inspected, so weights keep their local names."""
    flat: dict[Graph, Graph] = {}
    for graph in entry.reachable():
        copy = flat[graph] = graph.empty_copy()
        values = dict(zip(graph.parameters, copy.parameters, strict=True))
        for node in graph.nodes:
            inputs = [values[value] for value in node.inputs]
            if isinstance(node.op, ops.Call):
                outputs = copy.inline(flat[node.op.body], inputs)
            else:
                outputs = copy.add(node.op, inputs, node.location).outputs
            values.update(zip(node.outputs, outputs, strict=True))
        copy.results = tuple(values[value] for value in graph.results)
    return flat[entry]


def _follow(
    start: Value, readers: Mapping[Value, Sequence[Node]]
) -> tuple[list[Value], list[tuple[Node, int]]]:
    """The values that simple ops derive from `start`, and the ports of matmuls that read them."""
    simple = View | ops.Cast | ops.MayRound | ops.Elementwise | ops.Softmax | ops.Reduce
    values, ports = [start], []
    for value in itertools.islice(values, _MOST_STEPS):
        for node in readers[value]:
            if isinstance(node.op, (ops.MatMul, *_FUSED)):
                ports += [(node, i) for i, operand in enumerate(node.inputs) if operand is value]
            elif isinstance(node.op, simple) and node.output not in values:
                values.append(node.output)
    return values[:_MOST_STEPS], ports


def _rest_of_attention(
    first: Node, readers: Mapping[Value, Sequence[Node]]
) -> tuple[Node, list[Value]]:
    """The node that weighs the values, given the one that reads the keys; and the masks between."""
    if isinstance(first.op, _FUSED):
        return first, [value for value in first.inputs[3:] if value.type.size != 1]
    steps, ports = _follow(first.output, readers)
    others = (x for value in steps[1:] for x in value.operands if x not in steps)
    has_softmax = any(isinstance(x.op, ops.Softmax) or operands_of(x, "exp") for x in steps)
    last = next((node for node, port in ports if port == 0 and has_softmax), first)
    return last, [value for value in others if value.type.size != 1]


def _family(attention: Node, masks: Sequence[Value], from_inputs: set[Value]) -> MaskFamily:
    if masks:
        return MaskFamily.Positional if from_inputs.isdisjoint(masks) else MaskFamily.Input
    is_causal = isinstance(attention.op, _FUSED) and attention.op.causal
    return MaskFamily.Causal if is_causal else MaskFamily.Unmasked


def _heads(value: Value) -> Size:
    """The number of heads: every axis counts but the batch, the time and the last."""
    time = value.op.axis if isinstance(value.op, ops.Concat) else len(value.shape) - 2
    return dims.product(size for axis, size in enumerate(value.shape[:-1]) if axis not in (0, time))


def _attach(store: Store, layers: list[KVCacheLayerInfo], max_length: int | None) -> CacheLayout:
    presents = {name for layer in store.cache_layers for name in layer.output_names}
    store.set_outputs(output for output in store.outputs if output.name not in presents)
    capacity = Dim(free_name("kv_capacity", store.program.sizes()))
    axes: dict[str, int] = {}
    lengths: dict[Size, Size] = {}  # For each length of a past, the length after a run.
    for name in (name for layer in store.cache_layers for name in layer.input_names):
        past = store.nodes[name].outputs[0]
        join, axis = _concat_of(past)
        axes[name] = axis
        lengths[past.type.shape[axis]] = join.outputs[0].type.shape[axis]
        _write_in_place(join, axis, capacity)
    if any(isinstance(length, int) for length in lengths):
        raise FailedPreconditionError("the model's past has a fixed length, so it cannot grow")
    position = free_name("kv_position", store.nodes)
    store.add_input(position, TensorType(DType.bool, (*lengths, 0)))
    parameters_of(store.inputs)  # Raises if the new inputs leave the size of a dim open.
    length_after = next(iter(lengths.values()))
    return CacheLayout(layers, axes, position, str(capacity), length_after, max_length)


def _concat_of(past: ValueRecord) -> tuple[NodeRecord, int]:
    """The concat that reads `past`, with its axis. A call that hides it is inlined."""
    while calls := [node for node, _ in past.uses if isinstance(node.op, ops.Call)]:
        inline(calls[0])
    past.store.remove_unread([node for node, _ in past.uses])
    joins = [node for node, port in past.uses if isinstance(node.op, ops.Concat) and port == 0]
    if (other := first_reader(past, joins[:1])) or not joins:
        raise FailedPreconditionError(f"the past {past.name!r} is read by {other or 'nothing'}")
    assert isinstance(joins[0].op, ops.Concat)
    return joins[0], joins[0].op.axis


def _write_in_place(join: NodeRecord, axis: int, capacity: Dim) -> None:
    """Replaces `concat(past, new)` by a write behind the past, and a read of both."""
    store, joined = join.store, join.outputs[0]
    past, new = (value for _, value in join.reads())
    assert past.node is not None
    shape, rank = joined.type.shape, joined.type.rank
    store.forget(past.node)
    store.journal.set(store, "inputs", [node for node in store.inputs if node is not past.node])
    type = BufferType(joined.type.dtype, replace_axis(shape, axis, capacity))
    buffer = store.add_input(past.name, type).outputs[0]

    def add(op: Op, *values: ValueRecord) -> tuple[ValueRecord, ...]:
        return store.add_operator(op, values, join.location, join).outputs

    starts, steps = replace_axis((0,) * rank, axis, past.type.shape[axis]), (1,) * rank
    add(ops.BufferStore(starts, steps, ()), buffer, new)
    (filled,) = add(ops.Slice((0,) * rank, shape, steps), *add(ops.BufferLoad(), buffer))
    store.redirect_all(joined, filled)
    store.remove(join)
