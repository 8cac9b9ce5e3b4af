"""The shapes that a graph's inputs admit."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from stagec.compiler.passes.size_checks import place_size_checks
from stagec.errors import InvalidTypeError
from stagec.graph.arguments import checked_int
from stagec.graph.core.records import ValueRecord
from stagec.graph.errors import InvalidArgumentError, NotFoundError, as_refusal
from stagec.graph.kv_cache.feeding import solve_dims
from stagec.graph.part import GraphPart
from stagec.graph.serving.running import in_input_order
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.limits import MAX_SIZE
from stagec.runtime.arrays import is_array


class DimKind(enum.Enum):
    """Whether a dim has one size, any within bounds, or any at all."""

    Fixed = "fixed"
    Range = "range"
    Free = "free"


@dataclass(frozen=True)
class DimDomain:
    """The sizes of one axis. `max` is None if there is no limit, and a fixed dim has no name."""

    kind: DimKind
    min: int
    max: int | None
    name: str = ""


@dataclass(frozen=True)
class ShapeDomain:
    """What one input admits. Dims with one name, in any input, have one size."""

    name: str
    dtype: DType
    dims: tuple[DimDomain, ...]


class InputShape(NamedTuple):
    """The sizes of the input with this name."""

    name: str
    dims: Sequence[int]


#: `InputShape`s in any order, the sizes of each input in turn, or sizes by name.
ShapesLike: TypeAlias = Iterable[InputShape] | Iterable[Sequence[int]] | Mapping[str, Any]


class Shapes(GraphPart):
    """The questions about the shapes of inputs."""

    def shape_domains(self) -> list[ShapeDomain]:
        """What each input admits, in `input_names()` order."""
        return [_shape_domain(node.outputs[0]) for node in self._store.fed_inputs]

    def input_shape_domain(self, name: str) -> ShapeDomain:
        """What the input with this name admits."""
        for node in self._store.fed_inputs:
            if node.name == name:
                return _shape_domain(node.outputs[0])
        raise NotFoundError(f"the graph has no input named {name!r}")

    def validate_shapes(self, shapes: ShapesLike) -> None:
        """Raises `InvalidArgumentError` unless a run would accept inputs of these shapes."""
        self._validated(self._by_input(shapes))

    def _by_input(self, shapes: ShapesLike) -> list[Any]:
        given: Any = shapes
        if isinstance(shapes, Iterable) and not isinstance(shapes, Mapping | str):
            given = entries = list(shapes)
            if entries and all(isinstance(entry, InputShape) for entry in entries):
                given = {}
                for name, sizes in entries:
                    if name in given:
                        raise InvalidArgumentError(f"the input {name!r} is given twice")
                    given[name] = sizes
        return in_input_order(self._store, given, "shapes")

    def _validated(self, entries: Sequence[Any]) -> list[tuple[int, ...]]:
        """The shape of each entry, which is a list of sizes or a tensor."""
        self._check_is_entry("validating shapes")
        names = [node.name for node in self._store.fed_inputs]
        shapes = list(map(_sizes, entries, names))
        with as_refusal("the graph does not admit these shapes"):
            values, _ = solve_dims(self._store, shapes)
            for check, location in place_size_checks(self._program.emission().graph)[1].items():
                check.enforce(values, location)
        return shapes


def _shape_domain(value: ValueRecord) -> ShapeDomain:
    return ShapeDomain(value.name, value.type.dtype, tuple(map(_dim_domain, value.type.shape)))


def _dim_domain(size: Size) -> DimDomain:
    if isinstance(size, int):
        return DimDomain(DimKind.Fixed, size, size)
    is_free = all(atom.bounds == (0, float("inf")) for atom in dims.symbols(size).values())
    kind = DimKind.Free if is_free else DimKind.Range
    return DimDomain(kind, max(size.min or 0, 0), size.max, size.name or str(size))


def _sizes(entry: Any, name: str) -> tuple[int, ...]:
    sizes = entry.shape if is_array(entry) else entry
    if isinstance(sizes, str) or not isinstance(sizes, Iterable):
        raise InvalidTypeError(f"the shape of {name!r} must be a list of ints, not {entry!r:.80}")
    return tuple(
        checked_int(size, f"dim {axis} of the input {name!r}", 0, MAX_SIZE)
        for axis, size in enumerate(sizes)
    )
