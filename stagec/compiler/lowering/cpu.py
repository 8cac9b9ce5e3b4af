"""Lowers CPU kernels from upstream MLIR dialects to LLVM IR."""

from __future__ import annotations

from functools import cache
from typing import Any

from mlir import ir

from stagec.compiler.lowering.machine import emit_object
from stagec.compiler.lowering.pipelines import kernel_context, run_pipeline, translate
from stagec.errors import UnsupportedError
from stagec.runtime.target import describe_cpu
from stagec.support import resources

__all__ = ["compile_thread_pool", "kernel_context", "lower_to_llvm_dialect", "translate"]


def lower_to_llvm_dialect(module: Any) -> None:
    """Rewrites an `mlir.ir.Module` of kernels, in place, until it has only `llvm` ops."""
    run_pipeline(module, "lowering/cpu/to_llvm.pipeline")


@cache
def compile_thread_pool(triple: str) -> bytes:
    """The thread pool's object code for the baseline CPU of an x86-64 or AArch64 triple."""
    architecture = triple.partition("-")[0].replace("arm64", "aarch64")
    if architecture not in ("x86_64", "aarch64"):
        raise UnsupportedError(f"stagec runs on x86-64 and AArch64, not on {triple!r}")
    files = ["lowering/cpu/thread_pool.mlir", f"lowering/cpu/pause_{architecture}.mlir"]
    with kernel_context():
        module = ir.Module.parse("".join(map(resources.read_text, files)))
        lower_to_llvm_dialect(module)
        llvm_ir = translate(module)
    # The pool's time goes to cache misses, which no optimizer removes.
    return emit_object(llvm_ir, describe_cpu(triple, "generic", ""), optimize=False)
