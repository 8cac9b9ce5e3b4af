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
from stagec.runtime.program import Plan, Stored
from stagec.runtime.weights.pages import block_for_weights
from stagec.support.progress import showing_progress


class Packed(NamedTuple):
    """Weights in the kernels' layout: one block, and where each stored item begins in it."""

    block: Array
    offsets: Sequence[int]


class Packer:
    """Makes a program's stored items from weights. `recipes` has a plan for each recipe."""

    def __init__(self, stored: Sequence[Stored], recipes: Mapping[int, Plan], workspace: Workspace):
        self._stored, self._recipes, self._workspace = stored, recipes, workspace

    def pack(self, weights: Mapping[str, Array]) -> Packed:
        """Puts every item into a new block, holding only one item's sources at a time."""
        pages = block_for_weights(sum(aligned(item.nbytes) for item in self._stored))
        block, offsets, start = pages.block, [0] * len(self._stored), 0
        # Large items come first, so that their sources are in memory while little else is.
        by_size = sorted(enumerate(self._stored), key=lambda x: (-x[1].nbytes, x[1].recipe or 0))
        with showing_progress(lambda: f"binding weights, {start >> 20} of {block.size >> 20} MiB"):
            for position, item in by_size:
                offsets[position], end = start, start + item.nbytes
                pages.reach(end)
                self.fill(block[start:end], item, weights)
                start = aligned(end)
                if start > end:
                    block[end:start] = 0  # An export must not leak what the memory held before.
        block.flags.writeable = False
        return Packed(block, offsets)

    def fill(self, place: Array, item: Stored, weights: Mapping[str, Array]) -> None:
        """Writes one item into the bytes of `place`."""
        sources = [
            np.frombuffer(source, np.uint8) if isinstance(source, bytes) else weights[source]
            for source in item.sources
        ]
        if item.recipe is None:
            (array,) = sources
            native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
            np.ndarray(array.shape, native, place)[...] = array
            return
        inputs = [dense(source) for source in sources]
        try:
            self._workspace.run(self._recipes[item.recipe], pack_arguments([*inputs, place]))
        except OutOfRangeError as error:  # A recipe checks only that its format holds the values.
            if all(array.dtype.kind in "iu" for array in inputs):
                raise _too_wide(item, error.location) from None
            raise _unquantizable(item, inputs, error.location) from None


def _too_wide(item: Stored, location: Location | None) -> WeightError:
    name = next(source for source in item.sources if isinstance(source, str))
    return WeightError(
        f"weight {name!r} has numbers beyond 7 bits, but the program was compiled from an ONNX "
        "model in which it had none; load a model that holds the new weights instead",
        location,
    )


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
