"""Writes and reads the attributes of a module, such as its version, device and signature.

They also declare the snapshots, which are the data of unnamed weights. A module either holds that
data, or names it by a digest under which this process can find it again.
"""

from __future__ import annotations

import hashlib
import json
import weakref
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from mlir import ir

from stagec.errors import ParseError
from stagec.ir.dims import Dim
from stagec.ir.dtypes import Array, as_dtype
from stagec.ir.graph import Module
from stagec.ir.mlir import dialect
from stagec.ir.mlir.attributes import (
    named_attributes,
    read_attribute,
    read_dense,
    write_attribute,
    write_dense,
)
from stagec.ir.mlir.sizes import SizeWriter, parse_size
from stagec.ir.op import SHAPE, Op
from stagec.ir.ops import SNAPSHOT_PREFIX, Call, Weight
from stagec.ir.types import Accelerator, DeviceRef, TensorType
from stagec.support.process import lock_freed_by_fork

#: The name of a snapshot whose data is nowhere starts with this. It is an ordinary weight then.
MISSING_PREFIX = "missing_snapshot."

#: The arrays that were declared by digest, by digest and identity, for as long as they live.
_live: weakref.WeakValueDictionary[tuple[str, int], Array] = weakref.WeakValueDictionary()
_lock = lock_freed_by_fork()


def _type_of(array: Array) -> TensorType:
    return TensorType(as_dtype(array.dtype), array.shape)


def write_snapshot(array: Array, *, embed: bool, digest: bool) -> Any:
    """The attribute that declares a snapshot: its data, its digest, or neither."""
    if embed:
        return write_dense(array)
    return ir.StringAttr.get(declare_snapshot(array)) if digest else ir.UnitAttr.get()


def declare_snapshot(array: Array) -> str:
    """The digest by which a module may name `array`, for as long as that lives."""
    hasher = hashlib.sha256(_type_of(array)._key.encode())
    hasher.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    with _lock:
        _live[hasher.hexdigest(), id(array)] = array
    return hasher.hexdigest()


def _find(digest: str) -> Array | None:
    with _lock:
        return next((array for (known, _), array in _live.items() if known == digest), None)


class Snapshots:
    """The snapshots that a module declares: the data of those found, new names for the rest."""

    def __init__(self, declared: Mapping[str, Any]) -> None:
        self.arrays: dict[str, Array] = {}
        self._new_names: dict[str, str] = {}
        for name, attribute in declared.items():
            if not name.startswith(SNAPSHOT_PREFIX):
                raise ParseError(f"a snapshot's name starts with {SNAPSHOT_PREFIX!r}: {name!r}")
            if isinstance(attribute, ir.DenseElementsAttr):
                self.arrays[name] = read_dense(attribute)
            elif (digest := read_attribute(attribute, str | None, {})) is None:
                continue
            elif (array := _find(digest)) is not None:
                self.arrays[name] = array
            else:
                self._new_names[name] = MISSING_PREFIX + digest[:12]

    def resolve(self, op: Op) -> Op:
        """`op` with every snapshot that it names either checked against its data or renamed."""
        if isinstance(op, Call):
            ties = [tie._replace(target=self._name_for(tie.target)) for tie in op.ties]
            return op.replace(ties=tuple(ties))
        if not isinstance(op, Weight):
            return op
        array = self.arrays.get(op.weight_name)
        if array is not None and _type_of(array) != op.type:
            raise ParseError(f"{op.weight_name!r} holds {_type_of(array)}, not {op.type}")
        return op.replace(weight_name=self._name_for(op.weight_name))

    def _name_for(self, name: str) -> str:
        if name in self.arrays or not name.startswith(SNAPSHOT_PREFIX):
            return name
        return self._new_names.get(name, MISSING_PREFIX + name.removeprefix(SNAPSHOT_PREFIX))


_KNOWN = (
    dialect.VERSION,
    dialect.DEVICE,
    dialect.SIGNATURE,
    dialect.DIMS,
    dialect.SNAPSHOTS,
    dialect.OMITTED_WEIGHTS,
)


class Header(NamedTuple):
    """What the attributes of a module say. `bounded` holds the dims that have bounds."""

    device: DeviceRef
    signature: str | None
    bounded: dict[str, Dim]
    snapshots: Snapshots
    omitted_weights: frozenset[str]


def write_header(module: Module, sizes: SizeWriter, snapshots: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes of a module whose sizes `sizes` has spelled."""
    header = {
        dialect.VERSION: write_attribute(dialect.FORMAT_VERSION, int, sizes),
        dialect.DEVICE: write_attribute(_spell_device(module.device), str, sizes),
    }
    if module.signature is not None:
        header[dialect.SIGNATURE] = write_attribute(module.signature, str, sizes)
    bounds = {}
    for dim in sizes.named.values():
        ends = [dim.min] if dim.max is None else [dim.min, dim.max]
        if ends != [0]:
            bounds[str(dim)] = write_attribute(ends, SHAPE, sizes)
    if bounds:
        header[dialect.DIMS] = ir.DictAttr.get(bounds)
    if snapshots:
        header[dialect.SNAPSHOTS] = ir.DictAttr.get(dict(snapshots))
    if module.omitted_weights:
        names = sorted(module.omitted_weights)
        header[dialect.OMITTED_WEIGHTS] = write_attribute(names, tuple[str, ...], sizes)
    return header


def read_header(attributes: Mapping[str, Any]) -> Header:
    """The inverse of `write_header`. Every attribute may be left out."""

    def read(name: str, kind: type, default: Any) -> Any:
        return read_attribute(attributes[name], kind, {}) if name in attributes else default

    version = read(dialect.VERSION, int, dialect.FORMAT_VERSION)
    if not 1 <= version <= dialect.FORMAT_VERSION:
        raise ParseError(
            f"the module has format version {version}, and this stagec reads up to version "
            f"{dialect.FORMAT_VERSION}; read it with the stagec that wrote it, or a newer one"
        )
    refuse_unknown(attributes, _KNOWN)
    return Header(
        DeviceRef.parse(read(dialect.DEVICE, str, "cpu")),
        _checked_signature(read(dialect.SIGNATURE, str, None)),
        _read_bounds(_entries(attributes, dialect.DIMS)),
        Snapshots(_entries(attributes, dialect.SNAPSHOTS)),
        frozenset(read(dialect.OMITTED_WEIGHTS, tuple[str, ...], ())),
    )


def refuse_unknown(attributes: Collection[str], known: Collection[str]) -> None:
    """Refuses attributes that look like ours and would be ignored, such as a misspelled one."""
    for name in attributes:
        if name not in known and name.startswith("stage."):
            raise ParseError(f"there is no attribute {name!r} here")


def _entries(attributes: Mapping[str, Any], name: str) -> dict[str, Any]:
    if name not in attributes:
        return {}
    if not isinstance(attributes[name], ir.DictAttr):
        raise ParseError(f"{name} must be a dictionary")
    return named_attributes(attributes[name])


def _spell_device(device: DeviceRef) -> str:
    if not isinstance(device, Accelerator):
        return "cpu"
    return f"gpu:{device.id:d}" + (f":{device.arch}" if device.arch else "")


def _checked_signature(text: str | None) -> str | None:
    try:
        json.loads("null" if text is None else text)
    except ValueError as error:
        raise ParseError(f"{dialect.SIGNATURE} is not JSON: {error}") from None
    return text


def _read_bounds(entries: Mapping[str, Any]) -> dict[str, Dim]:
    bounded: dict[str, Dim] = {}
    for spelling, attribute in entries.items():
        dim, bounds = parse_size(spelling, {}), read_attribute(attribute, SHAPE, {})
        if not isinstance(dim, Dim) or dim.name is None:
            raise ParseError(f"only a named dim has bounds, not {spelling!r}")
        if dim.name in bounded:
            raise ParseError(f"dim {dim.name!r} has two sets of bounds")
        if len(bounds) not in (1, 2) or not all(isinstance(bound, int) for bound in bounds):
            raise ParseError(f"the bounds of {dim.name!r} are [min] or [min, max], not {attribute}")
        bounded[dim.name] = Dim(dim.name, *bounds)
    return bounded
