"""The arguments of a run: the caller's, and those that an attached cache adds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from stagec.graph.core.store import Store
from stagec.graph.kv_cache.state import State
from stagec.ir.types import DeviceRef
from stagec.runtime.calling.parameters import Parameters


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
