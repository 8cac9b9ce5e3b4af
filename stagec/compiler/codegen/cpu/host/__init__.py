"""The host code of a program for the CPU: its steps, compiled, behind one native entry.

`module.py` emits the whole module. `entry.py` checks the arguments and lays out a run, by the
checked arithmetic of `formulas.py`. `functions.py` compiles the steps, which call `routines.py` to
launch and to poll, `index_check.py` to check indices, and `blocks.py` for memory of late sizes.
"""
