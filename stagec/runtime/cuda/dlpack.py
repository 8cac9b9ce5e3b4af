"""DLPack for a GPU's memory, in both directions.

NumPy makes and consumes the capsules, which for that moment say that the data is on the host. It
never reads the data, and its deleters are native code, safe on any thread and at exit.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from stagec.ir.dtypes import as_dtype
from stagec.ir.types import Accelerator
from stagec.runtime import dlpack
from stagec.runtime.cuda.allocator import Block
from stagec.runtime.cuda.arrays import DeviceArray
from stagec.runtime.cuda.devices import driver_for
from stagec.runtime.cuda.interface import STREAM
from stagec.runtime.memory import address_of

#: The stream of a consumer that orders its work itself.
_NO_STREAM = -1


def export(
    read: Callable[[], Any],
    share: Callable[[], Any],
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """`__dlpack__` of a tensor whose `DeviceArray` `read` gives, and `share` gives for writing."""
    array: DeviceArray = read()
    wanted = None if dl_device is None else tuple(dl_device)
    if wanted == dlpack.HOST_DEVICE and copy is not False:
        return dlpack.to_capsule(array.to_host(), max_version=max_version)
    if wanted not in (None, (dlpack.CUDA, array.device.id)):
        raise BufferError(f"a tensor on {array.device} cannot be shared with the device {wanted}")
    return _to_capsule(array.copy() if copy else share(), stream, max_version=max_version)


def _to_capsule(array: DeviceArray, stream: int | None, **options: Any) -> Any:
    """A capsule for `array`, whose value is there for all that `stream` gets from now on."""
    if stream is not None and (type(stream) is not int or stream < _NO_STREAM):
        raise BufferError(f"a CUDA stream is None, -1 or a handle, not {stream!r}")
    # DLPack forbids 0 as ambiguous, but some consumers pass it for the legacy default stream.
    if stream not in (None, 0, STREAM):
        if stream != _NO_STREAM:
            array.driver.order(STREAM, stream)
        if isinstance(array.owner, Block):
            array.owner.share_with_other_streams()
    capsule = dlpack.to_capsule(array.outline(), **options)
    dlpack.device_in(capsule)[:] = dlpack.CUDA, array.device.id
    return capsule


class _AsIfOnHost:
    """A GPU's DLPack object, ready for our stream, whose capsule NumPy accepts."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self._labelled: tuple[Any, Any, list[int]] | None = None

    def __dlpack__(self, **options: Any) -> Any:
        versions = {"max_version": options["max_version"]} if options.get("max_version") else {}
        capsule = self._source.__dlpack__(stream=STREAM, **versions)
        device = dlpack.device_in(capsule)
        self._labelled = capsule, device, device[:]
        device[:] = dlpack.HOST_DEVICE
        return capsule

    def restore_label(self) -> None:
        """The producer's deleter may look at it. The capsule or the array must still be alive."""
        if self._labelled is not None:
            _, device, label = self._labelled
            device[:] = label


def from_dlpack(source: object, device: Accelerator) -> DeviceArray:
    """An array over the memory of a DLPack object that is on `device`."""
    driver, disguised = driver_for(device.id), _AsIfOnHost(source)
    # PyTorch exports only from its current GPU. Its tensors are writable, which older versions
    # have no way to say.
    torch: Any = sys.modules.get("torch")
    is_pytorch = isinstance(source, getattr(torch, "Tensor", ()))
    try:
        with torch.cuda.device(device.id) if is_pytorch else nullcontext():
            outline = dlpack.from_dlpack(disguised)
    finally:
        disguised.restore_label()
    flags = outline.flags
    return DeviceArray(
        device,
        driver,
        _Loan(outline),
        address_of(outline),
        outline.shape,
        as_dtype(outline.dtype).dtype,
        None if flags.c_contiguous else outline.strides,
        flags.writeable or is_pytorch,
    )


class _Loan:
    """Holds the array that calls the producer's deleter, where no debugger will print it."""

    __slots__ = ("__outline",)

    def __init__(self, outline: np.ndarray[Any, Any]) -> None:
        self.__outline = outline
