"""Keeps a mapping of weights from changing, for `jit` and graphs, which bind it many times."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

import numpy as np

from stagec.errors import WeightError
from stagec.ir.dtypes import Array
from stagec.runtime.arrays.host import dense
from stagec.runtime.arrays.memory import allocating
from stagec.runtime.weights.checkpoint import Checkpoint, LazyMapping
from stagec.runtime.weights.checks import StableMapping, as_array, check_is_mapping


def fixed(weights: Mapping[str, object]) -> Mapping[str, object]:
    """A mapping in which no weight ever has another value than at its first lookup.

    A checkpoint is one already, as it refuses to read a file that has changed.
    """
    check_is_mapping(weights)
    if isinstance(weights, Checkpoint | _Copied | _Verified):
        return weights
    return _Copied(dict(weights)) if isinstance(weights, dict) else _Verified(weights)


class _Copied(LazyMapping[object], StableMapping):
    """Even a read-only array is copied: it may be a view of a file, or of a writable array."""

    def __init__(self, source: dict[str, object]) -> None:
        super().__init__(source)
        self._source = source
        self._copied: set[str] = set()

    def __getitem__(self, name: str) -> object:
        if name not in self._copied:
            self._source[name] = _copy(name, self._source[name])
            self._copied.add(name)
        return self._source[name]


def _copy(name: str, weight: object) -> Array:
    if hasattr(weight, "_frozen_memory"):  # A tensor copies its memory only before a write.
        frozen: Array = weight._frozen_memory()
        return frozen
    array = as_array(name, weight)
    with allocating(array.nbytes, f"a copy of weight {name!r}"):
        copy = array.copy(order="K")
    copy.flags.writeable = False
    return copy


class _Verified(LazyMapping[object]):
    """A mapping that is no dict may hold more than memory does, so only digests are kept."""

    def __init__(self, source: Mapping[str, object]) -> None:
        super().__init__(source)
        self._source = source
        self._digests: dict[str, bytes] = {}

    def __getitem__(self, name: str) -> Array:
        array = as_array(name, self._source[name])
        digest = hashlib.sha256(dense(array).reshape(-1).view(np.uint8).data).digest()
        if self._digests.setdefault(name, digest) != digest:
            raise WeightError(
                f"weight {name!r} has changed in its {type(self._source).__name__} since that was "
                "bound; bind the weights again, or bind dict(weights), which is copied"
            )
        return array
