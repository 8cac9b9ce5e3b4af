"""Devices, and the types of tensors and buffers."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, SupportsIndex, TypeAlias

from stagec.errors import InvalidTypeError, InvalidValueError, ShapeError
from stagec.ir import dims
from stagec.ir.caching import computed_once
from stagec.ir.dims import Dim, Shape, Size
from stagec.ir.dtypes import DType, DTypeLike, as_dtype
from stagec.ir.limits import MAX_RANK, MAX_SIZE

_NAME_THE_SIZE = '; a size that varies between calls has a name, such as "batch"'

SizeLike: TypeAlias = int | str | Dim


class DeviceRef:
    """A device: the `CPU`, or an `Accelerator`.

    All the arguments of a program are on one device.
    """

    @staticmethod
    def CPU() -> CPU:
        """The host's processor, the same as `CPU()`."""
        return CPU()

    @staticmethod
    def GPU(id: int = 0) -> Accelerator:
        """The NVIDIA GPU with this number, the same as `Accelerator(id)`."""
        return Accelerator(id)

    @staticmethod
    def parse(text: str) -> DeviceRef:
        """The device that is spelled "cpu", "gpu", "gpu:1" or "gpu:0:sm_90".

        Any other text raises a `ValueError`.
        """
        if text == "cpu":
            return HOST
        match = re.fullmatch("gpu(?::([0-9]{1,9}))?(?::(sm_.*))?", text)
        if match is None:
            raise InvalidValueError(
                f"a device is spelled 'cpu', 'gpu', 'gpu:1' or 'gpu:0:sm_90', not {text!r}"
            )
        return Accelerator(int(match[1] or 0), match[2])

    @property
    def place(self) -> DeviceRef:
        """The device without any `arch`. Data can be used together where the places are equal."""
        return self


@dataclass(frozen=True)
class CPU(DeviceRef):
    """The host's processor."""


@dataclass(frozen=True)
class Accelerator(DeviceRef):
    """An NVIDIA GPU.

    With an `arch`, a program can be compiled and exported on a machine that has no such GPU.
    """

    #: The GPU's number, from 0.
    id: int = 0
    #: The generation to compile for: "sm_80" or later. None stands for that of the GPU itself.
    arch: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.id, int) or self.id < 0:
            raise InvalidValueError(f"a GPU's number must be an int from 0, not {self.id!r}")
        if self.arch is not None:
            match = re.fullmatch(r"sm_([0-9]{2,3})a?", str(self.arch))
            if match is None or int(match[1]) < 80:
                raise InvalidValueError(f"arch must be 'sm_80' or later, not {self.arch!r}")

    @property
    def place(self) -> Accelerator:
        """The same GPU without any `arch`."""
        return self if self.arch is None else Accelerator(self.id)

    def __repr__(self) -> str:
        return f"Accelerator({self.id:d}" + (f", arch={self.arch!r})" if self.arch else ")")


HOST = CPU()


def as_device(device: object) -> DeviceRef:
    """`device`, checked; the CPU for None."""
    if device is None or device is HOST:
        return HOST
    if not isinstance(device, CPU | Accelerator):
        hint = "; DeviceRef.parse reads names such as 'gpu:0'" if isinstance(device, str) else ""
        raise InvalidTypeError(f"a device is CPU() or Accelerator(i), not {device!r}{hint}")
    return device


def as_size(size: object) -> Size:
    """The size that an int, a name or a `Dim` stands for. It may be negative."""
    if type(size) is int:
        return size
    if isinstance(size, Dim):
        low = size.min
        return low if low is not None and low == size.max else size
    if isinstance(size, str):
        return Dim(size)
    if isinstance(size, SupportsIndex) and not isinstance(size, bool):
        try:
            return operator.index(size)
        except TypeError:
            pass
    hint = _NAME_THE_SIZE if size is None else ""
    raise InvalidTypeError(f"a size is an int, a name or a Dim, not {size!r}{hint}")


def as_shape(shape: object) -> Shape:
    """The shape that a sequence of sizes stands for, checked."""
    if type(shape) is not tuple and (
        isinstance(shape, str | Dim) or not isinstance(shape, Iterable)
    ):
        raise InvalidTypeError(f"a shape is a sequence of sizes, not {shape!r}")
    sizes = tuple([size if type(size) is int else as_size(size) for size in shape])
    if len(sizes) > MAX_RANK:
        raise ShapeError(f"a tensor has at most {MAX_RANK} axes, not {len(sizes)}")
    least_elements = 1.0
    for size in sizes:
        low, high = (size, size) if type(size) is int else dims.bounds(size)
        if high < 0:
            hint = _NAME_THE_SIZE if high == -1 else ""
            raise ShapeError(f"the shape {format_shape(sizes)} has a negative size{hint}")
        if low > 1:
            least_elements *= low if low <= MAX_SIZE else math.inf  # It may not fit a float.
        if least_elements > MAX_SIZE:
            raise ShapeError(f"the shape {format_shape(sizes)} has more than 2**62 elements")
    return sizes


def format_shape(shape: Iterable[object]) -> str:
    """A shape as messages show it: `[batch, 4]`."""
    return f"[{', '.join(map(str, shape))}]"


@dataclass(frozen=True, init=False, repr=False)
class ShapedType:
    """What the types of tensors and buffers have in common.

    A program runs on one device, so the types inside a graph leave `device` at its default.
    """

    #: The type of the elements.
    dtype: DType
    #: The size of each axis: an `int`, or a `Dim` that each call gives a value.
    shape: Shape
    #: Where the data lies.
    device: DeviceRef

    def __init__(
        self, dtype: DTypeLike, shape: Iterable[SizeLike], device: DeviceRef | None = HOST
    ) -> None:
        self.__dict__.update(dtype=as_dtype(dtype), shape=as_shape(shape), device=as_device(device))

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> Size:
        """The number of elements."""
        return dims.product(self.shape)

    @property
    def nbytes(self) -> Size:
        """The bytes that the elements take."""
        return self.size * self.dtype.itemsize

    @property
    def is_static(self) -> bool:
        """Whether no size is symbolic."""
        return all(isinstance(size, int) for size in self.shape)

    @computed_once
    def _key(self) -> str:
        """Text that is equal for equal types, and only for them, whatever their device."""
        return f"{type(self).__name__[0]}{self.dtype}[{','.join(map(dims.key_of, self.shape))}]"

    def __hash__(self) -> int:
        return hash((self.dtype, self.shape))

    def __str__(self) -> str:
        return f"{self.dtype}{format_shape(self.shape)}"

    def __repr__(self) -> str:
        device = "" if self.device == HOST else f", {self.device}"
        return f"{type(self).__name__}({self.dtype}, {format_shape(self.shape)}{device})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.dtype, self.shape, self.device)


class TensorType(ShapedType):
    """The type of a tensor: its `dtype`, its `shape` and its `device`, which defaults to the CPU.

    Each size in the shape is an `int`, a `Dim`, or a name that stands for `Dim(name)`, as in
    `TensorType("float32", ["batch", 3])`. A negative size, or more than 32 axes, raises a
    `ShapeError`.
    """


class BufferType(ShapedType):
    """The type of an argument that the function updates in place.

    It takes the same arguments as `TensorType`, and has the same members.
    """


#: Another name for `TensorType`.
TensorLayout = TensorType
