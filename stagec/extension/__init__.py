"""Ops from outside stagec: subclass `ExtensionOp`, `apply` it to tensors, and `check` it in tests.

An op is one node of the graph until it is compiled for a target. It then runs as an elemental rule,
as a kernel of its own, as an expansion into other ops, or as a NumPy function on the host.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

from stagec.errors import ExtensionError, MismatchError, MissingExtensionError
from stagec.extension.applying import apply, apply_expanded
from stagec.extension.checking import check
from stagec.extension.inference import require_equal
from stagec.extension.op import ExtensionOp, OutputMeta
from stagec.ir import dims
from stagec.runtime.host_calls import (
    ExtensionCacheLimits,
    ExtensionCacheStats,
    ExtensionCacheStore,
    cached,
)
from stagec.support.process import importing

if TYPE_CHECKING:
    from stagec.compiler.codegen.common.extension import KernelBuilder
    from stagec.compiler.codegen.cpu.extension import CpuKernel
    from stagec.compiler.codegen.extensions.memory import Memory
    from stagec.compiler.codegen.extensions.values import MathBuilder, Val
    from stagec.compiler.codegen.gpu.extension import GpuKernel

#: The shape of a tensor: a tuple with a size for each axis. A size is an int, or a `Dim` if only
#: the call decides it.
Shape: TypeAlias = dims.Shape

__all__ = [
    "CpuKernel",
    "ExtensionCacheLimits",
    "ExtensionCacheStats",
    "ExtensionCacheStore",
    "ExtensionError",
    "ExtensionOp",
    "GpuKernel",
    "KernelBuilder",
    "MathBuilder",
    "Memory",
    "MismatchError",
    "MissingExtensionError",
    "OutputMeta",
    "Shape",
    "Val",
    "apply",
    "apply_expanded",
    "cached",
    "check",
    "require_equal",
]


def __getattr__(name: str) -> Any:
    """Loads the types that kernels work with on first use. They do not import MLIR."""
    if name in __all__:
        with importing:
            from stagec.compiler.codegen.common.extension import KernelBuilder
            from stagec.compiler.codegen.cpu.extension import CpuKernel
            from stagec.compiler.codegen.extensions.memory import Memory
            from stagec.compiler.codegen.extensions.values import MathBuilder, Val
            from stagec.compiler.codegen.gpu.extension import GpuKernel

        classes = CpuKernel, GpuKernel, KernelBuilder, MathBuilder, Memory, Val
        return {cls.__name__: cls for cls in classes}[name]
    raise AttributeError(f"module 'stagec.extension' has no attribute {name!r}")
