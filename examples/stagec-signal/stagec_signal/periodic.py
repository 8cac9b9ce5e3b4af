"""A periodic activation: an elemental rule, which fuses with its neighbors on any target."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from stagec import DType, Tensor
from stagec import functional as F
from stagec.extension import ExtensionOp, MathBuilder, OutputMeta, Shape, Val, apply


@dataclass(frozen=True)
class Snake(ExtensionOp):
    """`x + sin(frequency * x)**2 / frequency`."""

    frequency: float = 1.0

    family_id = "stagec_signal.snake.v1"
    input_count = output_count = 1

    def infer_output_meta(
        self, dtypes: Sequence[DType], shapes: Sequence[Shape]
    ) -> list[OutputMeta]:
        if not dtypes[0].is_float:
            raise TypeError(f"a float dtype is needed, not {dtypes[0]}")
        return [(dtypes[0], shapes[0])]

    def elemental(self, b: MathBuilder, x: Val) -> list[Val]:
        wave = b.sin(x * self.frequency)
        return [b.fma(wave * wave, 1 / self.frequency, x)]

    def expand(self, x: Tensor) -> list[Tensor]:
        """The same in ordinary ops, for `check` and for ONNX."""
        return [x + F.sin(x * self.frequency) ** 2 / self.frequency]


def snake(x: Tensor, frequency: float = 1.0) -> Tensor:
    """The Snake activation."""
    (y,) = apply(Snake(frequency), [x])
    return y
