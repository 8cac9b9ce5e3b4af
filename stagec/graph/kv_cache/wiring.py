"""Finds the attention layers that take past keys and values as inputs, and return longer ones.

It goes by structure, not by names: an input is joined with new entries, and that is both an output
and what an attention reads.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stagec.compiler.passes.patterns import operands_of
from stagec.graph.core.program import Program
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import View

_FUSED = (ops.Attention, ops.StreamedAttention)
#: No more values than this lie between a cache and its attention, or between its two matmuls.
_MOST_STEPS = 64


class MaskFamily(enum.Enum):
    """What hides keys from a layer's queries."""

    Unmasked = "unmasked"
    #: The attention op itself is causal, and has no other mask.
    Causal = "causal"
    #: A mask that is computed from positions alone, such as a causal or a sliding one.
    Positional = "positional"
    #: A mask that depends on an input of the graph.
    Input = "input"


@dataclass(frozen=True)
class KVCacheLayerInfo:
    """One layer's cache: the names of its inputs and outputs, and its sizes."""

    layer: int
    past_key: str
    past_value: str
    present_key: str
    present_value: str
    num_heads: Size
    num_kv_heads: Size
    head_dim: Size
    dtype: DType
    mask: MaskFamily


class _Half(NamedTuple):
    """The keys or the values of a layer."""

    past: str
    present: str
    joined: Value


def find_layers(program: Program) -> list[tuple[KVCacheLayerInfo, str | None]]:
    """Each layer in execution order, with the name of the node that weighs its values."""
    store = program.entry
    if sum(node.outputs[0].type.rank >= 3 for node in store.inputs) < 2 or len(store.outputs) < 2:
        return []
    emission = program.emission()
    graph = _without_calls(emission.graph)
    readers = graph.readers()
    pasts = {value: node.name for value, node in zip(graph.parameters, store.inputs, strict=True)}
    uses: dict[tuple[Node, int], _Half] = {}
    for joined, output in zip(graph.results, store.outputs, strict=True):
        match joined.op, joined.operands:
            case ops.Concat(), (past, _) if past in pasts and len(joined.shape) >= 3:
                half = _Half(pasts[past], output.name, joined)
                uses |= dict.fromkeys(_reach(joined, readers)[1], half)
    from_inputs, layers = _computed_from(graph), list[tuple[KVCacheLayerInfo, str | None]]()
    for node in graph.nodes:
        if (node, 1) not in uses:
            continue
        last, masks = _rest_of_attention(node, readers)
        keys, values = uses[node, 1], uses.get((last, 2 if last is node else 1))
        if values is not None and values.past != keys.past:
            family = _family(node, masks, from_inputs)
            layers.append((_info(len(layers), keys, values, node, family), emission.name_of(last)))
    return layers


def _without_calls(entry: Graph) -> Graph:
    """It is only looked at, so the prefixes of weights do not matter."""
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


def _reach(
    start: Value, readers: Mapping[Value, Sequence[Node]]
) -> tuple[list[Value], list[tuple[Node, int]]]:
    """The values that simple steps make of `start`, and where contractions read them."""
    simple = View | ops.Cast | ops.MayRound | ops.Elementwise | ops.Softmax | ops.Reduce
    values, ports = [start], []
    for value in values:
        for node in readers[value]:
            if isinstance(node.op, (ops.MatMul, *_FUSED)):
                ports += [(node, i) for i, operand in enumerate(node.inputs) if operand is value]
            elif isinstance(node.op, simple) and len(values) < _MOST_STEPS:
                values += {node.output}.difference(values)
    return values, ports


def _rest_of_attention(
    first: Node, readers: Mapping[Value, Sequence[Node]]
) -> tuple[Node, list[Value]]:
    """The node that weighs the values, given the one that reads the keys; and the masks between."""
    if isinstance(first.op, _FUSED):
        return first, [value for value in first.inputs[3:] if value.type.size != 1]
    steps, ports = _reach(first.output, readers)
    others = (x for value in steps[1:] for x in value.operands if x not in steps)
    is_weighing = any(isinstance(x.op, ops.Softmax) or operands_of(x, "exp") for x in steps)
    last = next((node for node, port in ports if port == 0 and is_weighing), first)
    return last, [value for value in others if value.type.size != 1]


def _computed_from(graph: Graph) -> set[Value]:
    found = set(graph.parameters)
    for node in graph.nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def _family(attention: Node, masks: Sequence[Value], from_inputs: set[Value]) -> MaskFamily:
    if masks:
        return MaskFamily.Positional if from_inputs.isdisjoint(masks) else MaskFamily.Input
    is_causal = isinstance(attention.op, _FUSED) and attention.op.causal
    return MaskFamily.Causal if is_causal else MaskFamily.Unmasked


def _info(
    number: int, keys: _Half, values: _Half, first: Node, mask: MaskFamily
) -> KVCacheLayerInfo:
    queries, cache = first.inputs[0], values.joined
    names = keys.past, values.past, keys.present, values.present
    heads, kv_heads = _heads(queries), _heads(cache)
    return KVCacheLayerInfo(number, *names, heads, kv_heads, queries.shape[-1], cache.dtype, mask)


def _heads(value: Value) -> Size:
    """The axes between the batch and the last two count heads. One of them may be the time."""
    time = value.op.axis if isinstance(value.op, ops.Concat) else len(value.shape) - 2
    return dims.product(size for axis, size in enumerate(value.shape[:-1]) if axis not in (0, time))
