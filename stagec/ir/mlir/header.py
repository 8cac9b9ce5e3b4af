"""Writes and reads the attributes of a module, such as its version, device and signature.

These attributes also declare the snapshots, which are the data of unnamed weights. A module either
holds that data, or names it by a digest under which this process can find it again.
"""

from __future__ import annotations

import hashlib
import json
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
from mlir import ir

from stagec.errors import ParseError
from stagec.ir import dims
from stagec.ir.dims import Dim
from stagec.ir.dtypes import Array
from stagec.ir.graph import Module
from stagec.ir.mlir.attributes import (
    read_attribute,
    read_attributes,
    write_attribute,
    write_attributes,
)
from stagec.ir.mlir.dialect import FORMAT_VERSION
from stagec.ir.mlir.sizes import SizeWriter, parse_size
from stagec.ir.op import SHAPE, Op
from stagec.ir.ops import SNAPSHOT_PREFIX, Call, Weight
from stagec.ir.types import Accelerator, DeviceRef, TensorType
from stagec.support.process import lock_freed_by_fork

#: The kind of each attribute of a module. Any of them may be left out.
_KINDS = {
    "stage.version": int,
    "stage.device": str,
    "stage.signature": str,
    "stage.dims": dict,
    "stage.snapshots": dict,
    "stage.omitted_weights": tuple[str, ...],
}

#: A snapshot whose data cannot be found becomes an ordinary weight, whose name starts with this.
_MISSING_PREFIX = "missing_snapshot."

#: The arrays that were declared by digest, by digest and identity, for as long as they live.
_live: weakref.WeakValueDictionary[tuple[str, int], Array] = weakref.WeakValueDictionary()
_lock = lock_freed_by_fork()


def _type_of(array: Array) -> TensorType:
    return TensorType(array.dtype, array.shape)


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


def write_header(module: Module, sizes: SizeWriter, *, embed: bool, digest: bool) -> dict[str, Any]:
    """The attributes of a module, once `sizes` has spelled all of its sizes.

    Each snapshot is declared by its data (`embed`), by its `digest`, or by its name alone.
    """

    def declaration(array: Array) -> Any:
        if embed:
            return write_attribute(array, np.ndarray, sizes)
        return write_attribute(declare_snapshot(array) if digest else None, str | None, sizes)

    bounds = {}
    for dim in sizes.named.values():
        ends = [dim.min] if dim.max is None else [dim.min, dim.max]
        if ends != [0]:
            bounds[str(dim)] = write_attribute(ends, SHAPE, sizes)
    header = {
        "stage.version": FORMAT_VERSION,
        "stage.device": _spell_device(module.device),
        "stage.signature": module.signature,
        "stage.dims": bounds,
        "stage.snapshots": {name: declaration(array) for name, array in module.snapshots.items()},
        "stage.omitted_weights": sorted(module.omitted_weights),
    }
    return write_attributes({name: value for name, value in header.items() if value}, _KINDS, sizes)


def _spell_device(device: DeviceRef) -> str:
    if not isinstance(device, Accelerator):
        return "cpu"
    return f"gpu:{device.id:d}" + (f":{device.arch}" if device.arch else "")


class Header:
    """What the attributes of an MLIR module say."""

    def __init__(self, operation: Any) -> None:
        _check_version(operation)  # First, since a newer format may have other attributes.
        values = read_attributes(operation, _KINDS, {})
        self.device = DeviceRef.parse(values.get("stage.device", "cpu"))
        self.signature = _checked_signature(values.get("stage.signature"))
        self.omitted_weights = frozenset(values.get("stage.omitted_weights", ()))
        #: The dims that have bounds, by name.
        self.bounded = _read_bounds(values.get("stage.dims", {}))
        #: The data of the snapshots that were found.
        self.snapshots: dict[str, Array] = {}
        self._new_names: dict[str, str] = {}
        for name, attribute in values.get("stage.snapshots", {}).items():
            self._read_snapshot(name, attribute)

    def _read_snapshot(self, name: str, attribute: Any) -> None:
        if not name.startswith(SNAPSHOT_PREFIX):
            raise ParseError(f"a snapshot's name starts with {SNAPSHOT_PREFIX!r}: {name!r}")
        if isinstance(attribute, ir.DenseElementsAttr):
            self.snapshots[name] = read_attribute(attribute, np.ndarray, {})
        elif (digest := read_attribute(attribute, str | None, {})) is not None:
            if (array := _find(digest)) is not None:
                self.snapshots[name] = array
            else:
                self._new_names[name] = _MISSING_PREFIX + digest[:12]

    def resolve_snapshots(self, op: Op) -> Op:
        """`op` with every snapshot that it names either checked against its data or renamed."""
        if isinstance(op, Call):
            ties = [tie._replace(target=self._name_for(tie.target)) for tie in op.ties]
            return op.replace(ties=tuple(ties))
        if not isinstance(op, Weight):
            return op
        array = self.snapshots.get(op.weight_name)
        if array is not None and _type_of(array) != op.type:
            raise ParseError(f"{op.weight_name!r} holds {_type_of(array)}, not {op.type}")
        return op.replace(weight_name=self._name_for(op.weight_name))

    def _name_for(self, name: str) -> str:
        if name in self.snapshots or not name.startswith(SNAPSHOT_PREFIX):
            return name
        return self._new_names.get(name, _MISSING_PREFIX + name.removeprefix(SNAPSHOT_PREFIX))


def _check_version(operation: Any) -> None:
    if "stage.version" in operation.attributes:
        version = read_attribute(operation.attributes["stage.version"], int, {})
        if not 1 <= version <= FORMAT_VERSION:
            raise ParseError(
                f"the module has format version {version}, and this stagec reads up to version "
                f"{FORMAT_VERSION}; read it with the stagec that wrote it, or a newer one"
            )


def _checked_signature(text: str | None) -> str | None:
    try:
        json.loads("null" if text is None else text)
    except ValueError as error:
        raise ParseError(f"stage.signature is not JSON: {error}") from None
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
        bounded[dim.name] = dims.symbol(dim.name, dims.checked_bounds(dim.name, *bounds))
    return bounded
