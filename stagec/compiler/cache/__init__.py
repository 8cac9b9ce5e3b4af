"""The cache of compiled programs, through which the front end reaches the compiler.

`functions.py` turns a module into a function, and `exporting.py` compiles one again for another
target. Both ask `lookup.py`, which makes the key and tries `memory.py`, then `disk.py`, then the
driver. `fingerprint.py` identifies this compiler for the key, and `labels.py` keeps names out.
"""
