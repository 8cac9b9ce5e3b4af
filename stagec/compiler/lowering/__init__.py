"""From kernels in upstream MLIR dialects to machine code.

`cpu.py` and `nvvm.py` lower each target's kernels to LLVM IR, by the pass pipelines in the
repository's `lowering/` folder. `pipelines.py` runs those, and holds the MLIR context.
`machine.py` has LLVM compile the IR. Idle cores begin with the parts that `parts.py` cuts off a
long program, and `elf.py` joins their object files. `c_library.py` adds the functions of a C
library to a program's code.
"""
