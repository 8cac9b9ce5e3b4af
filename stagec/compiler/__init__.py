"""The compiler, from a staged graph to machine code. `driver.py` runs its steps in order.

`backend.py` has the steps that need MLIR, and `step_log.py` times, dumps and checks each one.

- `transforms/` turns a program into another while it is traced, as `vmap` does.
- `passes/` rewrites the graph, until only kernels and the control flow between them are left.
- `schedule/` gives each value and weight its place in memory.
- `codegen/` emits the kernels and the host code as MLIR, for the CPU or a GPU.
- `lowering/` takes that MLIR to LLVM IR and to machine code.
- `cache/` keeps compiled programs, and is asked before any step runs.
"""

#: The steps, in order. They stand here so that the command line can list them without MLIR.
STEP_NAMES = (
    "stage",
    "simplify",
    "recognize",
    "decompose",
    "prepare",
    "fuse",
    "schedule",
    "codegen",
    "llvm",
    "llvm-ir",
    "assembly",
)
