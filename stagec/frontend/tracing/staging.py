"""Traces a Python function into the entry graph of a program, on specs or on concrete tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stagec.errors import CaptureError, InvalidTypeError, ShapeError
from stagec.frontend.lazy import values as cells
from stagec.frontend.operands import is_symbolic_number
from stagec.frontend.storage import read
from stagec.frontend.tensor import Tensor, placeless, traced
from stagec.frontend.tracing.callables import check_accepts, positional_parameters
from stagec.frontend.tracing.capture import Capture, Scope, tracing, unknown_dim
from stagec.frontend.tracing.eager import mark_varying
from stagec.frontend.tracing.emit import as_tensor, emit_all, weight_outside_capture
from stagec.frontend.tracing.static_objects import check_nothing_hidden, watch_objects
from stagec.frontend.tracing.writes import (
    change_of,
    check_no_array_is_updated,
    check_no_entry_is_lost,
    check_no_write_is_lost,
    check_unaliased,
)
from stagec.ir import dims
from stagec.ir.dims import Atom, Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Module, Node, Value
from stagec.ir.ops import Call, Weight
from stagec.ir.scopes import closed, outer_sizes, renumbered
from stagec.ir.types import HOST, DeviceRef, ShapedType, TensorType
from stagec.ir.weights import declared_weights
from stagec.runtime.arrays.host import is_array
from stagec.runtime.arrays.placement import device_of, is_writable, memory_in, mixed_devices
from stagec.runtime.calling import trees
from stagec.runtime.calling.parameters import Parameters
from stagec.runtime.calling.signature import Signature, argument_paths, unnamed_argument


@dims.by_form
def trace_entry(
    fn: Callable[..., Any],
    name: str,
    allow_subgraphs: bool,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> tuple[Module, Signature]:
    """The program that `fn` computes on arguments of these specs, and how to call it."""
    check_accepts(fn, args, kwargs)
    positional = _positional_names(fn, len(args), kwargs)
    given = dict(zip(positional, args, strict=False), **kwargs)
    flattened = {key: trees.flatten(given[key], _is_spec) for key in [*positional, *kwargs]}
    arguments = {key: tree for key, (tree, _) in flattened.items()}
    paths = argument_paths(arguments)
    leaves = [leaf for _, found in flattened.values() for leaf in found]
    scope, tensors = begin_program(name, paths, leaves, allow_subgraphs)
    for name in filter(dims.is_late_name, scope.capture.sizes):
        raise unknown_dim(name)
    remaining = iter(tensors)
    values = {key: trees.unflatten(tree, remaining) for key, tree in arguments.items()}
    by_position = [values[key] for key in positional[: len(args)]]
    with tracing(scope):
        returned = dims.by_value(fn)(*by_position, **{key: values[key] for key in kwargs})
    program = end_program(scope, returned, watch_objects(arguments, fn), len(positional))
    check_no_array_is_updated(scope.capture, [(name, fn), *given.items()])
    check_no_write_is_lost(dict(zip(tensors, paths, strict=True)), scope)
    check_no_entry_is_lost(values, scope)
    return program


def begin_program(
    name: str, paths: Sequence[str], specs: Sequence[Any], allow_subgraphs: bool
) -> tuple[Scope, list[Tensor]]:
    """The scope of a new program's entry graph, and its parameter for each of the specs."""
    declared = [_type_of(spec, path) for spec, path in zip(specs, paths, strict=True)]
    sizes = _common_dims(declared)
    # An array on the host does not decide the device, since a call can upload it.
    devices = {
        path: type.device
        for path, spec, type in zip(paths, specs, declared, strict=True)
        if isinstance(spec, ShapedType | Tensor) or type.device != HOST
    }
    capture = Capture(name, sizes, common_device(devices), allow_subgraphs)
    types = [type(each)(each.dtype, map(capture.resolve, each.shape)) for each in declared]
    Parameters(types, paths)  # Refuses shapes that leave a dim open, before any tracing.
    scope = capture.root
    return scope, [traced(scope.graph.add_parameter(type), scope) for type in types]


def end_program(
    scope: Scope, returned: object, arguments: Mapping[str, trees.Tree], positional_count: int
) -> tuple[Module, Signature]:
    """The program that was traced in `scope` and gives `returned`, and its signature."""
    capture, graph = scope.capture, scope.graph
    with tracing(scope):
        result, outputs = trees.flatten(returned, lambda x: is_array(x) or is_symbolic_number(x))
        graph.results = tuple(read(_as_output(output), scope) for output in outputs)
    check_nothing_hidden(result)
    if capture.has_late_sizes:
        for name in dims.symbols(*outer_sizes(graph)).keys() - capture.sizes.keys():
            raise unknown_dim(name)
        (graph,), _ = closed([graph])
    numbers = tuple(i for i, output in enumerate(outputs) if not is_array(output))
    signature = Signature(arguments, positional_count, result, numbers)
    module = Module(
        graph,
        signature.to_json(),
        capture.device,
        capture.unnamed_weights,
        frozenset(capture.omitted_weights),
        allow_subgraphs=capture.allow_subgraphs,
    )
    return module, signature


def _positional_names(fn: Callable[..., Any], count: int, kwargs: Mapping[str, Any]) -> list[str]:
    """Names for `count` positional arguments, and for the keywords that could follow them."""
    declared = positional_parameters(fn)
    names = [
        declared[i] if i < len(declared) and declared[i] not in kwargs else unnamed_argument(i)
        for i in range(count)
    ]
    for name in declared[count:]:
        if name not in kwargs:
            break
        names.append(name)
    return names


def _is_spec(value: object) -> bool:
    return isinstance(value, ShapedType) or is_array(value)


def _type_of(spec: object, path: str) -> ShapedType:
    if isinstance(spec, ShapedType):
        return spec
    if isinstance(spec, Tensor):
        return spec.type
    array = memory_in(spec, f"argument {path}")
    try:
        return TensorType(array.dtype, array.shape, device_of(array))
    except InvalidTypeError as error:
        raise InvalidTypeError(f"argument {path}: {error.message}") from None


def _common_dims(specs: Sequence[ShapedType]) -> dict[str, Size]:
    """For each name in the specs, the dim that has all the bounds which they give it."""
    bounds: dict[str, dims.Bounds] = {}
    # Two atoms may have one name, and differ in their bounds.
    atoms = (atom for spec in specs for size in spec.shape for atom in dims.all_atoms(size))
    for atom in atoms:
        if atom.kind == "symbol":
            low, high = bounds.get(atom.name, atom.bounds)
            bounds[atom.name] = max(low, atom.bounds[0]), min(high, atom.bounds[1])
    for name, (low, high) in bounds.items():
        if low > high:
            raise ShapeError(
                f"the specs need the dim {name!r} to be at least {low} and at most {high}"
            )
    return {name: dims.from_atom(Atom("symbol", (), ends, name)) for name, ends in bounds.items()}


def common_device(devices: Mapping[str, DeviceRef]) -> DeviceRef:
    """The one device of the arguments at these paths, with its `arch` if any of them names it."""
    chosen: DeviceRef = HOST
    origin = None
    for path, device in devices.items():
        if origin is None or chosen == device.place:
            origin, chosen = path, device
        elif device not in (chosen, chosen.place):
            raise mixed_devices(f"argument {origin}", chosen, f"argument {path}", device)
    return chosen


def _as_output(value: object) -> Tensor:
    """A float that is computed from dims keeps the precision that it has in Python."""
    tensor = as_tensor(value)
    return Tensor(value, DType.float64) if tensor.dtype.is_float and not is_array(value) else tensor


def call_in_own_capture(
    fn: Callable[..., Any], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Calls a function that needs a capture, such as a `vmap`, on concrete tensors.

    It is traced in a capture of its own, and the ops of its graph are then applied one by one.
    """
    structure, leaves = trees.flatten((args, kwargs), is_array, wrappers=2)
    tensors = [as_tensor(leaf) for leaf in leaves]
    device = cells.common_device([tensor._as_lazy() for tensor in tensors])
    capture = Capture(name, {}, device or HOST, allow_subgraphs=True)
    scope, graph = capture.root, capture.root.graph
    values: dict[Value, Tensor] = {
        graph.add_parameter(TensorType(tensor.dtype, tensor.shape)): tensor for tensor in tensors
    }
    given = [tensor._like(traced(value, scope)) for value, tensor in values.items()]
    args, kwargs = trees.unflatten(structure, iter(given))
    with tracing(scope):
        structure, returned = trees.flatten(fn(*args, **kwargs), is_array)
        graph.results = tuple(read(leaf, scope) for leaf in returned)
    writes = {}
    for position, example in enumerate(given):
        if (change := change_of(example, scope)) is None:
            continue
        if isinstance(change.value, str):
            raise CaptureError(change.value)
        others = [*tensors[:position], *tensors[position + 1 :]]
        check_unaliased(tensors[position], others, [], f"an argument of {name!r}", change)
        # For an immutable array, such as JAX's, `+=` only rebinds the function's own name.
        leaf = leaves[position]
        if change.by_subscript or isinstance(leaf, Tensor) or is_writable(memory_in(leaf)):
            writes[position] = change.value

    _apply_ops(capture, values, [*graph.results, *writes.values()])
    results = [values[value]._present_value()._placed(device) for value in graph.results]
    updates = [values[value]._present_value() for value in writes.values()]
    for position, update in zip(writes, updates, strict=True):
        leaf = leaves[position]
        target = leaf if isinstance(leaf, Tensor) else Tensor.from_dlpack(leaf)
        target[...] = update._placed(target.device)
    return trees.unflatten(structure, iter(results))


def _apply_ops(capture: Capture, tensors: dict[Value, Tensor], needed: Sequence[Value]) -> None:
    """Given a tensor for each parameter of the entry graph, adds one for each `needed` value."""
    graph = capture.root.graph
    for weight in declared_weights(graph):
        if weight not in capture.unnamed_weights:
            raise weight_outside_capture(weight)
    nodes = []
    for node in graph.nodes:
        if isinstance(node.op, Weight):
            tensors[node.output] = placeless(capture.unnamed_weights[node.op.weight_name])
        else:
            nodes.append(node)
    if capture.has_late_sizes:
        _apply_together(nodes, tensors, needed)
        return
    for node in nodes:
        outputs = emit_all(node.op, *(tensors[value] for value in node.inputs))
        tensors.update(zip(node.outputs, outputs, strict=True))


def _apply_together(
    nodes: list[Node], tensors: dict[Value, Tensor], needed: Sequence[Value]
) -> None:
    """Runs `nodes` as one program, since only a program can read sizes."""
    body = Graph("mapped")
    body.parameters, body.nodes, body.results = list(tensors), nodes, tuple(needed)
    sizes = tuple(dims.late_dims(*(size for value in needed for size in value.shape)))
    body.size_results = sizes
    outputs = emit_all(Call(renumbered(body), new_sizes=sizes), *tensors.values())
    for value, output in zip(needed, outputs, strict=True):
        pairs = zip(output.shape, value.shape, strict=True)
        tensors[value] = mark_varying(output, *(size for size, x in pairs if dims.is_late(x)))
