"""Arrays in a GPU's memory, and copies between them."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass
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
from stagec.runtime.cuda.submission import Owner, Submission, refuse_in_capture, submit
from stagec.runtime.program import OPERAND_ALIGNMENT
from stagec.support import resources
from stagec.support.process import importing, uninterrupted

_COPY_THREADS = 256


@dataclass(slots=True, eq=False, repr=False)
class DeviceArray:
    """Elements on a GPU, with NumPy's names for what describes them.

    `owner` keeps the memory alive: a `Block` of our own, or another library's `ExternalMemory`.
    An external array, or a part of a block, may be strided, misaligned or read-only.
    """

    device: Accelerator
    owner: Owner
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    #: In bytes. None for a row-major array without gaps.
    strides: tuple[int, ...] | None = None
    is_writable: bool = True

    @staticmethod
    def empty(
        device: Accelerator, submission: Submission, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> DeviceArray:
        block = submission.allocate(math.prod(shape) * dtype.itemsize, "a tensor")
        return DeviceArray(device, block, block.address, shape, dtype)

    @staticmethod
    def upload(array: Array, device: Accelerator) -> DeviceArray:
        """A copy of a host array."""
        source = dense(array)
        dtype = as_dtype(source.dtype).dtype
        with submit(driver_for(device.id)) as submission:
            _check_not_captured(submission)
            copy = DeviceArray.empty(device.place, submission, source.shape, dtype)
            if source.size:
                submission.upload(copy.address, address_of(source), source.nbytes)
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
    def is_external(self) -> bool:
        """Whether the memory is another library's."""
        return type(self.owner) is not Block

    @property
    def is_dense(self) -> bool:
        """Whether kernels can use it as it is."""
        return self.strides is None and not self.address % OPERAND_ALIGNMENT

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.device.id

    def submit(self) -> Submission:
        return submit(self.owner.stream.driver, [self.owner])

    def to_host(self) -> Array:
        """A row-major copy, once the work on it is done."""
        array = memory.allocate(self.shape, as_dtype(self.dtype), "the copy of a GPU's tensor")
        if array.size:
            with self.submit() as submission:
                source = self if self.strides is None else self.copy_in(submission)
                submission.download(address_of(array), source.address, array.nbytes)
        return array

    def copy(self) -> DeviceArray:
        """A dense copy on the same GPU."""
        with self.submit() as submission:
            _check_not_captured(submission)
            return self.copy_in(submission)

    def copy_in(self, submission: Submission) -> DeviceArray:
        """Like `copy`, as a part of a submission on this array."""
        copy = DeviceArray.empty(self.device, submission, self.shape, self.dtype)
        copy.assign(submission, self)
        return copy

    def assign(self, submission: Submission, source: DeviceArray) -> None:
        """Queues `self[...] = source`, for a separate array of the same type on the same GPU."""
        if not self.size:
            return
        if self.strides is None and source.strides is None:
            submission.driver.copy(self.address, source.address, self.nbytes, submission.stream)
        else:
            _copy_strided(submission, self.layout_view(), source.layout_view())

    def layout_view(self) -> Array:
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


def _check_not_captured(submission: Submission) -> None:
    """A tensor of our own holds its value from the start, and no replay may change it."""
    if submission.is_captured:
        refuse_in_capture("the making or copying of a tensor", "do that before the capture")


@cache
@uninterrupted()
def strided_copy_code() -> DeviceCode:
    """The kernel of `_copy_strided`, for every supported GPU."""
    with importing:
        from stagec.support.llvm import llvm

    text = resources.read_text("lowering/nvvm/strided_copy.ll")
    module = llvm.parse_assembly(text)
    machine = llvm.Target.from_triple(module.triple).create_target_machine(cpu="sm_80")
    return DeviceCode(machine.emit_assembly(module), zlib.compress(text.encode()))


@cache
def _strided_copy_kernel(driver: Driver) -> Handle:
    return driver.function(driver.load(strided_copy_code()), "strided_copy", 0)


def _copy_strided(submission: Submission, target: Array, source: Array) -> None:
    """Queues `target[...] = source`, for the layout views of two arrays that are not empty."""
    addresses = address_of(target), address_of(source)
    # The kernel takes each axis as its size and its two strides, in bytes.
    layout = zip(target.shape, target.strides, source.strides, strict=True)
    axes = [(size, *strides) for size, *strides in layout if size > 1]
    all_strides = [stride for _, *strides in axes for stride in strides]
    width = math.gcd(target.itemsize, *addresses, *all_strides)
    if width < target.itemsize or not axes:  # A misaligned element goes in several pieces.
        axes.append((target.itemsize // width, width, width))
    table = np.array(axes[::-1], np.int64)
    on_gpu = submission.allocate(table.nbytes, "the strides of a copy")
    submission.upload(on_gpu.address, address_of(table), table.nbytes)
    pieces = target.nbytes // width
    arguments = *addresses, on_gpu.address, len(axes), pieces, width
    grid, block = (-(-pieces // _COPY_THREADS), 1, 1), (_COPY_THREADS, 1, 1)
    call = KernelCall(_strided_copy_kernel(submission.driver), grid, block, 0, arguments)
    submission.driver.launch(call, submission.stream)
