"""How a window slides over the spatial axes, from the attributes of a convolution or a pool."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stagec import functional as F
from stagec.errors import ShapeError, UnsupportedError
from stagec.frontend.functions.arguments import one_of
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.trace import emit
from stagec.ir import dims, ops
from stagec.ir.dims import Shape, Size
from stagec.ir.op import Op
from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.importer.node import OnnxNode

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def auto_pad(node: OnnxNode) -> str:
    """Some exporters write the default as an empty string."""
    return one_of(node["auto_pad"] or "NOTSET", _AUTO_PADS, "auto_pad")


class Sliding(NamedTuple):
    """An entry in each field for each spatial axis."""

    window: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape

    @staticmethod
    def as_written(node: OnnxNode, window: Sequence[Size]) -> Sliding:
        """With the explicit `pads`."""
        if not all(isinstance(size, int) for size in window):
            raise UnsupportedError("its window has a dynamic size; fix it with dims=")
        rank = len(window)
        strides, dilations = (tuple(node[name] or [1] * rank) for name in ("strides", "dilations"))
        pads = tuple(node["pads"] or [0] * 2 * rank)
        if (len(strides), len(dilations), len(pads)) != (rank, rank, 2 * rank):
            raise InvalidModelError(f"its strides, dilations and pads must fit {rank} spatial axes")
        if min(*strides, *dilations) < 1:
            raise InvalidModelError("its strides and dilations must be positive")
        return Sliding(tuple(map(int, window)), strides, dilations, pads[:rank], pads[rank:])

    @staticmethod
    def of(node: OnnxNode, x: Tensor, window: Sequence[Size]) -> Sliding:
        """With the padding that `auto_pad` asks for."""
        if x.ndim != 2 + len(window) or not window:
            raise ShapeError(f"{x.type} does not have the {len(window)} spatial axes of the window")
        sliding = Sliding.as_written(node, window)
        mode = auto_pad(node)
        if mode == "NOTSET":
            return sliding
        totals = [
            0 if mode == "VALID" else dims.maximum((-size) % step + span - step, 0)
            for size, step, span in zip(x.shape[2:], sliding.strides, sliding.spans, strict=True)
        ]
        return sliding.padded_by(totals, is_upper=mode == "SAME_UPPER")

    def padded_by(self, totals: Sequence[Size], is_upper: bool) -> Sliding:
        """With half of each total on each side. An odd element goes last if `is_upper`."""
        small = tuple(dims.floor_divide(total, 2) for total in totals)
        large = tuple(map(dims.subtract, totals, small))
        before, after = (small, large) if is_upper else (large, small)
        return self._replace(before=before, after=after)

    @property
    def spans(self) -> list[int]:
        return [(n - 1) * gap + 1 for n, gap in zip(self.window, self.dilations, strict=True)]

    def planar(self) -> Sliding:
        """The same over two axes, for one or two."""
        if len(self.window) == 2:
            return self
        window, strides, dilations, before, after = self
        return Sliding((1, *window), (1, *strides), (1, *dilations), (0, *before), (0, *after))

    def windows(self, x: Tensor, fill: float) -> Tensor:
        """`[batch, channels, *positions, *window]`."""
        widths = [(0, 0), (0, 0), *zip(self.before, self.after, strict=True)]
        op = ops.Windows(tuple(range(2, x.ndim)), self.window, self.strides, self.dilations)
        return emit(op, F.pad(x, widths, constant_values=fill))


def on_plane(op: Op, *operands: Tensor) -> Tensor:
    """An op for images, on tensors with one or two spatial axes."""
    if operands[0].ndim == 4:
        return emit(op, *operands)
    return F.squeeze(emit(op, *(F.expand_dims(x, 2) for x in operands)), 2)
