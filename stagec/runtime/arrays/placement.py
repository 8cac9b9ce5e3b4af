"""Arrays on any device: where they are, and how they get elsewhere.

What concerns a GPU is imported when the first such array appears.
"""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from stagec.errors import InvalidTypeError, InvalidValueError, StagecError
from stagec.ir.dtypes import Array
from stagec.ir.types import HOST, Accelerator, DeviceRef, as_device
from stagec.runtime.arrays import dlpack, host
from stagec.support.process import importing

if TYPE_CHECKING:
    from stagec.runtime.cuda.arrays import DeviceArray

Memory: TypeAlias = "Array | DeviceArray"


@cache
def _cuda() -> Any:
    """The GPU's runtime. An import statement in each call would cost as much as a launch."""
    with importing:
        import stagec.runtime.cuda.dlpack  # It imports the other modules that are used here.
    return stagec.runtime.cuda


def device_of(memory: Memory) -> DeviceRef:
    return HOST if isinstance(memory, np.ndarray) else memory.device


def memory_in(value: Any, role: str = "the data") -> Memory:
    """The memory of an array or a DLPack object, on the host or on a GPU."""
    kind, number = dlpack.HOST_DEVICE if isinstance(value, np.ndarray) else dlpack.device_of(value)
    if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        array = host.view_of(value, role)
        if kind == dlpack.CUDA_HOST:
            _cuda().dlpack.wait_for_pinned_memory()
        return array
    cuda = _cuda()
    try:
        is_ours = isinstance(value, cuda.arrays.DeviceArray)
        memory: DeviceArray = (
            value if is_ours else cuda.dlpack.from_dlpack(value, Accelerator(number))
        )
        return memory
    except StagecError:
        raise
    except dlpack.ERRORS as error:
        raise InvalidTypeError(f"{role} cannot be read through DLPack: {error}") from error


def on_host(memory: Memory) -> Array:
    """`memory` itself if it is on the host, and otherwise a copy."""
    return memory if isinstance(memory, np.ndarray) else memory.to_host()


def copy_of(memory: Memory) -> Memory:
    """A dense copy on the same device."""
    return host.dense_copy(memory) if isinstance(memory, np.ndarray) else memory.copy()


def copy_to(memory: Memory, device: DeviceRef) -> Memory:
    """A dense copy on `device`. From one GPU to another it goes through the host."""
    if device_of(memory) == device.place:
        return copy_of(memory)
    if not isinstance(device, Accelerator):
        return on_host(memory)
    copy: DeviceArray = _cuda().arrays.DeviceArray.upload(on_host(memory), device)
    return copy


def synchronize(device: DeviceRef) -> None:
    """Waits for all the work on every stream of a GPU. For the CPU, it returns at once."""
    if isinstance(gpu := as_device(device), Accelerator):
        _cuda().submission.synchronize(_cuda().devices.driver_for(gpu.id))


def is_recording(device: DeviceRef) -> bool:
    """Whether work for `device` now goes into a CUDA graph that another library is capturing."""
    return isinstance(device, Accelerator) and _cuda().submission.is_capturing(device.id)


def check_ops_can_run(device: DeviceRef) -> None:
    """Refuses lazy ops while a CUDA graph is captured, as it would miss those computed later."""
    if is_recording(device):
        _cuda().submission.refuse_in_capture(
            "the ops of tensors outside a compiled function",
            "move them into one, or compute them before the capture with stagec.realize",
        )


def is_writable(memory: Memory) -> bool:
    return memory.flags.writeable if isinstance(memory, np.ndarray) else memory.is_writable


def overlap(first: Memory, second: Memory) -> bool:
    """Whether two arrays may have a byte in common."""
    if device_of(first) != device_of(second):
        return False
    one, other = (x if isinstance(x, np.ndarray) else x.layout_view() for x in (first, second))
    return host.overlap(one, other)


def mixed_devices(first: str, here: DeviceRef, second: str, there: DeviceRef) -> InvalidValueError:
    """The error for two things that must be on one device."""
    return InvalidValueError(
        f"{first} is on {here}, but {second} is on {there}; a program runs on one device, so move "
        "one of them with Tensor.to(device)"
    )
