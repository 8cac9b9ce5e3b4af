"""The kernels for weights in a block format. One set of them serves every format.

`layout.py` reads and writes a group of a panel. `fitting.py` makes panels from floats, and
`packing.py` from the bytes of a GGUF file. `matmul.py` multiplies by them, with the tiles of
`floats.py` or of `integers.py`, and `lookup.py` picks their columns.
"""
