"""A weight that is still in a block format of GGUF."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from stagec.errors import InvalidValueError
from stagec.ir.dtypes import Array
from stagec.ir.types import format_shape
from stagec.runtime.arrays import dlpack
from stagec.runtime.arrays.memory import allocating
from stagec.support.process import importing


class BlockArray(NDArrayOperatorsMixin):
    """A read-only float32 array that is held as the blocks of a GGUF file.

    Compiling and binding keep its format. Picking rows gives another `BlockArray`. Any other use,
    such as `np.asarray`, an operator or a method of NumPy's arrays, works on the exact numbers.
    """

    dtype = np.dtype(np.float32)

    def __init__(self, format: str, blocks: Array, row_length: int) -> None:
        #: The name of the format in GGUF, such as "Q4_K".
        self.block_format = format
        #: The bytes of each row, as the file has them.
        self.blocks = blocks.view()
        self.blocks.flags.writeable = False
        self.shape = (*blocks.shape[:-1], row_length)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of its blocks."""
        return self.blocks.nbytes

    def copy(self, order: str = "C") -> BlockArray:
        """It takes NumPy's `order`, but the blocks of a row always lie together."""
        return BlockArray(self.block_format, self.blocks.copy(), self.shape[-1])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        picks_rows = isinstance(index, int | np.integer | slice | list | np.ndarray)
        if picks_rows and np.ndim(index) <= 1 < self.ndim:
            return BlockArray(self.block_format, self.blocks[index], self.shape[-1])
        return np.asarray(self)[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise InvalidValueError(f"the numbers of a weight in {self.block_format} take a copy")
        if self.size == 0:
            return np.zeros(self.shape, dtype or self.dtype)
        with importing:
            import gguf

        room = allocating(
            self.size * self.dtype.itemsize, f"a weight in {self.block_format} as float32"
        )
        with room, np.errstate(all="ignore"):
            numbers: Array = gguf.dequantize(
                self.blocks, gguf.GGMLQuantizationType[self.block_format]
            )
            return numbers.astype(dtype or self.dtype, copy=False)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(x, BlockArray) for x in options.get("out", ())):
            raise InvalidValueError(
                f"a weight in {self.block_format} is read-only; use np.array(weight)"
            )
        function: Callable[..., Any] = getattr(ufunc, method)
        return function(*(np.asarray(x) if type(x) is BlockArray else x for x in inputs), **options)

    def __dlpack__(self, **options: Any) -> Any:
        return np.asarray(self).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.HOST_DEVICE

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a BlockArray has no attribute {name!r}")
        numbers = np.asarray(self)
        numbers.flags.writeable = False
        return getattr(numbers, name)

    def __repr__(self) -> str:
        return f"<float32{format_shape(self.shape)} in {self.block_format}>"
