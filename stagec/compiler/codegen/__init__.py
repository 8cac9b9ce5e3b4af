"""Kernels and host code as MLIR. Each package here uses only those before it.

`builder`, `math`, `numerics`, `extensions` and `kernel` serve every target. `cpu` and `gpu` supply
the loops.
"""
