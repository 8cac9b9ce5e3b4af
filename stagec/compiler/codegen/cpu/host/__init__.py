"""The host code of a program for the CPU: its steps, compiled, behind one native entry.

`module.py` emits the whole module. `entry.py` checks the arguments and lays out a run, by the
checked arithmetic of `formulas.py`. `functions.py` compiles each step with an `emitter.py`, and
leaves kernels to `launching.py`. The code calls `routines.py` to launch and to poll,
`index_check.py` to check indices, and `blocks.py` for the memory of late sizes.
"""
