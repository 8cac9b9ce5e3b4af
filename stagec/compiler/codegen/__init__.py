"""Turns a schedule into MLIR: a function for each kernel, and the host code that launches them.

The kernels are in `cpu/` and `gpu/`, and a new one goes there. The other folders serve both.
`builder/` makes MLIR ops from typed values, and `math/` computes functions and casts with them.
`common/` says what a kernel's graph reads and computes at an index, whatever its loops are.
`extensions/` has the public values and memory, with which users write kernels of their own.
`c/` has the header and the functions that make a CPU's program a C library.
"""
