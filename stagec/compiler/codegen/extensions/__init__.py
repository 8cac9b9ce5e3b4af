"""What the kernels of extension ops are written with: a lasting surface over our own builder.

Importing it loads no MLIR, so a package may name these types and still run where there is none.
"""

from stagec.compiler.codegen.extensions.kernels import CpuKernel, GpuKernel, KernelBuilder
from stagec.compiler.codegen.extensions.memory import Memory
from stagec.compiler.codegen.extensions.values import MathBuilder, Val

__all__ = ["CpuKernel", "GpuKernel", "KernelBuilder", "MathBuilder", "Memory", "Val"]
