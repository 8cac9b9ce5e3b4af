"""Turns the past and present wiring of a decoder into buffers that the graph keeps."""

from __future__ import annotations

from stagec.graph.arguments import checked_int
from stagec.graph.core.names import free_name
from stagec.graph.core.records import CacheLayer, NodeRecord, ValueRecord
from stagec.graph.core.store import Store
from stagec.graph.edits.bodies import inline
from stagec.graph.edits.checks import first_reader
from stagec.graph.edits.interface import parameters_of
from stagec.graph.errors import FailedPreconditionError, as_refusal
from stagec.graph.kv_cache.state import Layout, State
from stagec.graph.kv_cache.wiring import KVCacheLayerInfo, find_layers
from stagec.graph.part import GraphPart
from stagec.ir import ops
from stagec.ir.dims import Dim, Size
from stagec.ir.dtypes import DType
from stagec.ir.indices import replace_axis
from stagec.ir.op import Op
from stagec.ir.types import BufferType, TensorType


class KVCaching(GraphPart):
    """The methods of `ModelGraph` for decoders."""

    def kv_cache_info(self) -> list[KVCacheLayerInfo]:
        """The attention layers that take past keys and values and return longer ones, in order."""
        self._check_is_entry("kv_cache_info()")
        if (state := self._program.kv_cache) is not None:
            return list(state.layout.layers)
        return [layer for layer, _ in find_layers(self._program)]

    def attach_kv_cache(self, max_length: int | None = None) -> None:
        """Makes the graph keep its keys and values, and append to them in place at each run.

        The past inputs and present outputs leave the lists. The buffers hold `max_length`
        positions, or else grow as needed.
        """
        self._check_is_entry("attach_kv_cache()")
        limit = None if max_length is None else checked_int(max_length, "max_length", 1)
        with self._editing("attach_kv_cache()") as store:
            if store.program.kv_cache is not None:
                raise FailedPreconditionError("the graph has a KV cache already")
            if not (layers := protect_layers(store)):
                raise FailedPreconditionError(
                    "no attention of the graph takes past keys and values and returns longer ones"
                )
            with as_refusal("the KV cache cannot be attached"):
                layout = _attach(store, layers, limit)
            store.journal.set(store.program, "kv_cache", State(layout))

    @property
    def kv_cache_length(self) -> int:
        """How many positions the attached cache holds."""
        return self._state().length

    def reset_kv_cache(self, length: int = 0) -> None:
        """Forgets all but the first `length` positions. An empty cache takes any batch size."""
        state = self._state()
        with state.lock:
            state.length = checked_int(length, "length", 0, state.length)

    def _state(self) -> State:
        if self._program.kv_cache is None:
            raise FailedPreconditionError("the graph has no KV cache; call attach_kv_cache() first")
        return self._program.kv_cache


def protect_layers(store: Store) -> list[KVCacheLayerInfo]:
    """Has edits refuse to undo the wiring that the graph has now, and gives that wiring."""
    found = find_layers(store.program)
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


def _attach(store: Store, layers: list[KVCacheLayerInfo], max_length: int | None) -> Layout:
    presents = {name for layer in store.cache_layers for name in layer.output_names}
    store.set_outputs(output for output in store.outputs if output.name not in presents)
    capacity = Dim(free_name("kv_capacity", store.program.sizes()))
    axes, lengths = {}, dict[Size, Size]()
    for name in (name for layer in store.cache_layers for name in layer.input_names):
        past = store.nodes[name].outputs[0]
        join, axes[name] = _joining(past)
        lengths[past.type.shape[axes[name]]] = join.outputs[0].type.shape[axes[name]]
        _write_in_place(join, axes[name], capacity)
    if any(isinstance(length, int) for length in lengths):
        raise FailedPreconditionError("the model's past has a fixed length, so it cannot grow")
    position = free_name("kv_position", store.nodes)
    store.add_input(position, TensorType(DType.bool, (*lengths, 0)))
    parameters_of(store)
    return Layout(layers, axes, position, str(capacity), next(iter(lengths.values())), max_length)


def _joining(past: ValueRecord) -> tuple[NodeRecord, int]:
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
    store, (joined,), (past, new) = join.store, join.outputs, (value for _, value in join.reads())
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
