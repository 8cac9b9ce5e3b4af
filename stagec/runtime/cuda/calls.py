"""One call of a GPU program: its arrays checked, and brought into the form that kernels need."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from stagec.ir.dtypes import Array
from stagec.ir.types import HOST, Accelerator
from stagec.runtime.arrays import dense
from stagec.runtime.calling.parameters import Parameters
from stagec.runtime.cuda.allocator import Block
from stagec.runtime.cuda.arrays import DeviceArray, using
from stagec.runtime.placement import Memory, mixed_devices

if TYPE_CHECKING:
    from stagec.runtime.cuda.instance import GpuInstance
    from stagec.runtime.profile import Recorder
    from stagec.runtime.program import Plan


def _check_buffers(parameters: Parameters, arrays: Sequence[Memory], device: Accelerator) -> None:
    """Refuses a buffer that is on the host, is read-only, or overlaps another argument."""
    for position in parameters.buffer_positions:
        if isinstance(arrays[position], np.ndarray):
            role = f"the buffer {parameters.paths[position]}"
            raise mixed_devices("the program", device, role, HOST)
    on_device = [array for array in arrays if isinstance(array, DeviceArray)]
    own_blocks = {array.address for array in on_device if not array.is_lent}
    if len(own_blocks) < len(on_device):  # Blocks of our own, each passed once, cannot overlap.
        parameters.check_buffers(
            [x.outline() if isinstance(x, DeviceArray) else np.empty(0) for x in arrays]
        )


def run_on_gpu(
    instance: GpuInstance,
    plan: Plan,
    parameters: Parameters,
    arrays: Sequence[Memory],
    recorder: Recorder | None,
) -> list[DeviceArray]:
    """Queues the program, and gives its results. The instance uploads the host's arrays."""
    driver, device = instance.driver, instance.executable.device.place
    if parameters.buffer_positions:
        _check_buffers(parameters, arrays, device)
    arguments: list[int | Array] = []
    copies: dict[int, DeviceArray] = {}
    in_place = []
    for position, array in enumerate(arrays):
        if isinstance(array, np.ndarray):
            arguments.append(dense(array))
        elif array.is_dense:
            arguments.append(array.address)
            in_place.append(array)
        else:
            copies[position] = array.copy()
            arguments.append(copies[position].address)
    results = [DeviceArray.empty(device, driver, shape, kind.dtype) for shape, kind in plan.results]
    try:
        with using(in_place):
            instance.run(plan, arguments + [result.address for result in results], recorder)
    finally:
        _finish_writes(arrays, copies, parameters.buffer_positions)
    return results


def _finish_writes(
    arrays: Sequence[Memory], copies: Mapping[int, DeviceArray], buffer_positions: Sequence[int]
) -> None:
    """Writes copies back. Waits if a buffer's owner may read it on a stream that we do not know."""
    seen_elsewhere = None
    for position in buffer_positions:
        buffer = arrays[position]
        assert isinstance(buffer, DeviceArray)
        if position in copies:
            buffer.assign(copies[position])
        if not isinstance(buffer.owner, Block) or buffer.owner.is_on_other_streams:
            seen_elsewhere = buffer
    if seen_elsewhere is not None:
        seen_elsewhere.driver.synchronize()
