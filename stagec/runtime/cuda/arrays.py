"""Arrays in a GPU's memory."""

from __future__ import annotations

import math
import zlib
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from stagec.ir.dtypes import Array, as_dtype
from stagec.ir.types import Accelerator
from stagec.runtime.arrays import dlpack, memory
from stagec.runtime.arrays.host import dense
from stagec.runtime.arrays.memory import address_of
from stagec.runtime.cuda.allocator import Block
from stagec.runtime.cuda.devices import driver_for
from stagec.runtime.cuda.interface import DeviceCode, Driver, Handle, KernelCall
from stagec.runtime.cuda.submission import Owner, Work, begin_work, refuse_recording
from stagec.runtime.program import OPERAND_ALIGNMENT
from stagec.support import resources
from stagec.support.process import importing, uninterrupted


class DeviceArray:
    """Elements on a GPU, with NumPy's names for what describes them.

    `owner` keeps the memory alive: a `Block` of our own, or another library's `Loan`.
    A lent array, or a part of a block, may be strided, misaligned or read-only.
    """

    __slots__ = ("address", "device", "dtype", "is_writable", "owner", "shape", "strides")

    def __init__(
        self,
        device: Accelerator,
        owner: Owner,
        address: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        strides: tuple[int, ...] | None = None,
        is_writable: bool = True,
    ) -> None:
        self.device, self.owner, self.address = device, owner, address
        self.shape, self.dtype, self.is_writable = shape, dtype, is_writable
        #: In bytes. None for a row-major array without gaps.
        self.strides = strides

    @staticmethod
    def empty(
        device: Accelerator, work: Work, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> DeviceArray:
        block = work.allocate(math.prod(shape) * dtype.itemsize, "a tensor")
        return DeviceArray(device, block, block.address, shape, dtype)

    @staticmethod
    def upload(array: Array, device: Accelerator) -> DeviceArray:
        """A copy of a host array."""
        source = dense(array)
        with begin_work(driver_for(device.id), device.id) as work:
            _check_happens_now(work)
            copy = DeviceArray.empty(device.place, work, source.shape, as_dtype(source.dtype).dtype)
            if source.size:
                work.upload(copy.address, memory.address_of(source), source.nbytes)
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

    def begin_work(self) -> Work:
        return begin_work(self.owner.queue.driver, self.device.id, [self.owner])

    def to_host(self) -> Array:
        """A row-major copy, once the work on it is done."""
        array = memory.allocate(self.shape, as_dtype(self.dtype), "the copy of a GPU's tensor")
        if array.size:
            with self.begin_work() as work:
                source = self if self.strides is None else self.copy_in(work)
                work.download(memory.address_of(array), source.address, array.nbytes)
        return array

    def copy(self) -> DeviceArray:
        """A dense copy on the same GPU."""
        with self.begin_work() as work:
            _check_happens_now(work)
            return self.copy_in(work)

    def copy_in(self, work: Work) -> DeviceArray:
        """Like `copy`, as a part of work on this array."""
        copy = DeviceArray.empty(self.device, work, self.shape, self.dtype)
        copy.assign(work, self)
        return copy

    def assign(self, work: Work, source: DeviceArray) -> None:
        """Queues `self[...] = source`, for a separate array of the same type on the same GPU."""
        if not self.size:
            return
        if self.strides is None and source.strides is None:
            work.driver.copy(self.address, source.address, self.nbytes, work.stream)
        else:
            copy_strided(work, self.outline(), source.outline())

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


def _check_happens_now(work: Work) -> None:
    """A tensor of our own holds its value from the start, and no replay may change it."""
    if work.is_recorded:
        refuse_recording("the making or copying of a tensor", "do that before the capture")


_THREADS = 256


@cache
@uninterrupted()
def strided_copy_code() -> DeviceCode:
    """The kernel, for every supported GPU."""
    with importing:
        from stagec.support.llvm import llvm

    text = resources.read_text("lowering/nvvm/strided_copy.ll")
    module = llvm.parse_assembly(text)
    machine = llvm.Target.from_triple(module.triple).create_target_machine(cpu="sm_80")
    return DeviceCode(machine.emit_assembly(module), zlib.compress(text.encode()))


@cache
def _kernel(driver: Driver) -> Handle:
    return driver.function(driver.load(strided_copy_code()), "strided_copy", 0)


def copy_strided(work: Work, target: Array, source: Array) -> None:
    """Queues `target[...] = source`, for the outlines of two device arrays that are not empty."""
    addresses = address_of(target), address_of(source)
    axes = [
        axis
        for axis in zip(target.shape, target.strides, source.strides, strict=True)
        if axis[0] > 1
    ]
    width = math.gcd(target.itemsize, *addresses, *(step for _, *steps in axes for step in steps))
    if width < target.itemsize or not axes:  # A misaligned element goes in several pieces.
        axes.append((target.itemsize // width, width, width))
    table = np.array(axes[::-1], np.int64)
    block = work.allocate(table.nbytes, "the strides of a copy")
    work.upload(block.address, address_of(table), table.nbytes)
    pieces = target.nbytes // width
    arguments = *addresses, block.address, len(axes), pieces, width
    grid = -(-pieces // _THREADS), 1, 1
    call = KernelCall(_kernel(work.driver), grid, (_THREADS, 1, 1), 0, arguments)
    work.driver.launch(call, work.stream)
