"""Turns weights into the one read-only block that a program's kernels read."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import numpy as np

from stagec.ir.dtypes import Array
from stagec.runtime.memory import allocate_block
from stagec.runtime.program import Program, aligned
from stagec.runtime.workspace import Plan, Workspace


def stored_offsets(program: Program) -> list[int]:
    """Where each stored item begins in the block, and then the block's size."""
    return list(itertools.accumulate((aligned(item.nbytes) for item in program.stored), initial=0))


def pack_weights(
    program: Program,
    weights: Mapping[str, Array],
    recipes: Mapping[int, Plan],
    workspace: Workspace,
) -> Array:
    """Copies or packs each weight into a new block, holding only one source at a time."""
    offsets = stored_offsets(program)
    block = allocate_block(offsets[-1], "the weights")
    for item, start in zip(program.stored, offsets, strict=False):
        place = block[start : start + item.nbytes]
        sources = [
            np.frombuffer(source, np.uint8) if isinstance(source, bytes) else weights[source]
            for source in item.sources
        ]
        if item.recipe is None:
            np.copyto(place.view(_native(sources[0])).reshape(sources[0].shape), sources[0])
        else:
            inputs = [np.require(source, _native(source), ["C", "A"]) for source in sources]
            workspace.run(recipes[item.recipe], [*inputs, place])
    block.flags.writeable = False
    return block


def _native(array: Array) -> np.dtype[np.generic]:
    return array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
