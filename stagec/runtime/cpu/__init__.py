"""Runs a program on the CPU.

`machine_code.py` links object code into this process, and `thread_pool.py` starts the workers.
`workspace.py` makes one native call, and `instance.py` makes it on arrays, with one set of weights.
`shortcut.py` makes a call that is like earlier ones with next to no Python.
"""
