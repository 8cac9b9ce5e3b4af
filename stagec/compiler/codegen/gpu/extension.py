"""The builder that an extension op's `gpu_kernel` is given."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val as OwnVal
from stagec.compiler.codegen.common.extension import KernelBuilder
from stagec.compiler.codegen.extensions.memory import Guard, Memory
from stagec.compiler.codegen.extensions.values import Val, as_own
from stagec.errors import InvalidValueError, ShapeError
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DTypeLike, as_dtype
from stagec.ir.types import as_shape

if TYPE_CHECKING:
    from stagec.compiler.codegen.gpu.kernel import GpuKernel as OwnGpuKernel

_BLOCK_THREADS = (32, 64, 128, 256, 512, 1024)
#: What a block may have on every GPU, without asking for more.
_MOST_SHARED_BYTES = 48 << 10


class GpuKernel(KernelBuilder):
    """Builds the code of one thread on a GPU. A kernel must make its grid with `blocks`."""

    def __init__(self, kernel: OwnGpuKernel, guard: Guard) -> None:
        super().__init__(kernel, guard)
        self._kernel = kernel
        #: The shared memory that waits to be cleared until there are threads, with its length.
        self._uncleared: list[tuple[Ptr, int]] = []

    @dims.by_form
    def blocks(self, *counts: Size, threads: int) -> list[Val]:
        """Makes a grid of blocks. Gives the running block's place, then the thread's number.

        The place has a `Val` for each of `counts`. Each block has `threads` threads, which is a
        power of two from 32 to 1024. Call it once, outside loops and branches.
        """
        if type(threads) is not int or threads not in _BLOCK_THREADS:
            raise InvalidValueError(f"a block has one of {_BLOCK_THREADS} threads, not {threads!r}")
        place = self._kernel.grid(threads, *self._grid(counts))
        self._clear_shared()
        return self._places([*place, self._kernel.thread])

    @dims.by_form
    def shared(self, dtype: DTypeLike, *shape: int) -> Memory:
        """Memory of a fixed shape that the threads of a block share, up to 48 KiB in all.

        It starts as zeros, once for each block.
        """
        sizes = as_shape(shape)
        if not isinstance(count := dims.product(sizes), int):
            raise ShapeError(f"shared memory has a fixed size, not {count}")
        with self._builder.back_in(self._outermost):
            pointer = self._kernel.shared(as_dtype(dtype), count)
        if (needed := self._kernel.shared_bytes) > _MOST_SHARED_BYTES:
            raise InvalidValueError(
                f"a block shares up to {_MOST_SHARED_BYTES} bytes, not {needed}"
            )
        self._uncleared.append((pointer, count))
        if self._is_split:
            self._clear_shared()
        return self._memory(pointer, sizes)

    def _clear_shared(self) -> None:
        b, kernel = self._builder, self._kernel
        with self._builder.back_in(self._outermost):
            for pointer, count in self._uncleared:
                with b.loop(self._index(kernel.thread), count, kernel.threads) as i:
                    pointer[i] = 0
                kernel.barrier()
        self._uncleared.clear()

    def barrier(self) -> None:
        """Waits for every thread of the block. All of them must reach it."""
        self._kernel.barrier()

    @dims.by_form
    def reduce_block(self, x: Val, combine: Callable[[Val, Val], Val]) -> Val:
        """The scalar `x` folded over the block, by a function such as `k.add`.

        Every thread must take part, and each gets the result.
        """
        if not self._is_split or x.lanes != 1:
            raise InvalidValueError("reduce_block takes a scalar, after blocks() has been called")

        def combined(a: OwnVal, b: OwnVal) -> OwnVal:
            return as_own(self._builder, combine(Val(a), Val(b)), x.dtype)

        return Val(self._kernel.block_reduce(x._own, combined))

    def _check_end(self) -> None:
        super()._check_end()
        if not self._is_split:
            raise InvalidValueError("a GPU's kernel must make its grid with blocks()")


def emit_gpu_kernel(kernel: OwnGpuKernel, guard: Guard) -> None:
    GpuKernel(kernel, guard)._emit(kernel, "gpu_kernel")
