"""The layer that resizes images, with PyTorch's arguments."""

from __future__ import annotations

from collections.abc import Sequence

from stagec import functional as F
from stagec.frontend.functions.arguments import ShapeLike, one_of
from stagec.frontend.functions.resampling import MODES
from stagec.frontend.tensor import Tensor
from stagec.nn.weightless import Weightless


class Upsample(Weightless):
    """`F.interpolate` to a `size` or by a `scale_factor`, which may also shrink."""

    def __init__(
        self,
        size: ShapeLike | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        self.size, self.scale_factor = size, scale_factor
        self.mode = one_of(mode, list(MODES), "mode")
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, x: Tensor) -> Tensor:
        settings = self.mode, self.align_corners, self.recompute_scale_factor
        return F.interpolate(x, self.size, self.scale_factor, *settings)
