"""The host's side of a GPU program, as data: its kernels, and the steps of each function.

The compiler makes these records and artifacts store them, so their fields are part of a format.
"""

from __future__ import annotations

from msgspec import Struct

from stagec.ir import dims
from stagec.runtime import records
from stagec.runtime.records import Count
from stagec.runtime.steps import Step


class KernelLaunch(Struct, frozen=True):
    """How to launch the function `symbol(status, *operands, *results, scratch, *dims)`.

    An empty grid is not launched.
    """

    symbol: str
    grid: tuple[records.Size, records.Size, records.Size]
    block: tuple[Count, Count, Count]
    #: The dynamic shared memory of each block.
    shared_bytes: Count
    #: The names of the dims that it takes, each as an int64.
    dims: tuple[str, ...]
    #: Whether it may start before the previous launch has ended, as it waits for that itself.
    overlaps: bool = False


class DeviceKernel(Struct, frozen=True):
    """A scheduled kernel: launches in order, which share uninitialized global scratch memory."""

    launches: tuple[KernelLaunch, ...]
    scratch_bytes: records.Size

    def late_dims(self) -> list[str]:
        """The late dims that its launches depend on."""
        named = dims.symbols(*(size for launch in self.launches for size in launch.grid))
        taken = (name for launch in self.launches for name in launch.dims)
        return [*filter(dims.is_late_name, {*named, *taken})]


class HostProgram(Struct, frozen=True):
    """The steps of each function, by its frame's number. A recipe runs on the CPU, and has none."""

    functions: tuple[tuple[Step, ...], ...]
    #: By the numbers that steps give them. One that only recipes use has no launches.
    kernels: tuple[DeviceKernel, ...]
    #: For each parameter of the entry, whether it is a buffer, which a run may write.
    is_buffer: tuple[bool, ...]
