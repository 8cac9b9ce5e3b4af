"""Runs a program on the CPU.

`machine_code.py` links object code into this process, and `thread_pool.py` starts the workers.
`interface.py` says how a program's entry is called. `workspace.py` holds what a native call needs,
with the `callbacks.py` into Python. `caller.py` calls the entry on arrays, and `shortcut.py` does
the same with next to no Python. `instance.py` chooses between them, for one set of weights.
"""
