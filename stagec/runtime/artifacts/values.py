"""Sizes, types and the sources of weights as JSON data."""

from __future__ import annotations

import base64
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

from stagec.errors import StagecError
from stagec.ir import dims
from stagec.ir.dims import Atom, Dim, Monomial, Size
from stagec.ir.dtypes import DType
from stagec.ir.types import BufferType, ShapedType, TensorType
from stagec.runtime.artifacts.codecs import Choice, Listed, Malformed, read_fields, unexpected


class _Size:
    """An int, or an expression in prefix form. Its meaning does not rest on a canonical form."""

    def write(self, value: Size) -> Any:
        parts = {atom: i for i, atom in enumerate(a for a in dims.all_atoms(value) if a.is_long)}
        written = [_write_atom(atom, parts) for atom in parts]
        return _joined("parts", [*written, _write_terms(value, parts)])

    def read(self, data: Any) -> Size:
        parts: list[Size] = []
        try:
            match data:
                case ["parts", *listed, last]:
                    for part in listed:
                        parts.append(_build(part, parts))
                    return _build(last, parts)
            return _build(data, parts)
        except (StagecError, ArithmeticError, RecursionError):
            raise unexpected(data, "a size") from None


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


def _build(data: Any, parts: Sequence[Size]) -> Size:
    build = partial(_build, parts=parts)
    match data:
        case int() if not isinstance(data, bool):
            return data
        case ["dim", str(name), int(low), int() | None as high]:
            return Dim(name, low, high)
        case ["part", int(number)] if 0 <= number < len(parts):
            return parts[number]
        case ["+", *terms] if terms:
            return reduce(dims.add, map(build, terms))
        case ["*", *factors] if factors:
            return reduce(dims.multiply, map(build, factors))
        case ["//", left, right]:
            return dims.floor_divide(build(left), build(right))
        case ["%", left, right]:
            return dims.modulo(build(left), build(right))
        case ["clip", operand]:
            return dims.maximum(build(operand), 0)
    raise unexpected(data, "a size")


def _joined(operator: str, operands: list[Any]) -> Any:
    return operands[0] if len(operands) == 1 else [operator, *operands]


def check_dims(used: Iterable[str], known: Iterable[str], user: str) -> None:
    """Refuses a dim to which a run would give no value."""
    if unknown := {*used} - {*known}:
        raise Malformed(f"{user} names the unknown dim {min(unknown)!r}")


SIZE = _Size()
DTYPE = Choice({dtype.name: dtype for dtype in DType})


class _Type:
    """The type of a tensor or of a buffer."""

    _KIND = Choice({"tensor": TensorType, "buffer": BufferType})
    _SHAPE = Listed(SIZE)

    def write(self, value: ShapedType) -> dict[str, Any]:
        kind, shape = self._KIND.write(type(value)), self._SHAPE.write(value.shape)
        return {"kind": kind, "dtype": DTYPE.write(value.dtype), "shape": shape}

    def read(self, data: Any) -> Any:
        fields = read_fields(data, {"kind": self._KIND, "dtype": DTYPE, "shape": self._SHAPE})
        try:
            return fields["kind"](fields["dtype"], fields["shape"])
        except StagecError as error:
            raise Malformed(error.message) from None


class _Source:
    """A weight's name, or a constant's bytes."""

    def write(self, value: str | bytes) -> Any:
        return value if isinstance(value, str) else {"base64": base64.b64encode(value).decode()}

    def read(self, data: Any) -> str | bytes:
        if isinstance(data, str):
            return data
        try:
            return base64.b64decode(data["base64"], validate=True)
        except (ValueError, TypeError, KeyError):
            raise unexpected(data, "a weight's name or a constant") from None


TYPE = _Type()
SOURCE = _Source()
