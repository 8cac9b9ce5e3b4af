"""From kernels in upstream MLIR dialects to machine code."""
