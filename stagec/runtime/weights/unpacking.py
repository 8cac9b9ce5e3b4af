"""Finds the weights behind a packed block again, so that they can be packed for another CPU.

A callable keeps no second copy. So this tries the mapping that was bound, and then tries to undo
the packing, which works if that only moved elements. A guess counts if it packs to the same bytes.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import partial

import numpy as np

from stagec.errors import StagecError
from stagec.ir.dtypes import Array
from stagec.ir.types import TensorType
from stagec.runtime.arrays.host import same_bytes
from stagec.runtime.arrays.memory import allocate_block
from stagec.runtime.function import UnboundFunction
from stagec.runtime.program import Stored
from stagec.runtime.weights.binding import Packed, Packer
from stagec.runtime.weights.checks import check_weights

#: Every numeric dtype holds the digits of this base exactly.
_BASE = 128


def recover_weights(
    program: UnboundFunction, packed: Packed, origin: Mapping[str, object]
) -> Mapping[str, Array] | None:
    """Named weights that `program` packs as `packed`, if they can be found."""
    guesses = partial(check_weights, program.weights, origin), partial(_unpack, program, packed)
    for guess in guesses:
        with suppress(StagecError):
            weights = guess()
            repacked = program.executable.packer().pack(program.with_snapshots(weights))
            if same_bytes(repacked.block, packed.block):
                return weights
    return None


def _unpack(program: UnboundFunction, packed: Packed) -> Mapping[str, Array]:
    """Moves each element of the block back to the place that packing took it from."""
    zeros = {name: _zeros(type) for name, type in program.weights.items()}
    weights = {name: _zeros(type) for name, type in program.weights.items()}
    packer = program.executable.packer()
    for item, start in zip(program.executable.program.stored, packed.offsets, strict=True):
        for name, weight in weights.items():
            if name not in item.sources or item.nbytes % weight.itemsize:
                continue
            elements = packed.block[start : start + item.nbytes].view(weight.dtype)
            if item.recipe is None:
                weight.reshape(-1)[:] = elements
            else:
                positions = _source_positions(packer, item, name, program.with_snapshots(zeros))
                is_moved = (positions >= 1) & (positions <= weight.size)
                weight.reshape(-1)[positions[is_moved] - 1] = elements[is_moved]
    return check_weights(program.weights, weights)


def _source_positions(
    packer: Packer, item: Stored, name: str, weights: Mapping[str, Array]
) -> Array:
    """For each element of `item`, the position in the weight `name` that it came from.

    Positions count from 1, and 0 is for none. They are found by packing a weight whose elements are
    their own positions, one digit at a time, since a narrow dtype cannot hold a large number.
    """
    weight = weights[name]
    counting = np.arange(1, weight.size + 1).reshape(weight.shape)
    positions, power = np.zeros(item.nbytes // weight.itemsize, np.int64), 1
    place = allocate_block(item.nbytes, "a packed weight")[: item.nbytes]
    while power <= weight.size:
        digits = np.asarray(counting // power % _BASE).astype(weight.dtype)
        packer.fill(place, item, {**weights, name: digits})
        with np.errstate(all="ignore"):  # A recipe that computes may give anything.
            positions += place.view(weight.dtype).astype(np.int64) * power
        power *= _BASE
    return positions


def _zeros(type: TensorType) -> Array:
    return np.zeros([int(size) for size in type.shape], type.dtype.dtype)
