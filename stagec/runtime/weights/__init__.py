"""Weights, from their files to the packed block that kernels read.

`files.py` finds a checkpoint's files, `readers.py` reads each format, and `checkpoint.py` is the
mapping that results. `gguf_files.py` reads GGUF, whose quantized tensors `block_array.py` holds.
`checks.py` compares a mapping with what a program declares, and keeps one from changing.
`binding.py` packs the weights into memory that `pages.py` prepares, and `unpacking.py` recovers
them.
"""
