"""What the runtime needs of a GPU's driver, and the status words that it shares with kernels."""

from __future__ import annotations

import ctypes
import enum
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias

#: CUDA's legacy default stream. This is its handle, and also its number in DLPack.
LEGACY_STREAM = 1
#: CUDA's handle for the default stream of whichever thread uses it.
PER_THREAD_STREAM = 2
#: The advice for work that has run into a capture on a stream that is not ours.
UNKNOWN_CAPTURE = (
    "another library is capturing a CUDA graph; to have it record this call, make the call "
    "inside `with stagec.Stream(the_capturing_stream):`"
)

#: A module, a function, an event or a graph. Only the driver that gave it knows what it is.
Handle: TypeAlias = Any
Grid: TypeAlias = tuple[int, int, int]


class Status(enum.IntEnum):
    """The 64-bit words at a kernel's first parameter. They are zero when a run begins."""

    #: 0, or one more than the number of the check that failed. Later kernels then return at once.
    FAILED_CHECK = 0
    BAD_INDEX = 1


StatusWords = ctypes.c_int64 * len(Status)


class Properties(NamedTuple):
    """What a GPU says about itself."""

    name: str
    #: Such as "sm_90".
    arch: str
    memory_bytes: int
    #: The most shared memory that a block can ask for.
    shared_bytes: int
    multiprocessors: int


class DeviceCode(NamedTuple):
    """The kernels of one program."""

    ptx: str
    #: The LLVM IR that the PTX was made from, as a zlib stream. A GPU does not need it.
    compressed_ir: bytes


class KernelCall(NamedTuple):
    """One launch. Each argument is a 64-bit word: an address, or a size."""

    function: Handle
    grid: Grid
    block: tuple[int, int, int]
    #: The dynamic shared memory of each block.
    shared_bytes: int
    arguments: tuple[int, ...]
    #: Whether it may start before the previous call has ended, as it waits for that itself.
    overlaps: bool = False


class Driver(Hashable, Protocol):
    """One GPU. Any thread may call it. The work that is queued on a stream runs in that order.

    Addresses and streams are ints. A failure raises `OutOfMemoryError` or `DeviceError`. Whatever
    is freed or destroyed stays valid for the work that is already queued.
    """

    #: The `id` of its `Accelerator`.
    number: int
    properties: Properties

    def allocate(self, nbytes: int) -> int:
        """Uninitialized memory at a multiple of 256. `nbytes` is positive."""

    def free(self, address: int) -> None:
        """Waits for the work of every stream."""

    def upload(self, target: int, source: int, nbytes: int, stream: int) -> None:
        """Queues a copy from the host, whose memory may change as soon as this returns."""

    def download(self, target: int, source: int, nbytes: int, stream: int) -> None:
        """Copies to the host, after the stream's work."""

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        """Queues a copy within the device."""

    def create_stream(self) -> int:
        """A stream that waits for no other, not even `LEGACY_STREAM`."""

    def destroy_stream(self, stream: int) -> None: ...

    def gpu_of(self, stream: int) -> int:
        """The number of the GPU that has this stream. It need not be this driver's GPU."""

    def synchronize(self, stream: int | None = None) -> None:
        """Waits for the work of a stream, or for that of every library's every stream."""

    def order(self, earlier: int, later: int) -> None:
        """Makes the stream `later` wait for the work that the stream `earlier` has now."""

    def is_capturing(self, stream: int) -> bool:
        """Whether the stream records its work into a graph, in place of running it."""

    def capture_number(self, stream: int) -> int:
        """The number of the stream's capture, which no other capture has."""

    def watch_capture(self, stream: int) -> Callable[[], bool]:
        """Gives a test of whether the graph that is being captured can never run again."""

    def relaxing_captures(self) -> AbstractContextManager[None]:
        """Lets this thread allocate, load, and wait for other streams, during a capture."""

    def load(self, code: DeviceCode) -> Handle:
        """A module."""

    def function(self, module: Handle, symbol: str, shared_bytes: int) -> Handle:
        """A kernel, allowed that much dynamic shared memory."""

    def unload(self, module: Handle) -> None: ...

    def launch(self, call: KernelCall, stream: int) -> None: ...

    def create_graph(self, calls: Sequence[KernelCall]) -> Handle:
        """A graph that makes these calls, each after the one before it."""

    def update_graph(
        self, graph: Handle, position: int, arguments: tuple[int, ...], grid: Grid | None = None
    ) -> None:
        """Gives one call other arguments, and perhaps another grid, for the replays from now on."""

    def replay(self, graph: Handle, stream: int) -> None: ...

    def destroy_graph(self, graph: Handle) -> None: ...

    def create_event(self, is_timed: bool = False) -> Handle:
        """An event, which counts as having happened until it is recorded."""

    def record(self, event: Handle, stream: int) -> None:
        """Has the event happen when the work that the stream has now is done."""

    def wait_for(self, event: Handle, stream: int) -> None:
        """Makes the stream's later work wait for the event's latest `record`."""

    def has_happened(self, event: Handle) -> bool:
        """Whether the event has happened. It does not wait."""

    def seconds_between(self, start: Handle, end: Handle) -> float:
        """The time between two timed events. It waits for `end`."""

    def destroy_event(self, event: Handle) -> None: ...
