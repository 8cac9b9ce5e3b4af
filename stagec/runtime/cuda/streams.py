"""CUDA streams, as users name them."""

from __future__ import annotations

from typing import Any, NoReturn, Protocol, Self, runtime_checkable

from stagec.errors import InvalidTypeError, InvalidValueError
from stagec.ir.types import Accelerator, DeviceRef
from stagec.runtime.cuda import devices, submission
from stagec.runtime.cuda.devices import Queue, driver_for
from stagec.runtime.cuda.interface import STREAM

#: CUDA's handle for "the default stream of whichever thread uses this handle".
_PER_THREAD_STREAM = 2


@runtime_checkable
class StreamLike(Protocol):
    """A stream of any library, such as PyTorch, CuPy or cuda.core."""

    def __cuda_stream__(self) -> tuple[int, int]: ...


class Stream:
    """A new stream on a GPU, or another library's stream.

    Inside `with stream:`, this thread's work for that GPU is queued on it.
    """

    def __init__(self, device: DeviceRef | StreamLike) -> None:
        self._source = device  # Another library's stream lives only as long as its object.
        if isinstance(device, Accelerator):
            self._device, self._queue = device.place, Queue.create(driver_for(device.id))
            return
        handle = _handle_of(device)
        self._device = Accelerator(driver_for(0).gpu_of(handle))
        self._queue = Queue(driver_for(self._device.id), handle)
        self._queue.is_callers = True

    @property
    def device(self) -> DeviceRef:
        """The GPU that it is on."""
        return self._device

    def synchronize(self) -> None:
        """Waits until the stream has done all its work."""
        submission.synchronize(self._queue.driver, self._device.id, self._queue.stream)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._queue.stream

    def __enter__(self) -> Self:
        devices.entered.set((*devices.entered.get(), self._queue))
        return self

    def __exit__(self, *error: object) -> None:
        devices.entered.set(devices.entered.get()[:-1])

    def __reduce__(self) -> NoReturn:
        raise InvalidTypeError("a stream cannot be pickled or copied; make one where it is used")

    def __repr__(self) -> str:
        return f"<Stream {self._queue.stream:#x} on {self._device}>"


def _handle_of(stream: Any) -> int:
    if isinstance(stream, DeviceRef):
        raise InvalidValueError(f"only a GPU has streams, and {stream} is none")
    if not callable(getattr(stream, "__cuda_stream__", None)):
        raise InvalidTypeError(
            "a Stream is made from an Accelerator, or from an object with the method "
            f"__cuda_stream__, not from {stream!r:.80}"
        )
    match stream.__cuda_stream__():
        case (0, int(handle)) if handle == _PER_THREAD_STREAM:
            raise InvalidValueError(
                "the per-thread default stream is another stream on each thread; create one instead"
            )
        case (0, int(handle)) if 0 <= handle < 2**64:
            return handle or STREAM
        case other:
            raise InvalidValueError(f"__cuda_stream__ must give (0, handle), not {other!r:.80}")
