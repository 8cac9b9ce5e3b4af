"""Compiling a graph for a device and running it, and the shapes that its inputs admit."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

from stagec.compiler.passes.checks import place_size_checks
from stagec.errors import (
    InvalidTypeError,
    InvalidValueError,
    OutOfRangeError,
    ShapeError,
    WeightError,
)
from stagec.frontend.compiled import CompiledFunction
from stagec.frontend.tensor import Tensor
from stagec.graph.access import program_of
from stagec.graph.core.kv_buffers import solve_dims, with_cache
from stagec.graph.core.program import bound_weights
from stagec.graph.core.store import Store, ValueRecord
from stagec.graph.errors import (
    FailedPreconditionError,
    InputShapeError,
    InputTypeError,
    InvalidArgumentError,
    NotFoundError,
    as_list,
    as_refusal,
    checked_int,
)
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Module
from stagec.ir.limits import MAX_SIZE
from stagec.ir.quantization import Quantization, as_quantization
from stagec.ir.types import Accelerator, DeviceRef, as_device
from stagec.runtime.arrays.host import is_array
from stagec.runtime.arrays.placement import is_recording, synchronize
from stagec.runtime.cuda.streams import Stream, StreamLike

if TYPE_CHECKING:
    from stagec.graph.model import ModelGraph


T = TypeVar("T")

_REFUSALS: dict[type, type[InvalidArgumentError]] = {
    InvalidTypeError: InputTypeError,
    InvalidValueError: InvalidArgumentError,
    ShapeError: InputShapeError,
}


def bind_weights(graph: ModelGraph, weights: Mapping[str, object]) -> None:
    """Sets the weights, before or after `finalize`. They are checked as `compile` checks them.

    The arrays of a dict are copied. A checkpoint or any other mapping is read when it is needed,
    and a weight that has changed there since it was bound raises `WeightError`.
    """
    program = program_of(graph, "bind_weights()")
    with program.guard.changing("bind_weights()", is_edit=True):
        weights = bound_weights(program.staged(), weights)
        for name, number in program.folded_weights.items():
            if name in weights and (Tensor(weights[name]).to_numpy() != number).any():
                raise WeightError(
                    f"the zero point {name!r} was {number} throughout, and has become a constant; "
                    "to change it, load the model with the new one"
                )
        if program.compiled is not None:
            program.compiled = program.compiled.bind(weights)
        program.journal.set(program, "weights", weights)


def finalize(
    graph: ModelGraph, *, quantize: str | Quantization | None = None, tf32: bool = False
) -> None:
    """Drops what nothing reads, compiles, and reads and packs the weights. No edit can follow.

    The options are those of `compilation.compile`. A second call changes nothing, so it is refused
    if it asks for an option that the first did not: finalize a `copy()` for that.
    """
    program = program_of(graph, "finalize()")
    if program.compiled is not None:
        quantization, has_tf32 = options_of(program.compiled)
        if as_quantization(quantize) not in (None, quantization) or tf32 not in (False, has_tf32):
            raise FailedPreconditionError(
                f"the graph is already finalized, with quantize={quantization} and "
                f"tf32={has_tf32}; for other options, finalize a graph.copy()"
            )
        return
    with program.guard.changing("finalize()"), program.journal.transaction():
        program.remove_dead()
        staged = program.staged(is_flat=True)
        program.compiled = staged.compile(program.weights, quantize=quantize, tf32=tf32)
        program.guard.is_finalized = True


def compiled_function(graph: ModelGraph) -> CompiledFunction:
    """What `finalize` made. Refuses a graph that is not finalized."""
    compiled = program_of(graph, "running").compiled
    if compiled is None:
        raise FailedPreconditionError("the graph is not compiled yet; call finalize() first")
    return compiled


def to(graph: ModelGraph, where: DeviceRef | str | StreamLike) -> None:
    """Chooses the device, such as `CPU()` or `"gpu:0"`.

    A finalized graph is compiled for it, with the weights that it has packed. `where` may also be a
    `stagec.Stream`, or any object with `__cuda_stream__`. That chooses the stream's GPU, and queues
    the graph's runs on the stream until the next `to`.
    """
    program, stream = program_of(graph, "to()"), None
    if isinstance(where, StreamLike):
        stream = where if isinstance(where, Stream) else Stream(where)
        where = program.device if program.device.place == stream.device else stream.device
    device = device_named(where)
    with program.guard.changing("to()"):
        if program.compiled is not None:
            program.compiled = compiled_for(graph, device)
        elif isinstance(device, Accelerator) and device.arch is None and stream is None:
            synchronize(device)  # Refuses a GPU that is not there.
        program.device, program.stream = device, stream


def compiled_for(graph: ModelGraph, device: DeviceRef) -> CompiledFunction:
    """The finalized graph on `device`, with the weights that it has now."""
    program, compiled = graph._program, compiled_function(graph)
    if device == program.device:
        return compiled
    synchronize(device)
    staged = program.staged(is_flat=True).to(device)
    weights = None if program.weights is None else compiled._weights(program.weights)
    quantization, tf32 = options_of(compiled)
    return staged.compile(weights, quantize=quantization, tf32=tf32)


def run(graph: ModelGraph, inputs: Iterable[Any] | Mapping[str, Any]) -> list[Tensor]:
    """The outputs for these inputs, which are a list in order or a dict by name.

    It needs `finalize`, and several threads may call it at once. A wrong shape or dtype raises an
    `InvalidArgumentError` that is also a `ShapeError` or a `TypeError`.
    """
    program = graph._program
    with program.guard.reading("run()"), program.stream or nullcontext():
        compiled, cache = compiled_function(graph), program.kv_cache
        others = program.other_graphs
        if others and isinstance(inputs, Mapping) and not others.names.isdisjoint(inputs):
            return others.run(program, inputs)
        given = in_input_order(graph._store, inputs, "inputs")
        if program.seeds and is_recording(compiled.device):
            raise FailedPreconditionError(
                "the stream is capturing a CUDA graph, whose replays would all draw the same "
                "random numbers; record graph.staged(), which takes the seed as an input"
            )
        if cache is None:
            try:
                with refusing_inputs():
                    return list(compiled(*program.with_seeds(given)))
            except (ShapeError, OutOfRangeError) as error:
                if others is None:
                    raise
                failure = error
            return others.run(program, dict(zip(graph.input_names(), given, strict=True)), failure)
        if is_recording(compiled.device):
            raise FailedPreconditionError(
                "the stream is capturing a CUDA graph, whose replays would not advance the "
                "attached KV cache; record a graph that takes its cache as inputs"
            )
        with cache.lock, refusing_inputs():
            arguments, length = with_cache(graph._store, cache, given, compiled.device)
            outputs, cache.length = compiled(*program.with_seeds(arguments)), length
        return list(outputs)


def options_of(compiled: CompiledFunction) -> tuple[Quantization | None, bool]:
    """The `quantize` and the `tf32` that it was compiled with."""
    source = compiled._program.source
    return compiled._program.quantization, isinstance(source, Module) and source.tf32


class refusing_inputs:
    """Raises a compiled function's error about an input as an `InvalidArgumentError` too.

    It is a class, since a generator would take as long as a small run.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: Any, traceback: object) -> None:
        if kind in _REFUSALS:
            raise _REFUSALS[kind](error.message, error.location) from None


def device_named(where: DeviceRef | str) -> DeviceRef:
    """A device, or its name. "cuda" is another spelling of "gpu"."""
    if not isinstance(where, str):
        if where is None:
            raise InvalidTypeError("a device or its name is needed, not None")
        return as_device(where)
    try:
        return DeviceRef.parse(where.lower().replace("cuda", "gpu", 1))
    except InvalidValueError as error:
        raise InvalidArgumentError(error.message) from None


def in_input_order(store: Store, given: Iterable[T] | Mapping[str, T], role: str) -> list[T]:
    """One entry of `given` for each input, neither more nor fewer."""
    names = [node.name for node in store.fed_inputs]
    if type(given) is list and len(given) == len(names):
        return given.copy()
    if isinstance(given, Mapping):
        known = set(names)
        faults = [f"the input {name!r} is missing" for name in names if name not in given]
        faults += [f"no input is named {name!r}" for name in given if name not in known]
        if faults:
            raise InvalidArgumentError(f"{'; '.join(faults)}; the inputs are {names!r:.200}")
        return [given[name] for name in names]
    if is_array(given) or isinstance(given, str) or not isinstance(given, Iterable):
        raise InvalidTypeError(f"{role} must be a list or a dict, not a {type(given).__name__}")
    entries = list(given)
    if len(entries) != len(names):
        raise InvalidArgumentError(
            f"the graph has {len(names)} inputs, {names!r:.200}, but {role} holds {len(entries)}"
        )
    return entries


class DimKind(enum.Enum):
    """How much the size of an axis may vary."""

    #: It has one size.
    Fixed = "fixed"
    #: It has any size within bounds.
    Range = "range"
    #: It has any size at all.
    Free = "free"


@dataclass(frozen=True)
class DimDomain:
    """The sizes that one axis of an input admits."""

    kind: DimKind
    #: The least size.
    min: int
    #: The greatest size, or None if there is no limit.
    max: int | None
    #: The name or the formula of a dynamic dim. A fixed one has none.
    name: str = ""


@dataclass(frozen=True)
class ShapeDomain:
    """The dtype and the sizes that the input with this name admits."""

    name: str
    dtype: DType
    #: One for each axis. Dims with one name, in any input, have one size.
    dims: tuple[DimDomain, ...]


class InputShape(NamedTuple):
    """The sizes of the input with this name."""

    name: str
    dims: Sequence[int]


#: `InputShape`s in any order, the sizes of each input in turn, or sizes by name.
ShapesLike: TypeAlias = Iterable[InputShape] | Iterable[Sequence[int]] | Mapping[str, Any]


def shape_domains(graph: ModelGraph) -> list[ShapeDomain]:
    """What each input admits, in `input_names()` order."""
    return [_shape_domain(node.outputs[0]) for node in graph._store.fed_inputs]


def input_shape_domain(graph: ModelGraph, name: str) -> ShapeDomain:
    """What the input with this name admits. Raises `NotFoundError` if there is none."""
    for node in graph._store.fed_inputs:
        if node.name == name:
            return _shape_domain(node.outputs[0])
    raise NotFoundError(f"the graph has no input named {name!r}")


def validate_shapes(graph: ModelGraph, shapes: ShapesLike) -> None:
    """Raises `InvalidArgumentError` unless a run would accept inputs of these shapes.

    `shapes` has an `InputShape` for each input, or lists of sizes in order, or is a dict by name.
    """
    validated_shapes(graph, shapes_by_input(graph, shapes))


def shapes_by_input(graph: ModelGraph, shapes: ShapesLike) -> list[Any]:
    """The entry of `shapes` for each input, in order."""
    given: Any = shapes
    if isinstance(shapes, Iterable) and not isinstance(shapes, Mapping | str):
        given = entries = list(shapes)
        if entries and all(isinstance(entry, InputShape) for entry in entries):
            given = {}
            for name, sizes in entries:
                if name in given:
                    raise InvalidArgumentError(f"the input {name!r} is given twice")
                given[name] = sizes
    return in_input_order(graph._store, given, "shapes")


def validated_shapes(graph: ModelGraph, entries: Sequence[Any]) -> list[tuple[int, ...]]:
    """The shape of each entry, which is a list of sizes or a tensor."""
    program_of(graph, "validating shapes")
    shapes = list(map(_sizes, entries, graph.input_names()))
    with as_refusal("the graph does not admit these shapes"):
        check_shapes(graph, shapes)
    return shapes


def check_shapes(graph: ModelGraph, shapes: Sequence[tuple[int, ...]]) -> None:
    """Raises the error that inputs of these shapes would meet before any kernel runs."""
    values, _ = solve_dims(graph._store, shapes)
    _, checks = place_size_checks(graph._program.emission().graph)
    for check, location in checks.items():
        check.enforce(values, location)


def _shape_domain(value: ValueRecord) -> ShapeDomain:
    return ShapeDomain(value.name, value.type.dtype, tuple(map(_dim_domain, value.type.shape)))


def _dim_domain(size: Size) -> DimDomain:
    if isinstance(size, int):
        return DimDomain(DimKind.Fixed, size, size)
    is_free = all(atom.bounds == (0, float("inf")) for atom in dims.symbols(size).values())
    kind = DimKind.Free if is_free else DimKind.Range
    return DimDomain(kind, max(size.min or 0, 0), size.max, size.name or str(size))


def _sizes(entry: Any, name: str) -> tuple[int, ...]:
    sizes = as_list(entry.shape if is_array(entry) else entry, f"the shape of {name!r}", "ints")
    return tuple(
        checked_int(size, f"dim {axis} of the input {name!r}", 0, MAX_SIZE)
        for axis, size in enumerate(sizes)
    )
