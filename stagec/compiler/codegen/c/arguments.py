"""The checks on a run's inputs that only a caller from C can fail: pointers and their overlap.

The program's entry checks dtypes and shapes, and `failures.py` says what it has found.
"""

from __future__ import annotations

from typing import NamedTuple

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.c.builder import CBuilder, is_set
from stagec.ir.dtypes import DType
from stagec.runtime.calling.parameters import Parameters
from stagec.runtime.cpu.interface import DTYPE_CODES, TensorWord

TENSOR_WORDS = len(TensorWord)
DTYPES_BY_CODE = sorted(DTYPE_CODES, key=DTYPE_CODES.__getitem__)


class CTensor(NamedTuple):
    """A `stagec_tensor` in memory."""

    words: Ptr

    @staticmethod
    def at(tensors: Ptr, position: Val | int) -> CTensor:
        return CTensor(tensors + position * TENSOR_WORDS)

    @property
    def dtype(self) -> Val:
        return self.words.cast(DType.int32)[0].to(DType.int64)

    @property
    def rank(self) -> Val:
        return self.words.cast(DType.int32)[1].to(DType.int64)

    @property
    def shape(self) -> Ptr:
        return (self.words + TensorWord.SHAPE).load_pointer(DType.int64)

    @property
    def data(self) -> Ptr:
        return (self.words + TensorWord.DATA).load_pointer()

    def set_shape(self, shape: Ptr) -> None:
        (self.words + TensorWord.SHAPE).store_pointer(shape)

    def set_data(self, data: Ptr) -> None:
        (self.words + TensorWord.DATA).store_pointer(data)

    def itemsize(self, b: CBuilder) -> Val:
        """The bytes of an element. The dtype must be valid."""
        return b.words([dtype.itemsize for dtype in DTYPES_BY_CODE])[self.dtype]

    def nbytes(self, b: CBuilder) -> Val:
        """The bytes of the data. The entry must have checked or written the dtype and the shape."""
        shape = self.shape
        return b.fold(0, self.rank, [self.itemsize(b)], lambda axis, n: [n[0] * shape[axis]])[0]


def input_name(parameters: Parameters, b: CBuilder, position: Val) -> Ptr:
    """What messages call an input."""
    return b.texts([f"input {i} ({path})" for i, path in enumerate(parameters.paths)], position)


def check_shape_pointers(parameters: Parameters, b: CBuilder, inputs: Ptr) -> None:
    """Ends the attempt unless the entry may read the shapes of `inputs`."""

    def has_shape(b: CBuilder, inputs: Ptr, position: Val) -> int:
        tensor = CTensor.at(inputs, position)
        is_readable = is_set(tensor.shape) | (tensor.rank <= 0)
        name = input_name(parameters, b, position)
        b.require(is_readable, "%s has the rank %ld, but its shape is NULL", name, tensor.rank)
        return 1

    b.go_on_if_all(len(parameters.types), lambda i: b.invoke("has_shape", has_shape, inputs, i))


def check_data(parameters: Parameters, b: CBuilder, inputs: Ptr, ends: Ptr) -> None:
    """Ends the attempt unless kernels may use the data of `inputs`. Notes where each one ends."""
    count, buffers = len(parameters.types), parameters.buffer_positions

    def has_data(b: CBuilder, inputs: Ptr, ends: Ptr, position: Val) -> int:
        tensor, name = CTensor.at(inputs, position), input_name(parameters, b, position)
        start, nbytes, itemsize = tensor.data.to_integer(), tensor.nbytes(b), tensor.itemsize(b)
        ends[position] = start + nbytes
        b.require(start.ne(0) | nbytes.eq(0), "%s has elements, but its data is NULL", name)
        b.require(
            (start & (itemsize - 1)).eq(0) | nbytes.eq(0),
            "%s is misaligned: its data lies at %p, which is no multiple of %ld bytes",
            name,
            start,
            itemsize,
        )
        return 1

    def stands_alone(b: CBuilder, inputs: Ptr, ends: Ptr, buffer: Val) -> int:
        start, end = CTensor.at(inputs, buffer).data.to_integer(), ends[buffer]

        def find(other: Val, found: list[Val]) -> list[Val]:
            later_start = start.maximum(CTensor.at(inputs, other).data.to_integer())
            overlaps = (later_start < end.minimum(ends[other])) & other.ne(buffer)
            return [overlaps.select(other, found[0])]

        (other,) = b.fold(0, count, [buffer], find)
        b.require(
            other.eq(buffer),
            "%s is a buffer, but it overlaps %s; pass a copy of one",
            *(input_name(parameters, b, position) for position in (buffer, other)),
        )
        return 1

    b.go_on_if_all(count, lambda i: b.invoke("has_data", has_data, inputs, ends, i))
    b.go_on_if_all(
        len(buffers),
        lambda i: b.invoke("stands_alone", stands_alone, inputs, ends, b.words(buffers)[i]),
    )
