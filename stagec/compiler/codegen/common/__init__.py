"""What the CPU's and the GPU's generators share: all of a kernel but its loops.

`elemental.py` gives the value of each elementwise, layout and indexing op at an index, and
`indexer.py` turns indices into loads and stores. `kernel.py` is the base of each target's kernel.
`reads.py` and `contractions.py` analyze a kernel's graph, so that a generator can choose its loops.
`sizes.py` has arithmetic on ranges of indices and on symbolic sizes.
"""
