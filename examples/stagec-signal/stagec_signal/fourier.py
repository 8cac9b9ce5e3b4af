"""A fast Fourier transform in NumPy: a host reference with a cached plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stagec import DType, Tensor
from stagec import functional as F
from stagec.extension import ExtensionOp, OutputMeta, Shape, apply, cached, require_equal


class Stage(NamedTuple):
    """Joins `radix` transforms of one length into a longer one."""

    twiddles: NDArray[Any]  # [radix, length]
    butterfly: NDArray[Any]  # [radix, radix]


def make_plan(size: int, sign: int) -> list[Stage]:
    """The stages of a mixed-radix Cooley-Tukey transform: one for each prime factor."""
    stages = []
    while size > 1:
        radix = next(factor for factor in range(2, size + 1) if size % factor == 0)
        turns = sign * 2j * np.pi * np.arange(radix)[:, None]
        twiddles = np.exp(turns * np.arange(size // radix) / size)
        stages.append(Stage(twiddles, np.exp(turns * np.arange(radix) / radix)))
        size //= radix
    return stages


def transform(x: NDArray[Any], plan: Sequence[Stage]) -> NDArray[Any]:
    if not plan:
        return x
    (twiddles, butterfly), *rest = plan
    radix, length = twiddles.shape
    parts = transform(x.reshape(*x.shape[:-1], length, radix).swapaxes(-1, -2), rest)
    joined: NDArray[Any] = butterfly @ (parts * twiddles)
    return joined.reshape(x.shape)


@dataclass(frozen=True)
class Fft(ExtensionOp):
    """The transform along the last axis, from real and imaginary parts to the same."""

    inverse: bool = False

    family_id = "stagec_signal.fft.v1"
    input_count = output_count = 2

    def infer_output_meta(
        self, dtypes: Sequence[DType], shapes: Sequence[Shape]
    ) -> list[OutputMeta]:
        if dtypes[0] != dtypes[1] or not dtypes[0].is_float:
            raise TypeError(f"both parts need one float dtype, not {dtypes[0]} and {dtypes[1]}")
        shape = require_equal(shapes[0], shapes[1], "the real and imaginary parts differ")
        if not shape:
            raise ValueError("a scalar has no axis to transform")
        return [(dtypes[0], shape)] * 2

    def host_reference(self, real: NDArray[Any], imaginary: NDArray[Any]) -> list[NDArray[Any]]:
        size = real.shape[-1]
        plan = cached(size, lambda: make_plan(size, 1 if self.inverse else -1))
        spectrum = transform(real.astype(np.float64) + 1j * imaginary.astype(np.float64), plan)
        if self.inverse:
            spectrum /= max(size, 1)
        return [spectrum.real.astype(real.dtype), spectrum.imag.astype(real.dtype)]

    def batch(self, parts: Sequence[Tensor], mapped: Sequence[bool]) -> list[Tensor]:
        return apply(self, F.broadcast_arrays(*parts))


def fft(real: Tensor, imaginary: Tensor | None = None, *, inverse: bool = False) -> list[Tensor]:
    """The real and the imaginary part of the transform along the last axis."""
    return apply(Fft(inverse), [real, F.zeros_like(real) if imaginary is None else imaginary])
