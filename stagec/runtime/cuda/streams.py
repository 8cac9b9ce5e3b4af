"""The public `Stream`."""

from __future__ import annotations

from typing import Any, NoReturn, Protocol, Self, runtime_checkable

from stagec.errors import InvalidTypeError, InvalidValueError
from stagec.ir.types import Accelerator, DeviceRef
from stagec.runtime.cuda.devices import TrackedStream, driver_for, entered_streams
from stagec.runtime.cuda.interface import LEGACY_STREAM, PER_THREAD_STREAM
from stagec.runtime.cuda.submission import synchronize


@runtime_checkable
class StreamLike(Protocol):
    """A stream of any library, such as PyTorch, CuPy or cuda.core."""

    def __cuda_stream__(self) -> tuple[int, int]:
        """The version of the protocol, which is 0, and the stream's handle."""


class Stream:
    """A CUDA stream, on which `with stream:` queues this thread's calls, copies and reads.

    `Stream(gpu)` makes a new stream on an `Accelerator`. `Stream(theirs)` wraps any object that has
    `__cuda_stream__`, such as a stream of PyTorch or CuPy. On a wrapped stream, stagec's work is
    ordered as that library's own kernels are, and the host never waits for shared memory.

    The innermost `with` block for a GPU counts. Outside any, work goes to PyTorch's current stream
    if PyTorch uses CUDA, and otherwise to CUDA's legacy default stream. Work on different streams
    overlaps, unless it uses the same tensor. `ModelGraph.to` takes a stream too.

    The CPU, or CUDA's per-thread default stream, raises `InvalidValueError`, and a GPU that cannot
    be used raises `DeviceError`. A stream cannot be pickled or copied.
    """

    def __init__(self, device: DeviceRef | StreamLike) -> None:
        self._source = device  # Another library's stream lives only as long as its object.
        if isinstance(device, Accelerator):
            self._stream = TrackedStream.create(driver_for(device.id))
        else:
            handle = _handle_of(device)
            driver = driver_for(driver_for(0).gpu_of(handle))
            self._stream = TrackedStream(driver, handle, is_external=True)

    @property
    def device(self) -> DeviceRef:
        """The GPU that the stream is on."""
        return Accelerator(self._stream.driver.number)

    def synchronize(self) -> None:
        """Waits until the stream has done all its work. A capture raises `UnsupportedError`."""
        synchronize(self._stream.driver, self._stream.handle)

    def __cuda_stream__(self) -> tuple[int, int]:
        """`(0, handle)`, by which other libraries take this stream."""
        return 0, self._stream.handle

    def __enter__(self) -> Self:
        entered_streams.set((*entered_streams.get(), self._stream))
        return self

    def __exit__(self, *error: object) -> None:
        entered_streams.set(entered_streams.get()[:-1])

    def __reduce__(self) -> NoReturn:
        raise InvalidTypeError("a stream cannot be pickled or copied; make one where it is used")

    def __repr__(self) -> str:
        return f"<Stream {self._stream.handle:#x} on {self.device}>"


def _handle_of(stream: Any) -> int:
    if isinstance(stream, DeviceRef):
        raise InvalidValueError(f"only a GPU has streams, and {stream} is none")
    if not callable(getattr(stream, "__cuda_stream__", None)):
        raise InvalidTypeError(
            "a Stream is made from an Accelerator, or from an object with the method "
            f"__cuda_stream__, not from {stream!r:.80}"
        )
    match stream.__cuda_stream__():
        case (0, int(handle)) if handle == PER_THREAD_STREAM:
            raise InvalidValueError(
                "the per-thread default stream is another stream on each thread; create one instead"
            )
        case (0, int(handle)) if 0 <= handle < 2**64:
            return handle or LEGACY_STREAM
        case other:
            raise InvalidValueError(f"__cuda_stream__ must give (0, handle), not {other!r:.80}")
