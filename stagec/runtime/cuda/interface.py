"""What the runtime needs of a GPU's driver."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

#: All of stagec's work on a GPU is queued on CUDA's legacy default stream, as PyTorch's is unless
#: told otherwise. This is its handle, and also its number in DLPack.
STREAM = 1

#: A module, a function, an event or a graph. Only the driver that gave it knows what it is.
Handle: TypeAlias = Any


class Properties(NamedTuple):
    """What a GPU says about itself."""

    name: str
    #: Such as "sm_90".
    arch: str
    memory_bytes: int
    #: The most shared memory that a block can ask for.
    shared_bytes: int


class DeviceCode(NamedTuple):
    """The kernels of one program."""

    ptx: str
    #: The LLVM IR that the PTX was made from, as a zlib stream. A GPU does not need it.
    compressed_ir: bytes


class KernelCall(NamedTuple):
    """One launch. Each argument is a 64-bit word: an address, or a size."""

    function: Handle
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    #: The dynamic shared memory of each block.
    shared_bytes: int
    arguments: tuple[int, ...]


class Driver(Protocol):
    """One GPU. Any thread may call it. Work is queued on `STREAM`, and runs in that order.

    Addresses are ints. A failure raises `OutOfMemoryError` or `DeviceError`. Whatever is freed or
    destroyed stays valid for the work that is already queued.
    """

    properties: Properties

    def allocate(self, nbytes: int) -> int:
        """Uninitialized memory at a multiple of 256. `nbytes` is positive."""

    def free(self, address: int) -> None:
        """Waits for the work of every stream."""

    def upload(self, target: int, source: int, nbytes: int) -> None:
        """Queues a copy from the host, whose memory may change as soon as this returns."""

    def download(self, target: int, source: int, nbytes: int) -> None:
        """Copies to the host, after all queued work."""

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Queues a copy within the device."""

    def synchronize(self) -> None:
        """Waits for all queued work."""

    def order(self, earlier: int, later: int) -> None:
        """Makes the stream `later` wait for the work that the stream `earlier` has now."""

    def load(self, code: DeviceCode) -> Handle:
        """A module."""

    def function(self, module: Handle, symbol: str, shared_bytes: int) -> Handle:
        """A kernel, allowed that much dynamic shared memory."""

    def unload(self, module: Handle) -> None: ...

    def launch(self, call: KernelCall) -> None: ...

    def create_graph(self, calls: Sequence[KernelCall]) -> Handle:
        """A graph that makes these calls, each after the one before it."""

    def update_graph(self, graph: Handle, position: int, arguments: tuple[int, ...]) -> None:
        """Gives one call other arguments, for the replays from now on."""

    def replay(self, graph: Handle) -> None: ...

    def destroy_graph(self, graph: Handle) -> None: ...

    def record_event(self) -> Handle:
        """An event that happens when the work queued so far is done."""

    def has_happened(self, event: Handle) -> bool:
        """Whether the event has happened. It does not wait."""

    def seconds_between(self, start: Handle, end: Handle) -> float:
        """Waits for `end`."""

    def destroy_event(self, event: Handle) -> None: ...
