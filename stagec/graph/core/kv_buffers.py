"""An attached KV cache: what describes its layers, its buffers, and the arguments that it adds."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stagec.frontend.tensor import Tensor
from stagec.graph.core.store import Store, parameters_of
from stagec.graph.errors import FailedPreconditionError
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.types import HOST, DeviceRef, ShapedType
from stagec.runtime.arrays.memory import allocate
from stagec.support.process import lock_freed_by_fork

_LEAST_CAPACITY = 128


class MaskFamily(enum.Enum):
    """What hides keys from a layer's queries."""

    #: Every query sees every key.
    Unmasked = "unmasked"
    #: The attention op itself is causal, and has no other mask.
    Causal = "causal"
    #: A mask that is computed from positions alone, such as a causal or a sliding one.
    Positional = "positional"
    #: A mask that depends on an input of the graph.
    Input = "input"


@dataclass(frozen=True)
class KVCacheLayerInfo:
    """One attention layer that takes past keys and values, and returns longer ones."""

    #: The layer's number, in execution order.
    layer: int
    #: The name of the input with the past keys.
    past_key: str
    #: The name of the input with the past values.
    past_value: str
    #: The name of the output with the lengthened keys.
    present_key: str
    #: The name of the output with the lengthened values.
    present_value: str
    #: The number of query heads.
    num_heads: Size
    #: The number of heads of the keys and values.
    num_kv_heads: Size
    #: The size of one head.
    head_dim: Size
    #: The dtype of the cache.
    dtype: DType
    #: What hides keys from the queries.
    mask: MaskFamily


@dataclass(frozen=True)
class CacheLayout:
    """The inputs that an attached cache feeds."""

    layers: Sequence[KVCacheLayerInfo]
    #: The axis of time in each buffer, by the name of its input.
    axes: Mapping[str, int]
    #: An input without elements, whose shape tells the program the length of the past.
    position: str
    #: The name of the dim that is the buffers' size along the axis of time.
    capacity: str
    #: How many positions are filled after a run.
    length_after: Size
    max_length: int | None

    def feeds(self, name: str) -> bool:
        return name in self.axes or name == self.position


class KVCache:
    """The buffers of an attached cache, and how many positions are filled. A run holds `lock`."""

    def __init__(self, layout: CacheLayout, length: int = 0) -> None:
        """The first `length` positions hold zeros."""
        self.layout, self.length, self.lock = layout, length, lock_freed_by_fork()
        self._buffers: dict[str, Any] = {}

    def position(self, type: ShapedType) -> np.ndarray:
        """The argument for `layout.position`: no elements, and the length in its shape."""
        return np.empty((self.length,) * (type.rank - 1) + (0,), type.dtype.dtype)

    def room_for(self, values: Mapping[str, int]) -> tuple[int, int]:
        """The length after a run with these dims, and the capacity that holds it."""
        length, limit = dims.evaluate(self.layout.length_after, values), self.layout.max_length
        if limit is not None and length > limit:
            raise FailedPreconditionError(
                f"this run would fill the KV cache to {length}, past its max_length of {limit}; "
                "call reset_kv_cache() to start anew"
            )
        capacities = (x.shape[self.layout.axes[name]] for name, x in self._buffers.items())
        power_of_two = 1 << (length - 1).bit_length()
        return length, limit or max(next(capacities, 0), power_of_two, _LEAST_CAPACITY)

    def buffer(
        self, name: str, type: ShapedType, values: Mapping[str, int], device: DeviceRef
    ) -> Any:
        """The buffer for a run with these dims, which has all that has been written so far."""
        axis = self.layout.axes[name]
        shape = tuple(dims.evaluate(size, values) for size in type.shape)
        old = self._buffers.get(name)
        if old is not None and (old.shape, _device_of(old)) == (shape, device):
            return old
        filled = (slice(None),) * axis + (slice(self.length),)
        new = allocate(shape, type.dtype, "the KV cache")
        if old is None:
            new[filled] = 0
        elif self.length:
            past = np.asarray(old)[filled]
            if past.shape != new[filled].shape:
                raise FailedPreconditionError(
                    f"the KV cache holds {list(past.shape)}, but these inputs need "
                    f"{list(new[filled].shape)}; call reset_kv_cache() before another batch"
                )
            new[filled] = past
        self._buffers[name] = new if device == HOST else Tensor(new, device=device)
        return self._buffers[name]


def _device_of(buffer: object) -> DeviceRef:
    return buffer.device.place if isinstance(buffer, Tensor) else HOST


def solve_dims(store: Store, shapes: Sequence[Sequence[int]]) -> tuple[dict[str, int], int]:
    """The dims of a run on inputs of these shapes, and the length of the cache after it."""
    if (cache := store.program.kv_cache) is None:
        return parameters_of(store.fed_inputs).solve_shapes(shapes), 0
    position = store.nodes[cache.layout.position]
    shapes = [*shapes, cache.position(position.outputs[0].type).shape]
    values = parameters_of([*store.fed_inputs, position]).solve_shapes(shapes)
    length, values[cache.layout.capacity] = cache.room_for(values)
    return values, length


def with_cache(
    store: Store, cache: KVCache, inputs: Sequence[Any], device: DeviceRef
) -> tuple[list[Any], int]:
    """An argument for each input that is no seed, and the length of the cache after the run."""
    values, length = solve_dims(store, [getattr(x, "shape", ()) for x in inputs])
    given, arguments = iter(inputs), []
    for node in store.inputs:
        type = node.outputs[0].type
        if node.name == cache.layout.position:
            arguments.append(cache.position(type))
        elif node.name in cache.layout.axes:
            arguments.append(cache.buffer(node.name, type, values, device.place))
        elif node.name not in store.program.seeds:
            arguments.append(next(given))
    return arguments, length
