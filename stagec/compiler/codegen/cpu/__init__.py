"""The CPU's kernels, in explicit SIMD and cut into tasks for the thread pool, and its host code.

A new kernel is a file here and an entry of `GENERATORS` in `generators.py`. The generators are
`loops.py`, `reductions.py`, `matmul.py`, `winograd.py`, `attention.py`, `sorting/`, `scan.py`,
`scatter.py` and `int4.py`. All of them build on `kernel.py`, and those that multiply matrices also
on `tiles.py` and `operands.py`. `host.py` and `host_routines.py` emit the code that launches the
kernels.
"""
