"""Traces a Python function on specs into the entry graph of a module."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from stagec.errors import InvalidTypeError, ShapeError
from stagec.frontend.operators import is_symbolic_number
from stagec.frontend.tensor import Tensor, traced
from stagec.frontend.tracing.callables import check_accepts, positional_parameters
from stagec.frontend.tracing.capture import Capture, tracing
from stagec.frontend.tracing.lost_writes import (
    check_no_array_is_updated,
    check_no_entry_is_lost,
    check_no_write_is_lost,
)
from stagec.frontend.tracing.static_objects import as_left, check_nothing_hidden
from stagec.frontend.tracing.trace import as_tensor, read
from stagec.ir import dims
from stagec.ir.dims import Atom, Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Module
from stagec.ir.types import HOST, DeviceRef, ShapedType, TensorType
from stagec.runtime.arrays import is_array
from stagec.runtime.calling import trees
from stagec.runtime.calling.parameters import Parameters
from stagec.runtime.calling.signature import Signature, argument_paths, unnamed_argument
from stagec.runtime.placement import device_of, memory_in, mixed_devices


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
