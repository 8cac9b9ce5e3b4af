"""What a kernel can do wrong."""

from enum import Enum


class SimulatorError(AssertionError):
    """A kernel or the runtime did what a GPU forbids, or what the simulator does not know.

    It is no `StagecError`, so that no test can mistake it for the error that it expects.
    """


class Fault(Enum):
    """The faults that native code reports, by their position here. Each comes with two numbers."""

    OUT_OF_BOUNDS = "an access of {second} bytes is out of bounds: {place}"
    MISALIGNED = "an access is not aligned to {second} bytes: {place}"
    WRONG_MEMORY = "an access is to another device or address space: {place}"
    RACE = "a race with thread {second}, with no barrier between the accesses: {place}"
    DIVERGENT_BLOCK = "a barrier is not reached by every thread of the block"
    DIVERGENT_WARP = "a warp instruction is not reached by exactly the lanes of its mask"
    ABSENT_LANE = "a shuffle reads a lane that is not in its mask"
    COPY_TOO_LONG = "cp.async reads more bytes than it writes"
    TOO_MANY_COPIES = "a thread has over 256 asynchronous copies that it has not waited for"
    TOO_MANY_PRODUCTS = "a thread has over 64 operands of wgmma that it has not waited for"
    UNKNOWN_DESCRIPTOR = "the simulator does not know this swizzle or base offset of wgmma"
    UNPUBLISHED_WRITE = "wgmma reads what a thread has written since its last fence.proxy.async"
    EARLY_ACCESS = "an access to global memory comes before griddepcontrol.wait: {place}"
    BAD_DIVISION = "an integer division is by zero, or overflows"
    TRAP = "the kernel traps"


FAULT_CODES = {fault.name: code for code, fault in enumerate(Fault, 1)}
