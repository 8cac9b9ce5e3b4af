"""NumPy arrays: viewing users' data as one, the layout that kernels need, and overlaps."""

from __future__ import annotations

import enum
import sys
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.array_utils import byte_bounds

from stagec.errors import InvalidTypeError, OutOfMemoryError
from stagec.ir.dtypes import Array, DType, as_dtype
from stagec.runtime.arrays import dlpack
from stagec.runtime.arrays.memory import (
    ALIGNMENT,
    FEWEST_ALIGNED_BYTES,
    address_of,
    allocate,
    allocate_aligned,
)

#: How long NumPy may search for a shared element before two arrays are taken to overlap.
_OVERLAP_SEARCH_LIMIT = 100_000
_COMPARED_BYTES = 1 << 20


def is_array(value: object) -> bool:
    """Whether `value` is a tensor, a NumPy array or another DLPack object."""
    return hasattr(type(value), "__dlpack__")


def view_of(value: object, role: str = "the data") -> Array:
    """A NumPy array over the memory of an array or a DLPack object."""
    if type(value) is np.ndarray:
        return value
    # NumPy imports its masked arrays on first use, which takes long.
    if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray):
        raise InvalidTypeError(f"{role} is a masked array; pass its .filled() values instead")
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if not is_array(value):
        raise InvalidTypeError(
            f"{role} must be a tensor, a NumPy array or a DLPack object, not {type(value).__name__}"
        )
    try:
        return dlpack.from_dlpack(value)
    except dlpack.ERRORS as error:
        raise InvalidTypeError(f"{role} cannot be read through DLPack: {error}") from error


def array_of_bytes(data: memoryview, dtype: DType, shape: Sequence[int]) -> Array:
    """A read-only array of a file's bytes, with each bool made 0 or 1, as kernels need."""
    array = np.frombuffer(data, dtype.dtype)
    if dtype.is_bool and array.view(np.uint8).max(initial=0) > 1:
        array = array.view(np.uint8) != 0
    array.flags.writeable = False
    return array.reshape(shape)


def dense_copy(array: Array) -> Array:
    """A row-major, aligned, native-endian copy."""
    if array.nbytes >= FEWEST_ALIGNED_BYTES:
        return _aligned_copy(array)
    try:
        return np.array(array, as_dtype(array.dtype).dtype, order="C")
    except MemoryError as error:
        raise OutOfMemoryError(f"a copy of {array.nbytes} bytes cannot be allocated") from error


def on_cache_line(array: Array) -> Array:
    """`array`, or a copy if it does not begin on a cache line. JAX can share no other memory."""
    return _aligned_copy(array) if array.size and address_of(array) % ALIGNMENT else array


def _aligned_copy(array: Array) -> Array:
    copy = allocate_aligned(array.shape, as_dtype(array.dtype), "a copy of an array")
    copy[...] = array
    return copy


def dense(array: Array) -> Array:
    """`array` if kernels can use it as it is, else a copy that they can."""
    flags = array.flags
    if flags.c_contiguous and flags.aligned and array.dtype.isnative:
        return array
    return dense_copy(array)


def same_bytes(first: Array, second: Array) -> bool:
    """Whether two blocks are equal. It takes little memory, and stops soon if they are not."""
    parts = (
        slice(start, start + _COMPARED_BYTES) for start in range(0, first.size, _COMPARED_BYTES)
    )
    return first.size == second.size and all(np.array_equal(first[p], second[p]) for p in parts)


def overlap(first: Array, second: Array) -> bool:
    """Whether two arrays may have a byte in common."""
    try:
        return bool(np.shares_memory(first, second, _OVERLAP_SEARCH_LIMIT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def neighbours(arrays: Sequence[Array]) -> Iterator[tuple[int, int]]:
    """The positions of each two arrays whose address ranges meet. Only those can overlap."""
    ranges = sorted([(*_address_range(array), i) for i, array in enumerate(arrays)])
    for rank, (_, end, position) in enumerate(ranges):
        later = rank + 1
        while later < len(ranges) and ranges[later][0] < end:
            yield position, ranges[later][2]
            later += 1


def _address_range(array: Array) -> tuple[int, int]:
    if not array.flags.c_contiguous:
        return byte_bounds(array)
    start = address_of(array)
    return start, start + array.nbytes


def overlaps_itself(array: Array) -> bool:
    """Whether two elements of `array` may lie at one address."""
    if array.flags.c_contiguous:
        return False
    span = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += stride * (size - 1)
    return False


class FeedFill(enum.Enum):
    """What the inputs hold that a benchmark makes up."""

    #: Every element is 0.
    Zeros = "zeros"
    #: Every element is 1.
    Ones = "ones"
    #: Floats are normal, from a fixed seed. All else is 1, which suits masks and most indices.
    Random = "random"


def made_up(shape: Sequence[int], dtype: DType, fill: FeedFill) -> Array:
    """An input for a timing."""
    array = allocate(shape, dtype, "an input")
    if fill is FeedFill.Random and dtype.is_float:
        array[...] = np.random.default_rng(0).standard_normal(shape, np.float32)
    else:
        array[...] = fill is not FeedFill.Zeros
    return array
