"""Benchmarks of stagec against other runtimes."""
