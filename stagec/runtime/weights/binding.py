"""Turns weights into the one read-only block that a program's kernels read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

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


class Packed(NamedTuple):
    """Weights in the kernels' layout: one block, and where each stored item begins in it."""

    block: Array
    offsets: Sequence[int]


def pack_weights(
    program: Program,
    weights: Mapping[str, Array],
    recipes: Mapping[int, Plan],
    workspace: Workspace,
) -> Packed:
    """Copies or packs each weight into a new block, holding only one source at a time."""
    stored = program.stored
    pages = block_for_weights(sum(aligned(item.nbytes) for item in stored))
    block, offsets, start = pages.block, [0] * len(stored), 0
    with showing_progress(lambda: f"binding weights, {start >> 20} of {block.size >> 20} MiB"):
        # Large items come first, so that their sources are in memory while little else is.
        for position, item in sorted(enumerate(stored), key=lambda entry: -entry[1].nbytes):
            offsets[position], end = start, start + item.nbytes
            pages.reach(end)
            fill_item(block[start:end], item, weights, recipes, workspace)
            start = aligned(end)
            block[end:start] = 0  # The block may be exported, so a gap must not keep old contents.
    block.flags.writeable = False
    return Packed(block, offsets)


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
        (array,) = sources
        native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
        np.copyto(place.view(native).reshape(array.shape), array)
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
