"""The builder that an extension op's `cpu_kernel` is given."""

from __future__ import annotations

from typing import TYPE_CHECKING

from stagec.compiler.codegen.common.extension import KernelBuilder
from stagec.compiler.codegen.extensions.memory import Guard, Memory
from stagec.compiler.codegen.extensions.values import Val
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DTypeLike, as_dtype
from stagec.ir.types import as_shape

if TYPE_CHECKING:
    from stagec.compiler.codegen.cpu.kernel import Kernel as OwnCpuKernel


class CpuKernel(KernelBuilder):
    """Builds the code of one task on the CPU. Without a call of `tasks`, there is only one."""

    def __init__(self, kernel: OwnCpuKernel, guard: Guard) -> None:
        super().__init__(kernel, guard)
        self._kernel = kernel

    @dims.by_form
    def tasks(self, *counts: Size) -> list[Val]:
        """Makes a grid of tasks for the thread pool, and gives the running task's place in it.

        The place has a `Val` for each of `counts`. Call it once, outside loops and branches.
        """
        return self._places(self._kernel.split_into_tasks(*self._grid(counts)))

    def lanes(self, dtype: DTypeLike) -> int:
        """How many values of `dtype` a vector register holds."""
        return self._kernel.target.lanes(as_dtype(dtype))

    @dims.by_form
    def scratch(self, dtype: DTypeLike, *shape: Size) -> Memory:
        """Memory that only the running task uses. It starts as zeros, once for each task."""
        sizes = as_shape(shape)
        with self._builder.back_in(self._outermost):
            pointer = self._kernel.scratch(as_dtype(dtype), dims.product(sizes))
            pointer.clear(self._index(dims.product(sizes)))
        return self._memory(pointer, sizes)


def emit_cpu_kernel(kernel: OwnCpuKernel, guard: Guard) -> None:
    CpuKernel(kernel, guard)._emit(kernel, "cpu_kernel")
