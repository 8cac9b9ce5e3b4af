"""The field types of the records that artifacts store, and their conversion to and from JSON data.

A record is a `msgspec.Struct`, and its annotations are its schema. Renaming or adding a field
therefore changes the artifact format, and a new field needs a default for older files.
"""

from __future__ import annotations

import base64
import dataclasses
import math
import reprlib
from collections.abc import Collection, Mapping, Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias, TypeVar

import msgspec
import numpy as np

from stagec import errors
from stagec.errors import ArtifactError, OutOfRangeError, ShapeError, StagecError
from stagec.ir import dims, dtypes, rules
from stagec.ir.dims import Atom, Dim, Monomial
from stagec.ir.locations import shareable
from stagec.ir.types import BufferType, ShapedType, TensorType

T = TypeVar("T")

Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]

if TYPE_CHECKING:
    Size: TypeAlias = dims.Size
    DType: TypeAlias = dtypes.DType
    Type: TypeAlias = ShapedType
    Check: TypeAlias = rules.Check
    Location: TypeAlias = errors.Location
    #: A weight's full name, or a constant's bytes.
    Source: TypeAlias = str | bytes
else:
    # The format spells these types in its own way. msgspec calls `Reader` only for a class that it
    # does not know, and wants an instance back, so each type has a marker class that fits anything.
    class _Marker(type):
        def __instancecheck__(cls, value):
            return True

    Size, DType, Type, Check, Location, Source = (
        _Marker(name, (), {}) for name in ("Size", "DType", "Type", "Check", "Location", "Source")
    )


class Tagged(msgspec.Struct, frozen=True, tag_field="kind"):
    """The base of records that stand in one list with others, and are told apart by their `tag`."""


class _StoredType(msgspec.Struct):
    kind: Literal["tensor", "buffer"]
    dtype: DType
    shape: tuple[Size, ...]


class _StoredCheck(msgspec.Struct):
    left: Size
    relation: Literal["==", ">="]
    right: Size
    reason: str
    error: Literal["shape", "range"]


class _StoredLocation(msgspec.Struct):
    file: str
    line: Count


def to_json(value: Any) -> Any:
    """`value` as JSON data. msgspec's own encoder has no hook for enums, tuples or dataclasses."""
    match value:
        case None | int() | str():
            return value
        case np.generic():
            return value.item()
        case msgspec.Struct():
            tag = {"kind": value.__struct_config__.tag} if isinstance(value, Tagged) else {}
            return tag | {name: to_json(getattr(value, name)) for name in value.__struct_fields__}
        case errors.Location():
            return to_json(_StoredLocation(*shareable(value)))  # type: ignore[misc]
        case tuple() | list():
            return [to_json(entry) for entry in value]
        case Mapping():
            return {str(key): to_json(entry) for key, entry in value.items()}
        case frozenset():  # In a fixed order, so that equal programs give equal files.
            return sorted(map(to_json, value), key=repr)
        case Dim():
            return _write_size(value)
        case dtypes.DType():
            return value.name
        case bytes():
            return {"base64": base64.b64encode(value).decode()}
        case ShapedType(dtype=dtype, shape=shape):
            is_buffer = isinstance(value, BufferType)
            return to_json(_StoredType("buffer" if is_buffer else "tensor", dtype, shape))
        case rules.Check(left=left, relation=relation, right=right, reason=reason):
            error: Literal["shape", "range"] = "shape" if value.error is ShapeError else "range"
            return to_json(_StoredCheck(left, relation, right, reason, error))
    return to_json(dataclasses.asdict(value))


class Reader:
    """Reads records from JSON data that may be hostile, and notes the dims that they name."""

    def __init__(self) -> None:
        self.dim_names: set[str] = set()

    def read(self, data: object, record: type[T]) -> T:
        """The record in `data`. Fields that it does not know are from a later release."""
        try:
            return self._convert(data, record)
        except (msgspec.ValidationError, ValueError, ArithmeticError, RecursionError) as error:
            cause = error.__cause__
            reason = cause.message if isinstance(cause, StagecError) else str(error)
            raise ArtifactError(reason) from None

    def check_dims(self, known: Collection[str]) -> None:
        """Refuses a dim to which a run would give no value."""
        if unknown := self.dim_names.difference(known):
            raise ArtifactError(f"it names the unknown dim {min(unknown)!r}")

    def _convert(self, data: object, record: type[T]) -> T:
        return msgspec.convert(data, record, str_keys=True, dec_hook=self._read_marked)

    def _read_marked(self, marker: Any, data: Any) -> Any:
        if marker is Size:
            return self._read_size(data)
        if marker is Location:
            if data is None:
                return None
            location = self._convert(data, _StoredLocation)
            return errors.Location(location.file, location.line)
        if marker is Type:
            stored = self._convert(data, _StoredType)
            cls = BufferType if stored.kind == "buffer" else TensorType
            return cls(stored.dtype, stored.shape)
        if marker is Check:
            check = self._convert(data, _StoredCheck)
            error = ShapeError if check.error == "shape" else OutOfRangeError
            return rules.Check(check.left, check.relation, check.right, check.reason, error)
        match data:
            case str() if marker is DType and data in dtypes.DType.__members__:
                return dtypes.DType[data]
            case str() if marker is Source:
                return data
            case {"base64": str(text)} if marker is Source:
                return base64.b64decode(text, validate=True)
        raise ValueError(f"{reprlib.repr(data)} is not a {marker.__name__.lower()}")

    def _read_size(self, data: Any) -> Size:
        match data:
            case ["parts", *listed, last]:
                parts: list[Size] = []
                for part in listed:
                    parts.append(self._evaluate(part, parts))
                return self._evaluate(last, parts)
        return self._evaluate(data, ())

    def _evaluate(self, data: Any, parts: Sequence[Size]) -> Size:
        if type(data) is int:
            return data
        evaluate = partial(self._evaluate, parts=parts)
        match data:
            case ["dim", str(name), int(low), int() | None as high]:
                self.dim_names.add(name)
                return dims.symbol(name, dims.checked_bounds(name, low, high))
            case ["part", int(number)] if 0 <= number < len(parts):
                return parts[number]
            case ["+", *terms] if terms:
                return reduce(dims.add, map(evaluate, terms))
            case ["*", *factors] if factors:
                return reduce(dims.multiply, map(evaluate, factors))
            case ["//", left, right]:
                return dims.floor_divide(evaluate(left), evaluate(right))
            case ["%", left, right]:
                return dims.modulo(evaluate(left), evaluate(right))
            case ["clip", operand]:
                return dims.maximum(evaluate(operand), 0)
        raise ValueError(f"{reprlib.repr(data)} is not a size")


def _write_size(size: Dim) -> Any:
    """An expression in prefix form, whose meaning does not rest on the canonical form of sizes.

    Each long atom is written once, as a numbered part, or a chain of sizes would double each step.
    """
    long_atoms = [atom for atom in dims.all_atoms(size) if atom.is_long]
    parts = {atom: number for number, atom in enumerate(long_atoms)}
    written = [_write_atom(atom, parts) for atom in long_atoms]
    return _joined("parts", [*written, _write_terms(size, parts)])


def _write_terms(size: Size, parts: Mapping[Atom, int]) -> Any:
    def product(atoms: Monomial, coefficient: int) -> Any:
        factors = [["part", parts[a]] if a in parts else _write_atom(a, parts) for a in atoms]
        return _joined("*", factors if factors and coefficient == 1 else [coefficient, *factors])

    if isinstance(size, int):
        return size
    return _joined("+", [product(*term) for term in dims.terms_of(size).items()])


def _write_atom(atom: Atom, parts: Mapping[Atom, int]) -> list[Any]:
    if atom.kind == "symbol":
        low, high = atom.bounds
        return ["dim", atom.name, int(low), None if high == math.inf else int(high)]
    return [atom.kind, *(_write_terms(operand, parts) for operand in atom.operands)]


def _joined(operator: str, operands: list[Any]) -> Any:
    return operands[0] if len(operands) == 1 else [operator, *operands]
