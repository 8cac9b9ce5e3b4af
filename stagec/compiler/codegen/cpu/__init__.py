"""Kernels for CPUs: explicit SIMD, in tasks for the thread pool."""
