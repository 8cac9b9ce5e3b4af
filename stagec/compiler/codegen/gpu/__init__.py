"""Generators of GPU kernels."""
