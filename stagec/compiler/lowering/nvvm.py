"""Lowers GPU kernels through the `nvvm` dialect to LLVM IR, and that to PTX."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mlir import ir

from stagec.compiler.lowering import machine, pipelines
from stagec.runtime.target import GpuTarget

#: The generations that LLVM knows, oldest first. With any other it would abort the process.
_CAPABILITIES = (80, 86, 87, 88, 89, 90, 100, 101, 103, 110, 120, 121)
_FIRST_WITH_OWN_FEATURES = 90


@contextmanager
def kernel_context() -> Iterator[None]:
    """Activates an MLIR context and a location in which GPU kernels can be built and lowered."""
    with pipelines.kernel_context():
        for name in ("gpu", "nvvm"):
            ir.Context.current.get_dialect_descriptor(name)
        yield


def lower_to_llvm_dialect(module: Any) -> None:
    """Rewrites the `gpu.module` in an `mlir.ir.Module` until it has only `llvm` and `nvvm` ops."""
    pipelines.run_pipeline(module, "lowering/nvvm/to_nvvm.pipeline")


def translate(module: Any) -> str:
    """The LLVM IR of the lowered `gpu.module` in `module`."""
    (kernels,) = module.body.operations
    return pipelines.translate(kernels)


def emit_ptx(llvm_ir: str, target: GpuTarget) -> str:
    """One PTX module, in the oldest version of PTX that knows its architecture."""
    return machine.emit_assembly(llvm_ir, machine.Processor(target.triple, _known_arch(target), ""))


def _known_arch(target: GpuTarget) -> str:
    """The target's arch, or else the nearest earlier one, whose PTX the driver can translate."""
    capability = max(known for known in _CAPABILITIES if known <= target.capability)
    is_specific = target.arch == f"sm_{capability}a" and capability >= _FIRST_WITH_OWN_FEATURES
    return target.arch if is_specific else f"sm_{capability}"
