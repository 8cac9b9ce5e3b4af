"""Finds the weights behind a packed block again, so that they can be packed for another CPU.

A callable keeps no second copy. Its weights may still be where they came from, and if packing only
moved them about, they are in the block. Either guess counts only if it packs to the same bytes.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

import numpy as np

from stagec.errors import StagecError
from stagec.ir.dtypes import Array
from stagec.ir.types import TensorType
from stagec.runtime.arrays.host import same_bytes
from stagec.runtime.executable import Executable
from stagec.runtime.program import Stored
from stagec.runtime.weights.binding import Packed
from stagec.runtime.weights.checks import check_weights

#: Every numeric dtype holds the digits of this base exactly.
_BASE = 128


def recover_weights(
    executable: Executable,
    packed: Packed,
    declared: Mapping[str, TensorType],
    snapshots: Mapping[str, Array],
    origin: Mapping[str, object],
) -> Mapping[str, Array] | None:
    """Named weights that `executable` packs as `packed`, if they can be found."""
    guesses = (
        partial(check_weights, declared, origin),
        partial(_unpack, executable, packed, declared, snapshots),
    )
    for guess in guesses:
        with suppress(StagecError):
            weights = guess()
            repacked = executable.pack(ChainMap(snapshots, weights))  # type: ignore[arg-type]
            if same_bytes(repacked.block, packed.block):
                return weights
    return None


def _unpack(
    executable: Executable,
    packed: Packed,
    declared: Mapping[str, TensorType],
    snapshots: Mapping[str, Array],
) -> dict[str, Array]:
    """Moves each element of the block back to the place that packing took it from."""
    zeros = {name: _zeros(type) for name, type in declared.items()}
    weights = {name: _zeros(type) for name, type in declared.items()}
    for item, start in zip(executable.program.stored, packed.offsets, strict=True):
        for name, weight in weights.items():
            if name not in item.sources or item.nbytes % weight.itemsize:
                continue
            elements = packed.block[start : start + item.nbytes].view(weight.dtype)
            if item.recipe is None:
                weight.reshape(-1)[:] = elements
            else:
                positions = _source_positions(executable, item, name, {**zeros, **snapshots})
                is_moved = (positions >= 1) & (positions <= weight.size)
                weight.reshape(-1)[positions[is_moved] - 1] = elements[is_moved]
    return weights


def _source_positions(
    executable: Executable, item: Stored, name: str, weights: Mapping[str, Array]
) -> Array:
    """For each element of `item`, the position in the weight `name` that it came from.

    Positions count from 1, and 0 is for none. They are found by packing a weight whose elements are
    their own positions, one digit at a time, since a narrow dtype cannot hold a large number.
    """
    weight = weights[name]
    counting = np.arange(1, weight.size + 1).reshape(weight.shape)
    positions, power = np.zeros(item.nbytes // weight.itemsize, np.int64), 1
    while power <= weight.size:
        digits = np.asarray(counting // power % _BASE).astype(weight.dtype)
        moved = executable.prepare(item, {**weights, name: digits}).view(weight.dtype)
        with np.errstate(all="ignore"):  # A recipe that computes may give anything.
            positions += moved.astype(np.int64) * power
        power *= _BASE
    return positions


def _zeros(type: TensorType) -> Array:
    return np.zeros([int(size) for size in type.shape], type.dtype.dtype)
