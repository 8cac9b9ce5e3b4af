"""The steps of a compile. `driver.py` lists them in order."""

#: Each step, in order, with the suffix of its dump.
DUMP_SUFFIXES = {
    "stage": "mlir",
    "simplify": "mlir",
    "recognize": "mlir",
    "decompose": "mlir",
    "prepare": "mlir",
    "fuse": "mlir",
    "schedule": "txt",
    "codegen": "mlir",
    "llvm": "mlir",
    "llvm-ir": "ll",
    "assembly": "s",
}
STEP_NAMES = tuple(DUMP_SUFFIXES)
