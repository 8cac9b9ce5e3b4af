"""Turns weights into the one read-only block that a program's kernels read."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from stagec.errors import Location, OutOfRangeError, WeightError
from stagec.ir.dtypes import Array
from stagec.ir.ops.sources import SNAPSHOT_PREFIX
from stagec.runtime.arrays.host import dense
from stagec.runtime.arrays.memory import aligned
from stagec.runtime.cpu.workspace import Workspace, pack_arguments
from stagec.runtime.program import Plan, Program, Stored
from stagec.runtime.weights.pages import block_for_weights
from stagec.support.progress import showing_progress


def stored_offsets(program: Program) -> list[int]:
    """Where each stored item begins in the block, and then the block's size."""
    offsets = [0] * (len(program.stored) + 1)
    for position in _filling_order(program):
        offsets[position] = offsets[-1]
        offsets[-1] += aligned(program.stored[position].nbytes)
    return offsets


def _filling_order(program: Program) -> list[int]:
    """Large items come first, so that their sources are in memory while little else is."""
    return sorted(range(len(program.stored)), key=lambda i: -program.stored[i].nbytes)


def pack_weights(
    program: Program,
    weights: Mapping[str, Array],
    recipes: Mapping[int, Plan],
    workspace: Workspace,
) -> Array:
    """Copies or packs each weight into a new block, holding only one source at a time."""
    offsets = stored_offsets(program)
    pages = block_for_weights(offsets[-1])
    block, filled = pages.block, 0
    with showing_progress(lambda: f"binding weights, {filled >> 20} of {block.size >> 20} MiB"):
        for position in _filling_order(program):
            item, filled = program.stored[position], offsets[position]
            pages.reach(filled + item.nbytes)
            fill_item(block[filled : filled + item.nbytes], item, weights, recipes, workspace)
            # The block may be exported, so its gaps must not keep what the memory held before.
            block[filled + item.nbytes : filled + aligned(item.nbytes)] = 0
    block.flags.writeable = False
    return block


def fill_item(
    place: Array,
    item: Stored,
    weights: Mapping[str, Array],
    recipes: Mapping[int, Plan],
    workspace: Workspace,
) -> None:
    """Writes one stored item into the bytes of `place`."""
    sources = [
        np.frombuffer(source, np.uint8) if isinstance(source, bytes) else weights[source]
        for source in item.sources
    ]
    if item.recipe is None:
        np.copyto(place.view(_native(sources[0])).reshape(sources[0].shape), sources[0])
    else:
        inputs = [dense(source) for source in sources]
        try:
            workspace.run(recipes[item.recipe], pack_arguments([*inputs, place]))
        except OutOfRangeError as error:  # A recipe checks only that its format holds the values.
            raise _unquantizable(item, inputs, error.location) from None


def _unquantizable(item: Stored, inputs: list[Array], location: Location | None) -> WeightError:
    """Blames the source with the largest magnitude, since several may be stored together."""
    peaks = {
        source: float(np.abs(array).max(initial=0))
        for source, array in zip(item.sources, inputs, strict=True)
        if isinstance(source, str) and not source.startswith(SNAPSHOT_PREFIX)
    }
    reason = "float16 ends at 65504, and int8 and int4 need finite numbers; use another format"
    if not peaks:
        return WeightError(f"a captured array cannot be quantized: {reason}", location)
    name = list(peaks)[np.argmax([*peaks.values()])]
    return WeightError(
        f"weight {name!r}, whose largest magnitude is {peaks[name]:g}, cannot be quantized as the "
        f"program uses it: {reason}, or keep it with Quantization(..., skip=[{name!r}])",
        location,
    )


def _native(array: Array) -> np.dtype[np.generic]:
    return array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
