"""The data of unnamed weights: held in a module, or named by digest and found in this process."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
from mlir import ir

from stagec.errors import ParseError
from stagec.ir.dtypes import Array, as_dtype
from stagec.ir.mlir.attributes import read_attribute
from stagec.ir.mlir.elements import read_dense, write_dense
from stagec.ir.op import Op
from stagec.ir.ops import SNAPSHOT_PREFIX, Call, Weight
from stagec.ir.types import TensorType
from stagec.support.forks import lock_freed_by_fork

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
