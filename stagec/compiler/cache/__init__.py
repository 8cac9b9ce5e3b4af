"""The cache of compiled programs, through which the front end reaches the compiler.

`lookup.py` turns a module into a function: it makes the key, and tries `memory.py`, then `disk.py`,
then the driver. `fingerprint.py` identifies this compiler for the key, and `labels.py` keeps names
and lines out of the entries. `exporting.py` compiles a function again for another target,
`layouts.py` packs its weights for that, and `c_export.py` writes it as a C library.
"""
