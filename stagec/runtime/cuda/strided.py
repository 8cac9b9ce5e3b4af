"""Copies on a GPU between arrays of any strides."""

from __future__ import annotations

import math
import zlib
from functools import cache

import numpy as np

from stagec.ir.dtypes import Array
from stagec.runtime.cuda.interface import DeviceCode, Driver, Handle, KernelCall
from stagec.runtime.cuda.work import Work
from stagec.runtime.memory import address_of
from stagec.support import resources
from stagec.support.forks import importing
from stagec.support.interrupts import uninterrupted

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
