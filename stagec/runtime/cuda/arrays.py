"""Arrays in a GPU's memory."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np

from stagec.ir.dtypes import Array, as_dtype
from stagec.ir.types import Accelerator
from stagec.runtime import dlpack, memory
from stagec.runtime.arrays import dense
from stagec.runtime.cuda import loans
from stagec.runtime.cuda.allocator import Block, allocate
from stagec.runtime.cuda.devices import driver_for
from stagec.runtime.cuda.interface import Driver
from stagec.runtime.cuda.launches import OPERAND_ALIGNMENT
from stagec.runtime.cuda.strided import copy_strided


class DeviceArray:
    """Elements on a GPU, with NumPy's names for what describes them.

    `owner` keeps the memory alive: a `Block` of our own, or whatever another library has lent.
    Only a lent array may be strided, misaligned or read-only.
    """

    __slots__ = ("address", "device", "driver", "dtype", "is_writable", "owner", "shape", "strides")

    def __init__(
        self,
        device: Accelerator,
        driver: Driver,
        owner: object,
        address: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        strides: tuple[int, ...] | None = None,
        is_writable: bool = True,
    ) -> None:
        self.device, self.driver, self.owner, self.address = device, driver, owner, address
        self.shape, self.dtype, self.is_writable = shape, dtype, is_writable
        #: In bytes. None for a row-major array without gaps.
        self.strides = strides

    @staticmethod
    def empty(
        device: Accelerator, driver: Driver, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> DeviceArray:
        block = allocate(driver, math.prod(shape) * dtype.itemsize, "a tensor")
        return DeviceArray(device, driver, block, block.address, shape, dtype)

    @staticmethod
    def upload(array: Array, device: Accelerator) -> DeviceArray:
        """A copy of a host array."""
        source, driver = dense(array), driver_for(device.id)
        copy = DeviceArray.empty(device.place, driver, source.shape, as_dtype(source.dtype).dtype)
        if source.size:
            driver.upload(copy.address, memory.address_of(source), source.nbytes)
        return copy

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_lent(self) -> bool:
        """Whether the memory is another library's."""
        return type(self.owner) is not Block

    @property
    def is_dense(self) -> bool:
        """Whether kernels can use it as it is."""
        return self.strides is None and not self.address % OPERAND_ALIGNMENT

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.device.id

    def to_host(self) -> Array:
        """A row-major copy, once all queued work is done."""
        source = self if self.strides is None else self.copy()
        array = memory.allocate(self.shape, as_dtype(self.dtype), "the copy of a GPU's tensor")
        if array.size:
            if source.is_lent:
                loans.follow_side_stream(self.driver, self.device.id)
            self.driver.download(memory.address_of(array), source.address, array.nbytes)
            loans.return_finished(self.driver)
        return array

    def copy(self) -> DeviceArray:
        """A dense copy on the same GPU."""
        copy = DeviceArray.empty(self.device, self.driver, self.shape, self.dtype)
        copy.assign(self)
        return copy

    def assign(self, source: DeviceArray) -> None:
        """Queues `self[...] = source`, for a separate array of the same type on the same GPU."""
        if not self.size:
            return
        with using([self, source]):
            if self.strides is None and source.strides is None:
                self.driver.copy(self.address, source.address, self.nbytes)
            else:
                copy_strided(self.driver, self.outline(), source.outline())

    def outline(self) -> Array:
        """A NumPy array at the device's addresses, for its layout alone. It must never be read."""
        interface = {
            "version": 3,
            "data": (self.address, not self.is_writable),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"u{self.dtype.itemsize}",
        }
        bits = np.asarray(SimpleNamespace(__array_interface__=interface, array=self))
        return bits.view(self.dtype)


def using(arrays: Iterable[DeviceArray]) -> AbstractContextManager[None]:
    """Goes around the queueing of work on `arrays`, for the sake of those that are lent."""
    lent = [array for array in arrays if array.is_lent]
    return loans.borrowing(lent[0].driver, lent[0].device.id, lent) if lent else nullcontext()
