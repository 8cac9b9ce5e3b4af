"""Which target a module's device stands for, and the other way round."""

from __future__ import annotations

from dataclasses import replace

from stagec.errors import DeviceError
from stagec.ir.graph import Module
from stagec.ir.types import HOST, Accelerator, DeviceRef
from stagec.runtime.target import GpuTarget, Target, host_target
from stagec.support.forks import importing


def target_for(module: Module) -> Target:
    """This CPU, or the GPU. Only a device that names no arch is asked about itself."""
    device = module.device
    if not isinstance(device, Accelerator):
        return host_target()
    if device.arch:
        return GpuTarget(device.arch, module.tf32)
    return _target_of(device.id, module.tf32)


def device_for(module: Module, target: Target) -> DeviceRef:
    """Where the module's code for `target` runs."""
    if not isinstance(target, GpuTarget):
        return HOST
    if not isinstance(module.device, Accelerator):
        return Accelerator(0, target.arch)
    return replace(module.device, arch=module.device.arch and target.arch)


def _target_of(number: int, tf32: bool) -> GpuTarget:
    with importing:
        from stagec.runtime.cuda.devices import driver_for

    try:
        properties = driver_for(number).properties
    except DeviceError as error:
        hint = f"to compile without a GPU, name its arch: Accelerator({number}, arch='sm_90')"
        raise DeviceError(f"{error.message}\n{hint}") from error
    if GpuTarget("sm_80").obstacle_on(properties.arch):
        raise DeviceError(
            f"GPU {number}, the {properties.name}, is {properties.arch}; "
            "stagec needs sm_80 or later"
        )
    return GpuTarget(properties.arch, tf32, multiprocessors=properties.multiprocessors)
