"""The CPU's kernels, in explicit SIMD and cut into tasks for the thread pool, and its host code.

A new kernel is a file here and an entry of `GENERATORS` in `generators.py`. All generators
build on `kernel.py`, and those that multiply matrices also on `tiles.py`, whose shapes stand in
`blocking.py`. `host/` emits the code that launches the kernels. The page "CPU kernels" of the
manual describes each generator.
"""
