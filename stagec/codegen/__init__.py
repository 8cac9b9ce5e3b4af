"""Kernels and host code as MLIR, written with a small typed builder."""
