"""The CPUs and GPUs that code is generated for, and which of them a device stands for."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from functools import cache
from typing import ClassVar, TypeAlias

from stagec.errors import DeviceError, InvalidValueError
from stagec.ir.dtypes import DType
from stagec.ir.graph import Module
from stagec.ir.types import HOST, Accelerator, DeviceRef
from stagec.support import config
from stagec.support.amx import request_amx
from stagec.support.config import CPU_LEVELS
from stagec.support.hwcaps import dot_features
from stagec.support.process import importing, uninterrupted


@dataclass(frozen=True)
class CpuTarget:
    """What the code generators know about a CPU.

    `triple`, `cpu` and `features` go to LLVM, which legalizes any vector width, so the tile shapes
    of every target run on any host. `has_fma` and `has_float16` say that fused multiply-add and
    conversions of float16 are instructions. Without them LLVM would call a support library.
    """

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    vector_registers: int
    has_fma: bool
    has_float16: bool

    #: The instructions of CPUs that round to bfloat16 flush subnormals, so none is used.
    has_bfloat16: ClassVar[bool] = False

    def lanes(self, dtype: DType) -> int:
        """How many values of `dtype` a vector register holds while they are computed with."""
        return self.vector_bytes // max(dtype.itemsize, 4)

    def with_vectors_of(self, level: str) -> CpuTarget:
        """This CPU, with the vector width and the register tiles of another level."""
        vector_bytes, vector_registers = VECTOR_LEVELS[level]
        return replace(self, vector_bytes=vector_bytes, vector_registers=vector_registers)

    def obstacle_on(self, host: CpuTarget) -> str | None:
        """Why code for this target cannot run on `host`, if it cannot."""
        if _platform(self.triple) != _platform(host.triple):
            return f"it was compiled for {self.triple}, and this is {host.triple}"
        if missing := enabled_features(self.features) - enabled_features(host.features):
            needs = f"it was compiled for {self.cpu}, and needs {', '.join(sorted(missing))}"
            if host.cpu == config.get_cpu_level():
                return f"{needs}, but the CPU level is capped at {host.cpu}"
            is_withheld = "amx-tile" in missing and host.cpu == self.cpu
            return f"{needs}, but the system does not let it use AMX" if is_withheld else needs
        if not self.features and self.cpu not in ("generic", "x86-64", host.cpu):
            return f"it was compiled for {self.cpu}, whose features are not known"
        return None


def _platform(triple: str) -> tuple[str, str]:
    """The architecture and the system of a triple, without the vendor and any version."""
    architecture, _, rest = triple.partition("-")
    return architecture.replace("arm64", "aarch64"), re.sub("[0-9.]", "", rest.partition("-")[2])


def enabled_features(features: str) -> set[str]:
    """The names that a list such as "+avx2,-avx512f" switches on."""
    return {feature[1:] for feature in features.split(",") if feature.startswith("+")}


#: The bytes of a vector register, and the number of them.
VECTOR_LEVELS = {"baseline": (16, 16), "neon": (16, 32), "avx2": (32, 16), "avx512": (64, 32)}


def describe_cpu(triple: str, cpu: str, features: str) -> CpuTarget:
    """The target for an LLVM triple, a CPU name and features such as "+avx2,-avx512f"."""
    enabled = enabled_features(features)
    if triple.startswith(("aarch64", "arm64")):
        return CpuTarget(triple, cpu, features, *VECTOR_LEVELS["neon"], True, True)
    level = "avx512" if "avx512bw" in enabled else "avx2" if "avx2" in enabled else "baseline"
    has_fma, has_float16 = "fma" in enabled, "f16c" in enabled
    return CpuTarget(triple, cpu, features, *VECTOR_LEVELS[level], has_fma, has_float16)


#: What each level of x86-64 adds to the one before it.
_X86_LEVELS = {
    "x86-64": "",
    "x86-64-v2": "cx16 sahf popcnt crc32 sse3 ssse3 sse4.1 sse4.2",
    "x86-64-v3": "avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave",
    "x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
}


def named_target(name: str) -> CpuTarget:
    """The target whose code runs on every CPU of a level, under Linux."""
    if not isinstance(name, str) or name not in CPU_LEVELS:
        raise InvalidValueError(
            f"{name!r} is no target; the targets are {', '.join(CPU_LEVELS)}, "
            "and a GPU's arch such as sm_90"
        )
    if name == "aarch64":
        return describe_cpu("aarch64-unknown-linux-gnu", "generic", "")
    levels = CPU_LEVELS[: CPU_LEVELS.index(name) + 1]
    features = [f"+{feature}" for level in levels for feature in _X86_LEVELS[level].split()]
    return describe_cpu("x86_64-unknown-linux-gnu", name, ",".join(features))


@cache
@uninterrupted()
def detected_target() -> CpuTarget:
    """The CPU that this process runs on, with all the features that the system lets it use."""
    with importing:
        from stagec.support.llvm import llvm

    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system; the CPU's name then implies them.
        features = ""
    if "amx-tile" in enabled_features(features) and not request_amx():
        features = features.replace("+amx-", "-amx-")
    triple = llvm.get_process_triple()
    if triple.startswith("aarch64") and features:
        features = ",".join([features, *(f"+{name}" for name in dot_features())])
    return describe_cpu(triple, llvm.get_host_cpu_name(), features)


def host_target() -> CpuTarget:
    """The CPU that this process compiles for: its own, within the cap on the CPU level."""
    host, level = detected_target(), config.get_cpu_level()
    return host if level is None else _capped(host, level)


@cache
def _capped(host: CpuTarget, level: str) -> CpuTarget:
    cap = named_target(level)
    if _platform(cap.triple)[0] != _platform(host.triple)[0]:
        raise InvalidValueError(f"the CPU level {level} is no level of this CPU, {host.triple}")
    cap = replace(cap, triple=host.triple)
    return host if cap.obstacle_on(host) else cap


def portable_target() -> CpuTarget:
    """The level of this architecture that every machine with a supported GPU has."""
    host = host_target()
    levels = (named_target(name) for name in ("x86-64-v3", "x86-64", "aarch64"))
    return next((level for level in levels if level.obstacle_on(host) is None), host)


_GPU_ARCH = re.compile("sm_([0-9]{2,3})a?")
#: The KiB of shared memory that a block can ask for. Every other GPU since sm_80 has 99.
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}


@dataclass(frozen=True)
class GpuTarget:
    """What the code generators know about an NVIDIA GPU.

    `tf32` lets float32 matmuls round their operands for the tensor cores. `host` is the CPU whose
    code prepares the weights.
    """

    arch: str
    tf32: bool = False
    host: CpuTarget = field(default_factory=portable_target)
    #: The multiprocessors that a grid should fill: by default, those of an A100 or an H100.
    #: The code for any count runs on every GPU of the arch.
    multiprocessors: int = field(default=0, compare=False)

    triple: ClassVar[str] = "nvptx64-nvidia-cuda"
    has_fma: ClassVar[bool] = True
    has_float16: ClassVar[bool] = True
    has_bfloat16: ClassVar[bool] = True
    #: The widest access of one thread.
    vector_bytes: ClassVar[int] = 16

    def __post_init__(self) -> None:
        if not is_gpu_arch(self.arch) or self.capability < 80:
            raise InvalidValueError(f"arch must be 'sm_80' or later, not {self.arch!r}")
        if not self.multiprocessors:
            object.__setattr__(self, "multiprocessors", 132 if self.capability >= 90 else 108)

    @property
    def capability(self) -> int:
        """90 for "sm_90" and "sm_90a"."""
        return _capability(self.arch)

    @property
    def is_hopper(self) -> bool:
        """Whether the code may use what only that generation has, such as `wgmma`."""
        return self.arch == "sm_90a"

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that a block can have. Above 48 KiB it must be dynamic."""
        return _SHARED_KIB.get(self.capability, 99) << 10

    def lanes(self, dtype: DType) -> int:
        """How many values of `dtype` the widest access holds while they are computed with."""
        return self.vector_bytes // max(dtype.itemsize, 4)

    def obstacle_on(self, arch: str) -> str | None:
        """Why code for this target cannot run on a GPU of `arch`, if it cannot."""
        if _capability(arch) < self.capability:
            return f"it was compiled for {self.arch}, and the GPU is the older {arch}"
        if self.arch.endswith("a") and _capability(arch) != self.capability:
            return f"code for {self.arch} runs on that generation alone, and the GPU is {arch}"
        return None


Target: TypeAlias = CpuTarget | GpuTarget


def is_gpu_arch(name: object) -> bool:
    return isinstance(name, str) and _GPU_ARCH.fullmatch(name) is not None


def _capability(arch: str) -> int:
    return int(arch.removeprefix("sm_").removesuffix("a"))


def target_for(module: Module) -> Target:
    """This CPU, or the module's GPU. The driver is asked only if the device names no arch."""
    device = module.device
    if not isinstance(device, Accelerator):
        return host_target()
    if device.arch:
        return GpuTarget(device.arch, module.tf32)
    with importing:
        from stagec.runtime.cuda.devices import driver_for

    try:
        gpu = driver_for(device.id).properties
    except DeviceError as error:
        hint = f"to compile without a GPU, name its arch: Accelerator({device.id}, arch='sm_90')"
        raise DeviceError(f"{error.message}\n{hint}") from error
    if _capability(gpu.arch) < 80:
        raise DeviceError(
            f"GPU {device.id}, the {gpu.name}, is {gpu.arch}; stagec needs sm_80 or later"
        )
    return GpuTarget(gpu.arch, module.tf32, multiprocessors=gpu.multiprocessors)


def device_for(module: Module, target: Target) -> DeviceRef:
    """Where the module's code for `target` runs."""
    if not isinstance(target, GpuTarget):
        return HOST
    if not isinstance(module.device, Accelerator):
        return Accelerator(0, target.arch)
    return replace(module.device, arch=target.arch) if module.device.arch else module.device
