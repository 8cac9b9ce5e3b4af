"""Weights, from their files to the packed block that kernels read."""
