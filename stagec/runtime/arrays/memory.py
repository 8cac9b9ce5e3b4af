"""Blocks of memory for generated code, and the addresses of arrays."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from stagec.errors import InternalError, OutOfMemoryError
from stagec.ir.dtypes import Array, DType
from stagec.ir.types import format_shape
from stagec.support.system import available_bytes

#: Slots, weights and each thread's scratch memory begin on a cache line.
ALIGNMENT = 64
#: The span of addresses within which a CPU prefetches, and tells loads from earlier stores.
PAGE = 4096
#: Where an array object keeps the address of its data: right after the object's header, as NumPy's
#: C interface fixes. Generated code reads it there, as asking NumPy costs more than a small run.
DATA_FIELD = object.__basicsize__
#: From this size on, checking for free memory costs little compared with filling it.
CHECKED_BYTES = 64 << 20
#: Below this size, aligning every array costs more than moving the few that need it.
FEWEST_ALIGNED_BYTES = 1 << 16


def aligned(nbytes: int) -> int:
    """`nbytes`, rounded up to whole cache lines."""
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def address_of(array: Array) -> int:
    return ctypes.c_size_t.from_address(id(array) + DATA_FIELD).value


def check_room(nbytes: int, purpose: str) -> None:
    """Refuses memory that the system would promise, and then kill the process for using."""
    if nbytes >= CHECKED_BYTES and nbytes > (room := available_bytes()):
        raise OutOfMemoryError(
            f"there is no memory for {purpose}: it takes {nbytes:,} bytes, and {room:,} are left"
        )


@contextmanager
def allocating(nbytes: int, purpose: str) -> Iterator[None]:
    """Checks for room before a block that allocates `nbytes`, and explains a `MemoryError`."""
    check_room(nbytes, purpose)
    try:
        yield
    except MemoryError as error:
        raise OutOfMemoryError(
            f"there is no memory for {purpose}: it takes {nbytes:,} bytes"
        ) from error


def read_whole(path: Path) -> bytes:
    """The bytes of a file, if memory can hold them."""
    with allocating(path.stat().st_size, f"the contents of {str(path)!r}"):
        return path.read_bytes()


def allocate(shape: Sequence[int], dtype: DType, purpose: str) -> Array:
    """An uninitialized array."""
    if math.prod(shape) * dtype.itemsize >= FEWEST_ALIGNED_BYTES:
        return allocate_aligned(shape, dtype, purpose)
    return _empty(shape, dtype, purpose)


def _empty(shape: Sequence[int], dtype: DType, purpose: str) -> Array:
    try:
        return np.empty(shape, dtype.dtype)
    except (MemoryError, ValueError, OverflowError):
        raise OutOfMemoryError(
            f"there is no memory for {purpose}: {dtype}{format_shape(shape)}"
        ) from None


def allocate_block(nbytes: int, purpose: str) -> Array:
    """Uninitialized bytes that begin on a cache line. NumPy asks for huge pages for large ones.

    A large block begins in the middle of a page. NumPy's large arrays begin near the start of one,
    and a loop is slow if it stores just ahead of where in a page it loads.
    """
    check_room(nbytes, purpose)
    period, offset = (PAGE, PAGE // 2) if nbytes >= FEWEST_ALIGNED_BYTES else (ALIGNMENT, 0)
    raw = _empty([nbytes + period], DType.uint8, purpose)
    skipped = (offset - address_of(raw)) % period
    return raw[skipped : skipped + max(nbytes, 1)]


def allocate_aligned(shape: Sequence[int], dtype: DType, purpose: str) -> Array:
    """An uninitialized array that begins on a cache line. It must not be empty."""
    nbytes = math.prod(shape) * dtype.itemsize
    block = allocate_block(nbytes, f"{purpose}, {dtype}{format_shape(shape)}")
    return block.view(dtype.dtype).reshape(shape)


_probe = np.empty(1)
if address_of(_probe) != _probe.ctypes.data:
    raise InternalError("this build of NumPy lays out its arrays in an unknown way")
