"""A small typed builder of MLIR, with which an emitter reads like the kernel that it emits.

`values.py` has numbers and vectors with Python's operators, and `pointers.py` has loads and
stores. Both can be imported without MLIR. `builder.py` has modules, functions, loops and branches.
"""
