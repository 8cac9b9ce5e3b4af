"""A filter with a finite impulse response: a whole kernel, for the CPU and for a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagec import DType, Tensor
from stagec.extension import (
    CpuKernel,
    ExtensionOp,
    GpuKernel,
    Memory,
    OutputMeta,
    Shape,
    Val,
    apply,
)

#: The outputs of one task: enough work to be worth handing to a thread.
_TASK_OUTPUTS = 4096
_THREADS = 256


@dataclass(frozen=True)
class Fir(ExtensionOp):
    """`y[row, i] = sum(x[row, i + t] * taps[t] for t in range(len(taps)))`."""

    family_id = "stagec_signal.fir.v1"
    input_count = 2
    output_count = 1

    def infer_output_meta(
        self, dtypes: Sequence[DType], shapes: Sequence[Shape]
    ) -> list[OutputMeta]:
        if dtypes[0] != dtypes[1] or not dtypes[0].is_float:
            raise TypeError(f"one float dtype is needed, not {dtypes[0]} and {dtypes[1]}")
        if [*map(len, shapes)] != [2, 1]:
            raise ValueError("the signals are a matrix, and the taps a vector")
        (rows, length), (count,) = shapes
        return [(dtypes[0], (rows, length - count + 1))]

    def cpu_kernel(self, k: CpuKernel, x: Memory, taps: Memory, y: Memory) -> None:
        (rows, length), lanes = y.shape, 4 * k.lanes(y.dtype)  # Four registers hide the latency.
        row, part = k.tasks(rows, (length + _TASK_OUTPUTS - 1) // _TASK_OUTPUTS)
        start = part * _TASK_OUTPUTS
        stop = k.minimum(start + _TASK_OUTPUTS, k.index(length))

        def write(i: Val, mask: Val | None) -> None:
            def step(t: Val, total: Val) -> list[Val]:
                return [k.fma(x.load((row, i + t), lanes, mask), taps[t], total)]

            (total,) = k.fold(0, taps.shape[0], [k.constant(0, y.dtype).spread(lanes)], step)
            y.store((row, i), total, mask)

        rest = stop - (stop - start) % lanes
        with k.loop(start, rest, lanes) as i:
            write(i, None)
        with k.when(rest < stop):
            write(rest, k.arange(lanes) < stop - rest)

    def gpu_kernel(self, k: GpuKernel, x: Memory, taps: Memory, y: Memory) -> None:
        rows, length = y.shape
        row, part, thread = k.blocks(rows, (length + _THREADS - 1) // _THREADS, threads=_THREADS)
        i = part * _THREADS + thread

        def step(t: Val, total: Val) -> list[Val]:
            return [k.fma(x[row, i + t], taps[t], total)]

        with k.when(i < k.index(length)):
            (y[row, i],) = k.fold(0, taps.shape[0], [k.constant(0, y.dtype)], step)

    def host_reference(self, x: NDArray[Any], taps: NDArray[Any]) -> list[NDArray[Any]]:
        """What `check` compares the kernels with."""
        windows = np.lib.stride_tricks.sliding_window_view(x.astype(np.float64), len(taps), 1)
        return [(windows @ taps.astype(np.float64)).astype(x.dtype)]


def fir(x: Tensor, taps: Tensor) -> Tensor:
    """Each row of `x` correlated with `taps`, where they overlap wholly."""
    (y,) = apply(Fir(), [x, taps])
    return y
