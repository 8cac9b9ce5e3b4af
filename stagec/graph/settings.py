"""An op's attributes as the settings that a node reports, and that `add_node` takes."""

from __future__ import annotations

import enum
import numbers
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from stagec.errors import InvalidTypeError, StagecError
from stagec.graph.errors import IntegerOverflowError, InvalidArgumentError
from stagec.graph.opcodes import OpCode
from stagec.ir import dims
from stagec.ir.dims import Dim, Size
from stagec.ir.dtypes import DType, as_dtype
from stagec.ir.graph import Graph
from stagec.ir.op import Op
from stagec.ir.ops import Elementwise
from stagec.ir.types import as_size

_KIND_NAMES = {
    bool: "a bool",
    int: "an int",
    float: "a number",
    Dim: "a Dim",
    DType: "a dtype",
    str: "a str",
}


def reported_settings(op: Op) -> dict[str, Any]:
    """The settings of `op`: sequences are lists, and a body is its name."""
    kinds = _setting_kinds(type(op))
    return {name: _reported(x) for name, x in op.stated_attributes.items() if name in kinds}


def _setting_kinds(cls: type[Op]) -> dict[str, Any]:
    """The annotation of each field, but for those that the op code or the fed ports tell."""
    if cls is Elementwise:
        return {}
    return {name: kind for name, kind in cls.field_kinds().items() if name not in cls.operand_flags}


def _reported(value: object) -> object:
    if isinstance(value, Graph):
        return value.name
    return list(value) if isinstance(value, tuple) else value


def read_settings(
    cls: type[Op],
    code: OpCode,
    given: Mapping[str, object],
    sizes: Callable[[], Mapping[str, Size]],
) -> dict[str, Any]:
    """The fields of `cls` that `given` sets. `sizes` gives the dims that they may name."""
    kinds = _setting_kinds(cls)
    plain = {name: _plain(name, value) for name, value in given.items()}
    fields = {}
    for name, value in plain.items():
        if name not in kinds:
            known = f"its settings are {', '.join(kinds)}" if kinds else "it has none"
            raise InvalidArgumentError(f"{code.name} has no setting {name!r}; {known}")
        try:
            fields[name] = _read(value, kinds[name], sizes)
        except _WrongKind:
            raise InvalidArgumentError(
                f"the setting {name!r} of {code.name} takes {_describe(kinds[name])}, "
                f"not {given[name]!r:.80}"
            ) from None
    return fields


def known_size(size: Size, known: Mapping[str, Size]) -> Size:
    """`size` over the `known` dims. A dim without bounds of its own takes theirs."""
    for name, atom in dims.symbols(size).items():
        if name not in known:
            raise InvalidArgumentError(f"no input of the graph tells the dim {name!r}")
        if dims.from_atom(atom) not in (known[name], Dim(name)):
            raise InvalidArgumentError(f"the graph has the dim {name!r} with other bounds")
    return dims.substitute(size, known)


class _WrongKind(Exception):
    """A setting's value is not of the kind that its field has."""


def _plain(name: str, value: object) -> object:
    """`value` in Python's own types. Refuses what is no setting of any op."""
    if isinstance(value, list | tuple):
        return tuple([_plain(name, entry) for entry in value])
    if isinstance(value, DType | np.dtype | type | Dim | None):
        return value
    if isinstance(value, enum.Enum) or not isinstance(value, str | numbers.Real | np.bool_):
        raise InvalidTypeError(f"no op takes a {type(value).__name__}, as the setting {name!r} is")
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, numbers.Integral):
        number = int(value)
        if not -(2**63) <= number < 2**64:
            raise IntegerOverflowError(f"the setting {name!r} does not fit in 64 bits")
        # The upper half of uint64 stands for the int64 with the same bits.
        return number - 2**64 if number >= 2**63 else number
    return value if isinstance(value, str) else float(value)


def _read(value: Any, kind: Any, sizes: Callable[[], Mapping[str, Size]]) -> object:
    origin, choices = typing.get_origin(kind), typing.get_args(kind)
    if origin is tuple and isinstance(value, tuple):
        return tuple([_read(entry, choices[0], sizes) for entry in value])
    if origin is Literal and isinstance(value, str) and value.lower() in choices:
        return value.lower()
    if origin is tuple or origin is Literal:
        raise _WrongKind
    choices = choices or (kind,)
    if Dim in choices and isinstance(value, Dim | str) and value != "":
        return known_size(as_size(value), sizes())
    if type(value) in choices:
        return value
    if float in choices and type(value) is int:
        return float(value)
    if DType in choices and isinstance(value, str | np.dtype | type):
        try:
            return as_dtype(value)
        except StagecError:
            pass
    raise _WrongKind


def _describe(kind: Any) -> str:
    origin, choices = typing.get_origin(kind), typing.get_args(kind)
    if origin is tuple:
        return f"a list, each entry {_describe(choices[0])}"
    if origin is Literal:
        return " or ".join(map(repr, choices))
    return " or ".join(_KIND_NAMES.get(choice, "None") for choice in choices or (kind,))
