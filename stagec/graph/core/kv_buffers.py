"""The buffers of an attached cache, and how much of them is filled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from stagec.frontend.tensor import Tensor
from stagec.graph.core.store import Store
from stagec.graph.errors import FailedPreconditionError
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.types import HOST, DeviceRef, ShapedType
from stagec.runtime.arrays.memory import allocate
from stagec.runtime.calling.parameters import Parameters
from stagec.support.process import lock_freed_by_fork

if TYPE_CHECKING:
    from stagec.graph.kv_cache import KVCacheLayerInfo

_LEAST_CAPACITY = 128


@dataclass(frozen=True)
class Layout:
    """The inputs that an attached cache feeds."""

    layers: Sequence[KVCacheLayerInfo]
    #: The axis of time in each buffer, by the name of its input.
    axes: Mapping[str, int]
    #: The input that holds nothing, and whose shape tells the program the length of the past.
    position: str
    #: The dim for the size of the buffers, and their filled length after a run.
    capacity: str
    length_after: Size
    max_length: int | None

    def feeds(self, name: str) -> bool:
        return name in self.axes or name == self.position


class State:
    """One text for each row of the batch. A run holds `lock`."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.lock = layout, lock_freed_by_fork()
        self.length = 0
        self._buffers: dict[str, Any] = {}

    def scratch(self) -> State:
        """A cache of the same length that holds zeros, for timings that leave this one alone."""
        copy = State(self.layout)
        copy.length = self.length
        return copy

    def position(self, type: ShapedType) -> np.ndarray:
        return np.empty((self.length,) * (type.rank - 1) + (0,), type.dtype.dtype)

    def room_for(self, values: Mapping[str, int]) -> tuple[int, int]:
        """The length after a run with these dims, and the capacity that holds it."""
        length, limit = dims.evaluate(self.layout.length_after, values), self.layout.max_length
        if limit is not None and length > limit:
            raise FailedPreconditionError(
                f"this run would fill the KV cache to {length}, past its max_length of {limit}; "
                "call reset_kv_cache() to start anew"
            )
        held = [x.shape[self.layout.axes[name]] for name, x in self._buffers.items()]
        return length, limit or max(*held[:1], _LEAST_CAPACITY, 1 << (length - 1).bit_length())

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
    state, nodes, given = store.program.kv_cache, store.fed_inputs, list(shapes)
    if state is not None:
        nodes = (*nodes, store.nodes[state.layout.position])
        given.append(state.position(nodes[-1].outputs[0].type).shape)
    parameters = Parameters([n.outputs[0].type for n in nodes], [n.name for n in nodes])
    values, length = parameters.solve_shapes(given), 0
    if state is not None:
        length, values[state.layout.capacity] = state.room_for(values)
    return values, length


def with_state(
    store: Store, state: State, inputs: Sequence[Any], device: DeviceRef
) -> tuple[list[Any], int]:
    """An argument for each input of the program, and the length of the cache after the run."""
    values, length = solve_dims(store, [getattr(x, "shape", ()) for x in inputs])
    given, arguments = iter(inputs), []
    for node in store.inputs:
        type = node.outputs[0].type
        if node.name == state.layout.position:
            arguments.append(state.position(type))
        elif node.name in state.layout.axes:
            arguments.append(state.buffer(node.name, type, values, device.place))
        else:
            arguments.append(next(given))
    return arguments, length
