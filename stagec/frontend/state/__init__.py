"""Reads the Python state that a function can reach: its globals, closures, helpers and objects.

A trace depends on that state as well as on its arguments. `walker.read_state` gives a `State`, with
a key that is equal only where tracing gives equal results, and guards that tell quickly that
nothing has changed. Shared bodies, `jit` and extension ops all use it.

`walker` drives a `walk`, and hands each value to `functions` or `objects`. `bytecode` finds the
names that code uses, `names` decides from them which members are read, and `libraries` tells whose
code is followed at all. The results are in `keys` and `guards`.
"""
