"""What runs a compiled program. It knows arrays but no tensors, and imports no MLIR.

`program.py` describes a compiled program, and `steps.py` what its host does. `executable.py` joins
that with machine code for a CPU or GPU of `target.py`. `function.py` is the callable on arrays,
which binds `weights/`, checks its arguments by `calling/`, and runs them on `cpu/` or `cuda/`.
`arrays/` has their memory. `artifacts/` stores a program as a file, in the form that `records.py`
defines. `host_calls.py` serves extension ops that are written in Python, and `profile.py` times
each kernel.
"""
