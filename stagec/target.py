"""Descriptions of the CPUs that code is generated for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

from stagec.ir.dtypes import DType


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

    def lanes(self, dtype: DType) -> int:
        """How many values of `dtype` a vector register holds while they are computed with."""
        return self.vector_bytes // max(dtype.itemsize, 4)

    def with_vectors_of(self, level: str) -> CpuTarget:
        """This CPU, with the vector width and the register tiles of another level."""
        vector_bytes, vector_registers = VECTOR_LEVELS[level]
        return replace(self, vector_bytes=vector_bytes, vector_registers=vector_registers)


#: The bytes of a vector register, and the number of them.
VECTOR_LEVELS = {"baseline": (16, 16), "neon": (16, 32), "avx2": (32, 16), "avx512": (64, 32)}


def describe_cpu(triple: str, cpu: str, features: str) -> CpuTarget:
    """The target for an LLVM triple, a CPU name and features such as "+avx2,-avx512f"."""
    enabled = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if triple.startswith(("aarch64", "arm64")):
        return CpuTarget(triple, cpu, features, *VECTOR_LEVELS["neon"], True, True)
    level = "avx512" if "avx512bw" in enabled else "avx2" if "avx2" in enabled else "baseline"
    has_fma, has_float16 = "fma" in enabled, "f16c" in enabled
    return CpuTarget(triple, cpu, features, *VECTOR_LEVELS[level], has_fma, has_float16)


@cache
def host_target() -> CpuTarget:
    """The CPU that this process runs on."""
    import llvmlite.binding as llvm

    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system; the CPU's name then implies them.
        features = ""
    return describe_cpu(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
