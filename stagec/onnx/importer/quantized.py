"""Tensors of integer codes, with the scales and the zero points that say what those stand for."""

from __future__ import annotations

from typing import NamedTuple

from stagec import functional as F
from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.ir.dtypes import DType

_SHIFT = 128


class Codes(NamedTuple):
    """The integers `values - zero`. The zero point broadcasts against the values.

    The values may also be narrow floats, which have no zero point.
    """

    values: Tensor
    #: It has int32, or is an int if the model fixes it at one number.
    zero: Tensor | int = 0

    @property
    def is_symmetric(self) -> bool:
        return isinstance(self.zero, int) and self.zero == 0

    def centered(self) -> Tensor:
        wide = self.values if self.values.dtype.is_float else convert(self.values, DType.int32)
        return wide if self.is_symmetric else wide - self.zero

    def signed(self) -> Codes:
        """The same integers with int8 in place of uint8. A zero point of 128 then vanishes."""
        if self.values.dtype is not DType.uint8:
            return self
        return Codes(convert(self.values ^ _SHIFT, DType.int8), self.zero - _SHIFT)


class Quantized(NamedTuple):
    """The floats `codes * scale`. The scale broadcasts against the codes."""

    codes: Codes
    scale: Tensor

    def floats(self) -> Tensor:
        return convert(self.codes.centered(), self.scale.dtype) * self.scale

    def varying_axes(self) -> set[int]:
        """The axes along which the scale or the zero point changes, counted from the end."""
        shapes = [x.shape for x in (self.scale, self.codes.zero) if isinstance(x, Tensor)]
        return {axis for shape in shapes for axis in range(-len(shape), 0) if shape[axis] != 1}


def rounded_to(dtype: DType, x: Tensor, zero: Tensor | int) -> Tensor:
    """Rounds and adds the zero point. The cast from a float saturates."""
    whole = F.round(convert(x, x.dtype.widened))
    is_symmetric = isinstance(zero, int) and zero == 0
    return F.astype(whole if is_symmetric else whole + zero, dtype)
