"""From kernels in upstream MLIR dialects to machine code.

`cpu.py` and `nvvm.py` lower each target's kernels to LLVM IR, by the pass pipelines in the
repository's `lowering/` folder. `pipelines.py` runs those, and holds the MLIR context.
`machine.py` has LLVM compile the IR. Threads share a long text in the parts that `parts.py` cuts,
and `elf.py` joins their object files.
"""
