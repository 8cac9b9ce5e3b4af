"""One call of a GPU program: its arrays checked, and brought into the form that kernels need."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from stagec.ir.dtypes import Array
from stagec.ir.types import HOST, Accelerator
from stagec.runtime.arrays import dense
from stagec.runtime.calling.parameters import Parameters
from stagec.runtime.cuda.arrays import DeviceArray
from stagec.runtime.cuda.work import begin_work, refuse_recording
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
    own_blocks = {x.owner for x in on_device if x.is_writable and x.is_dense and not x.is_lent}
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
    owners = [array.owner for array in arrays if not isinstance(array, np.ndarray)]
    with begin_work(driver, device.id, owners) as work:
        arguments: list[int | Array] = []
        copied_buffers: list[tuple[DeviceArray, DeviceArray]] = []
        for position, array in enumerate(arrays):
            if isinstance(array, np.ndarray):
                if work.is_recorded and array.size > 1:
                    what = f"the upload of argument {parameters.paths[position]}"
                    refuse_recording(what, "move it to the GPU before the capture")
                arguments.append(dense(array))
                continue
            operand = array if array.is_dense else array.copy_in(work)
            arguments.append(operand.address)
            if position in parameters.buffer_positions:
                work.is_synchronous |= array.is_lent  # Its owner may read it on any stream.
                if operand is not array:
                    copied_buffers.append((array, operand))
        results = [DeviceArray.empty(device, work, shape, t.dtype) for shape, t in plan.results]
        try:
            instance.run(work, plan, arguments + [result.address for result in results], recorder)
        finally:
            for buffer, copy in copied_buffers:
                buffer.assign(work, copy)
    return results
