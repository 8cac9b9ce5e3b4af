"""Reads the Python state that a function can reach: its globals, closures, helpers and objects.

`walker.read_state` gives a `State`. Its key is equal only where tracing gives equal results, and
its guards tell quickly that nothing has changed. Shared bodies, `jit` and extension ops all use it.
"""
