"""A program that is compiled for a GPU."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from stagec.ir.dtypes import Array
from stagec.ir.types import Accelerator
from stagec.runtime.cuda.instance import GpuInstance
from stagec.runtime.cuda.modules import GpuCode
from stagec.runtime.cuda.steps import HostProgram
from stagec.runtime.executable import Executable, Packed
from stagec.runtime.target import GpuTarget


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GpuExecutable(Executable):
    """Its `code` for the CPU holds only the recipes, which prepare the weights."""

    gpu_code: GpuCode
    host: HostProgram
    device: Accelerator = field(default_factory=Accelerator)

    @property
    def target(self) -> GpuTarget:
        return self.gpu_code.target

    def bind(self, weights: Mapping[str, Array]) -> GpuInstance:
        return GpuInstance(self, self.pack(weights))

    def adopt(self, packed: Packed) -> GpuInstance:
        return GpuInstance(self, packed)

    def assembly(self) -> str:
        """The PTX module."""
        return self.gpu_code.code.ptx
