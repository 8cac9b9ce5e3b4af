"""The file format of compiled programs, which serves artifacts, the cache and pickles.

`container.py` is the envelope: a version, a checksum, a JSON header and sections of bytes.
`executables.py` fills it with machine code, `gpu.py` adds what a GPU's program needs, and
`functions.py` adds the signature and the weights. The records in the header are those of
`runtime/program.py` and `runtime/steps.py`. Every later release must go on reading the format, and
`older.py` has all that the earlier versions need.
"""
