"""The public values and memory, with which users write the kernels of extension ops.

They wrap the compiler's own builder, check what they are given, and import no MLIR. `values.py`
has `Val` and `MathBuilder`, which are all that an elemental rule needs. `memory.py` has `Memory`
and the checks on its indices. The builders of whole kernels stand beside the kernels that they
wrap, in the file `extension.py` of `common/`, `cpu/` and `gpu/`.
"""
