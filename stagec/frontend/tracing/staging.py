"""Traces a Python function on specs into the entry graph of a module."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from stagec.errors import CaptureError, InvalidTypeError, ShapeError
from stagec.frontend.lazy import values as cells
from stagec.frontend.operands import is_symbolic_number
from stagec.frontend.tensor import Tensor, placeless, traced
from stagec.frontend.tracing.capture import Capture, tracing
from stagec.frontend.tracing.emit import as_tensor, emit_all, read
from stagec.frontend.tracing.static_objects import as_left, check_nothing_hidden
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
from stagec.ir.graph import Module, Value
from stagec.ir.ops import Weight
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
    written: set[int] | None = None,
) -> tuple[Module, Signature]:
    """The program that `fn` computes on arguments of these specs, and how to call it.

    An argument that is no buffer is a value, and a write to it does not reach the caller. Given
    `written`, this adds the positions of such arguments to it, for the caller to stage as buffers.
    It also does so when it raises because a loop writes one.
    """
    check_accepts(fn, args, kwargs)
    positional = _positional_names(fn, len(args), kwargs)
    given = dict(zip(positional, args, strict=False), **kwargs)
    flattened = {key: trees.flatten(given[key], _is_spec) for key in [*positional, *kwargs]}
    arguments = {key: tree for key, (tree, _) in flattened.items()}
    paths = argument_paths(arguments)
    leaves = [leaf for _, found in flattened.values() for leaf in found]
    specs = [_type_of(leaf, path) for leaf, path in zip(leaves, paths, strict=True)]

    placed = {
        path: spec.device
        for path, leaf, spec in zip(paths, leaves, specs, strict=True)
        if isinstance(leaf, ShapedType | Tensor)
        or spec.device != HOST  # Host arrays can be uploaded.
    }
    capture = Capture(name, _common_dims(specs), common_device(placed), allow_subgraphs)
    scope, graph = capture.root, capture.root.graph
    types = [type(spec)(spec.dtype, map(capture.resolve, spec.shape)) for spec in specs]
    Parameters(types, paths)  # Refuses shapes that leave a dim open, before `fn` runs.
    tensors = [traced(graph.add_parameter(type), scope) for type in types]
    for tensor in tensors:
        tensor._is_number = written is None  # A call may pass a number for it.
    remaining = iter(tensors)
    values = {key: trees.unflatten(tree, remaining) for key, tree in arguments.items()}
    with tracing(scope):
        try:
            returned = dims.by_value(fn)(
                *(values[key] for key in positional[: len(args)]), **{k: values[k] for k in kwargs}
            )
        finally:
            if written is not None:
                targets = scope.writes.keys() | capture.refused_writes
                written.update(i for i, tensor in enumerate(tensors) if tensor in targets)
        result, outputs = trees.flatten(returned, _is_output)
        graph.results = tuple(read(_as_output(output), scope) for output in outputs)
    check_nothing_hidden(result)
    check_no_array_is_updated(capture, [(name, fn), *given.items()])
    if written is None:
        check_no_write_is_lost(dict(zip(tensors, paths, strict=True)), scope)
        check_no_entry_is_lost(values, scope)

    numbers = tuple(i for i, output in enumerate(outputs) if not is_array(output))
    arguments = {key: as_left(tree, fn) for key, tree in arguments.items()}
    signature = Signature(arguments, len(positional), result, numbers)
    omitted = frozenset(capture.omitted_weights)
    module = Module(graph, signature.to_json(), capture.device, capture.unnamed_weights, omitted)
    return replace(module, allow_subgraphs=allow_subgraphs), signature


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
    for symbol in (s for spec in specs for size in spec.shape for s in _symbols(size)):
        low, high = bounds.get(symbol.name, symbol.bounds)
        bounds[symbol.name] = max(low, symbol.bounds[0]), min(high, symbol.bounds[1])
    for name, (low, high) in bounds.items():
        if low > high:
            raise ShapeError(
                f"the specs need the dim {name!r} to be at least {low} and at most {high}"
            )
    return {name: dims.from_atom(Atom("symbol", (), ends, name)) for name, ends in bounds.items()}


def _symbols(size: Size) -> list[Atom]:
    """Every symbol in `size`, also those that differ only in their bounds."""
    return [atom for atom in dims.all_atoms(size) if atom.kind == "symbol"]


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


def _is_output(value: object) -> bool:
    return is_array(value) or is_symbolic_number(value)


def _as_output(value: object) -> Tensor:
    """A float that is computed from dims keeps the precision that it has in Python."""
    tensor = as_tensor(value)
    return Tensor(value, DType.float64) if tensor.dtype.is_float and not is_array(value) else tensor


def call_in_own_capture(
    fn: Callable[..., Any], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """`fn(*args, **kwargs)`, traced in a capture of its own, and applied outside any."""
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
        if change := change_of(example, scope):
            if isinstance(change.value, str):
                raise CaptureError(change.value)
            others = [*tensors[:position], *tensors[position + 1 :]]
            check_unaliased(tensors[position], others, [], f"an argument of {name!r}", change)
            if change.by_subscript or _is_mutable(leaves[position]):
                writes[position] = change.value

    for weight in declared_weights(graph):
        if weight not in capture.unnamed_weights:
            raise CaptureError(
                f"weight {weight!r} has no data outside a capture; give the function that uses it "
                "to compilation.compile(fn, weights=...)"
            )
    for node in graph.nodes:
        if isinstance(node.op, Weight):
            values[node.output] = placeless(capture.unnamed_weights[node.op.weight_name])
        else:
            outputs = emit_all(node.op, *(values[value] for value in node.inputs))
            values.update(zip(node.outputs, outputs, strict=True))
    results = [values[value]._present_value()._placed(device) for value in graph.results]
    updates = [values[value]._present_value() for value in writes.values()]
    for position, update in zip(writes, updates, strict=True):
        leaf = leaves[position]
        target = leaf if isinstance(leaf, Tensor) else Tensor.from_dlpack(leaf)
        target[...] = update._placed(target.device)
    return trees.unflatten(structure, iter(results))


def _is_mutable(array: object) -> bool:
    """If not, as for JAX's arrays, `+=` only gives the function's own name another value."""
    return isinstance(array, Tensor) or is_writable(memory_in(array))


def choose_name(fn: object, name: str | None) -> str:
    """The name of the graph for `fn`: `name` if given, else the function's or its class's."""
    if not callable(fn):
        raise InvalidTypeError(f"a function or another callable is needed, not {fn!r}")
    if name is None:
        while isinstance(fn, functools.partial):
            fn = fn.func
        return str(getattr(fn, "__name__", type(fn).__name__)).strip("<>") or "body"
    if not isinstance(name, str) or not name:
        raise InvalidTypeError(f"a name must be a non-empty str, not {name!r}")
    return name


def _signature_of(fn: Callable[..., Any], follow_wrapped: bool) -> inspect.Signature | None:
    try:
        return inspect.signature(fn, follow_wrapped=follow_wrapped)
    except (TypeError, ValueError):
        return None


def positional_parameters(fn: Callable[..., Any]) -> list[str]:
    """The names of the positional parameters of `fn`, or if it has none, of what it wraps."""
    for follow_wrapped in (False, True):
        signature = _signature_of(fn, follow_wrapped)
        parameters = signature.parameters.values() if signature else ()
        if names := [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]:
            return names
    return []


def check_accepts(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Refuses arguments that do not fit the parameters of `fn`, if it tells them."""
    signature = _signature_of(fn, follow_wrapped=False)
    if signature is None:
        return
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InvalidTypeError(
            f"{choose_name(fn, None)}({', '.join(signature.parameters)}) cannot be traced on "
            f"{len(args)} positional arguments and the keywords {list(kwargs)}: {error}"
        ) from None
