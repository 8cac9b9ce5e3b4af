"""DLPack for a GPU's memory, in both directions.

NumPy makes and consumes the capsules, which for that moment say that the data is on the host. It
is never allowed to copy, so it never reads the data. Its deleters are native code, safe on any
thread and at exit.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

from stagec.errors import DeviceError
from stagec.ir.dtypes import as_dtype
from stagec.ir.types import Accelerator
from stagec.runtime.arrays import dlpack
from stagec.runtime.arrays.memory import address_of
from stagec.runtime.cuda.allocator import ANY_STREAM, Block
from stagec.runtime.cuda.arrays import DeviceArray
from stagec.runtime.cuda.devices import driver_for
from stagec.runtime.cuda.interface import LEGACY_STREAM, PER_THREAD_STREAM, UNKNOWN_CAPTURE
from stagec.runtime.cuda.submission import ExternalMemory, refuse_in_capture, submit, synchronize

#: The stream of a consumer that orders its work itself.
_UNORDERED = -1


def export(
    read: Callable[[], Any],
    share: Callable[[], Any],
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """A tensor's `__dlpack__`. `read()` gives its array, and `share()` one to be written."""
    array: DeviceArray = read()
    wanted = None if dl_device is None else tuple(dl_device)
    if wanted == dlpack.HOST_DEVICE and copy is not False:
        return dlpack.as_copy(dlpack.to_capsule(array.to_host(), max_version=max_version))
    if wanted not in (None, (dlpack.CUDA, array.device.id)):
        raise BufferError(f"a tensor on {array.device} cannot be shared with the device {wanted}")
    if stream is not None and (type(stream) is not int or stream < _UNORDERED):
        raise BufferError(f"a CUDA stream is None, -1 or a handle, not {stream!r}")
    # DLPack forbids 0 as ambiguous, but some consumers pass it for the legacy default stream.
    stream = stream or LEGACY_STREAM
    if not copy:
        array = share()
    if dlpack.needs_copy(array.is_writable, max_version, copy):
        return dlpack.as_copy(_to_capsule(array.copy(), stream, max_version))
    return _to_capsule(array, stream, max_version)


def _to_capsule(array: DeviceArray, stream: int, max_version: tuple[int, int] | None) -> Any:
    """A capsule for `array`. Work that is queued on `stream` from now on sees its value."""
    with array.submit() as submission:
        if stream not in (_UNORDERED, submission.stream):
            if submission.is_captured:
                refuse_in_capture("a hand-over to another stream", "share the tensor after it")
            submission.driver.order(submission.stream, stream)
    if isinstance(array.owner, Block):
        is_unknown = stream in (_UNORDERED, PER_THREAD_STREAM)
        array.owner.share_with(ANY_STREAM if is_unknown else stream)
    capsule = dlpack.to_capsule(array.layout_view(), max_version=max_version, copy=False)
    dlpack.device_in(capsule)[:] = dlpack.CUDA, array.device.id
    return capsule


class _AsIfOnHost:
    """A GPU's DLPack object, ready for `stream`, whose capsule NumPy accepts."""

    def __init__(self, source: Any, stream: int) -> None:
        self._source, self._stream = source, stream
        self._relabelled: tuple[Any, Any, list[int]] | None = None

    def __dlpack__(self, **options: Any) -> Any:
        versions = {"max_version": options["max_version"]} if options.get("max_version") else {}
        capsule = self._source.__dlpack__(stream=self._stream, **versions)
        device = dlpack.device_in(capsule)
        self._relabelled = capsule, device, device[:]
        device[:] = dlpack.HOST_DEVICE
        return capsule

    def restore_device(self) -> None:
        """The producer's deleter may look at it. The capsule or the array must still be alive."""
        if self._relabelled is not None:
            _, device, original = self._relabelled
            device[:] = original


def wait_for_pinned_memory() -> None:
    """Waits for the thread's current GPU, which may be copying into such memory.

    DLPack names no GPU for it, and orders nothing. Where stagec can open none, it cannot wait.
    """
    with suppress(DeviceError):
        synchronize(driver_for(driver_for(0).gpu_of(LEGACY_STREAM)))


def from_dlpack(source: Any, device: Accelerator) -> DeviceArray:
    """An array over the memory of a DLPack object that is on `device`."""
    # PyTorch exports only from its current GPU, and does so much faster when it has nothing to
    # order. Its tensors are writable, which older versions have no way to say.
    torch: Any = sys.modules.get("torch")
    is_pytorchs = isinstance(source, getattr(torch, "Tensor", ()))
    if is_negated := dlpack.is_negated(source):
        source = source.resolve_neg()
    with submit(driver_for(device.id)) as submission:
        is_in_order = is_pytorchs and submission.stream == submission.pytorch_stream
        wrapper = _AsIfOnHost(source, _UNORDERED if is_in_order else submission.stream)
        try:
            with torch.cuda.device(device.id) if is_pytorchs else nullcontext():
                view = dlpack.from_dlpack(wrapper)
        except RuntimeError as error:
            # Each library has a class of its own for CUDA's errors, and passes on their text.
            if "captur" not in str(error).lower():
                raise
            if submission.is_captured:
                what = "a hand-over from another stream"
                refuse_in_capture(what, "take the array with Tensor.from_dlpack before the capture")
            raise DeviceError(f"{UNKNOWN_CAPTURE} ({error})") from error
        finally:
            wrapper.restore_device()
    flags = view.flags
    return DeviceArray(
        device,
        ExternalMemory(view, submission.eager_stream, is_pytorchs),
        address_of(view),
        view.shape,
        as_dtype(view.dtype).dtype,
        None if flags.c_contiguous else view.strides,
        (flags.writeable or is_pytorchs) and not is_negated,
    )
