"""Changing the inputs and outputs of a graph."""

from __future__ import annotations

from typing import TYPE_CHECKING

from stagec.errors import ShapeError
from stagec.graph.access import editing, program_of, value_in
from stagec.graph.core.names import free_name
from stagec.graph.core.store import NodeRecord, Output, Store, parameters_of
from stagec.graph.edits.bodies import add_site_outputs, remove_site_outputs
from stagec.graph.edits.checks import check_new_name, check_not_buffer, check_unread
from stagec.graph.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    as_refusal,
    check_type,
)
from stagec.graph.settings import known_size
from stagec.graph.views import DYNAMIC, Node, TensorSpec, Value
from stagec.ir import dims
from stagec.ir.dims import Dim, Size
from stagec.ir.types import TensorType, as_size

if TYPE_CHECKING:
    from stagec.graph.model import ModelGraph


def add_input(graph: ModelGraph, spec: TensorSpec) -> Node:
    """Adds a last input. Dynamic dims of one name have one size, in every input."""
    check_type(spec, TensorSpec, "spec")
    program_of(graph, "add_input()")
    with editing(graph, "add_input()") as store:
        check_new_name(spec.name, store.nodes, "node")
        with as_refusal(f"the input {spec.name!r} cannot be added"):
            shape = _shape(spec, store)
            node = store.add_input(spec.name, TensorType(spec.dtype, shape))
            if any(isinstance(size, Dim) and not size.name for size in shape):
                # A derived size, such as `2 * n`, may leave the size of a dim open.
                parameters_of(store.inputs)
        return Node(node)


def remove_input(graph: ModelGraph, name: str) -> None:
    """Removes an input that nothing reads, unless it alone gives the size of a dim in use."""
    program_of(graph, "remove_input()")
    with editing(graph, "remove_input()") as store:
        node = unprotected_input(store, name)
        check_unread(node.outputs[0])
        store.remove(node)
        type = node.outputs[0].type
        try:
            if not type.is_static and parameters_of(store.inputs).unknown_dims(*type.shape):
                store.program.staged()  # Raises if an operator still needs the dim.
        except ShapeError as error:
            raise FailedPreconditionError(
                f"the input {name!r} tells a dim that the graph needs: {error.message}"
            ) from None


def rename_input(graph: ModelGraph, name: str, new_name: str) -> None:
    """Renames an input with its node and its value, which makes their views stale."""
    with editing(graph, "rename_input()") as store:
        node = unprotected_input(store, name)
        if new_name != name:
            check_new_name(new_name, store.nodes, "node")
            store.rename(node, new_name)
            store.journal.set(node.outputs[0], "name", new_name)
            store.end_views(node.outputs[0])


def add_output(graph: ModelGraph, value: Value, name: str) -> None:
    """Makes `value` a new last output. In a body, every call gains an output port."""
    with editing(graph, "add_output()") as store:
        record = value_in(store, value)
        check_new_name(name, store.outputs_by_name, "output")
        check_not_buffer(record, "which a graph output never returns directly")
        if record.node is None:
            raise InvalidArgumentError(
                f"{record.name!r} is a constant, which a graph output never returns directly"
            )
        end = len(store.outputs)
        store.splice_outputs(end, end, Output(name, record, record.type))
        if not store.is_entry:
            add_site_outputs(store)


def remove_output(graph: ModelGraph, name: str) -> None:
    """Removes an output, though not its node. In a body, every call loses that port."""
    with editing(graph, "remove_output()") as store:
        position = unprotected_output(store, name)
        store.splice_outputs(position, position + 1)
        if not store.is_entry:
            remove_site_outputs(store, position)


def rename_output(graph: ModelGraph, name: str, new_name: str) -> None:
    """Renames an output, which keeps its place."""
    with editing(graph, "rename_output()") as store:
        position = unprotected_output(store, name)
        if new_name != name:
            check_new_name(new_name, store.outputs_by_name, "output")
            renamed = store.outputs[position]._replace(name=new_name)
            store.splice_outputs(position, position + 1, renamed)


def unprotected_input(store: Store, name: str) -> NodeRecord:
    """The input with this name, unless it is a seed or a KV cache depends on it."""
    node = store.nodes.get(name) if isinstance(name, str) else None
    if node is None or node.op is not None:
        names = [node.name for node in store.inputs]
        raise InvalidArgumentError(f"no input is named {name!r}; the inputs are {names!r:.200}")
    for layer in store.cache_layers:
        if name in layer.input_names:
            raise FailedPreconditionError(
                f"the KV cache layer {layer.name!r} reads its cache from the input {name!r}"
            )
    if store.is_entry and name in store.program.seeds:
        raise FailedPreconditionError(f"each run feeds a new seed to the input {name!r}")
    if store.program.kv_cache is not None and node not in store.fed_inputs:
        raise FailedPreconditionError(f"the KV cache tells its length through the input {name!r}")
    return node


def unprotected_output(store: Store, name: str) -> int:
    """The position of the output with this name, unless a KV cache depends on it."""
    for layer in store.cache_layers:
        if name in layer.output_names:
            raise FailedPreconditionError(
                f"the KV cache layer {layer.name!r} returns its cache as the output {name!r}"
            )
    if not isinstance(name, str) or name not in store.outputs_by_name:
        names = [output.name for output in store.outputs]
        raise InvalidArgumentError(f"no output is named {name!r}; the outputs are {names!r:.200}")
    return store.outputs.index(store.outputs_by_name[name])


def _shape(spec: TensorSpec, store: Store) -> list[Size]:
    """The sizes of a new input. Each -1 becomes a dim, and a dim that the graph has is reused."""
    if len(spec.dim_names) > len(spec.dims):
        raise ShapeError(f"it has {len(spec.dims)} dims, but {len(spec.dim_names)} dim_names")
    sizes, shape = list(map(as_size, spec.dims)), []
    is_static = all(isinstance(size, int) and size != DYNAMIC for size in sizes)
    known = {} if is_static else store.program.sizes()
    named = [name for name in spec.dim_names if name]
    for axis, size in enumerate(sizes):
        if size == DYNAMIC:
            name = spec.dim_names[axis] if axis < len(spec.dim_names) else None
            size = Dim(name or free_name(f"{spec.name}_dim{axis}", known, named))
        elif isinstance(size, int) and size < 1:
            raise ShapeError(f"dim {axis} is {size}, which is neither positive nor -1")
        for name, atom in dims.symbols(size).items():
            known.setdefault(name, dims.from_atom(atom))
        shape.append(known_size(size, known))
    return shape
