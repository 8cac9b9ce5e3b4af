"""The rewrites from graph to graph. Each runs once for each body, however many sites call it.

A new pass is a file here and a line in `driver.py`. Most passes are one rule, which gives the
replacement for a node. `rewrite.py` applies it, and `contracts.py` checks what each step leaves.
`patterns.py` and `accesses.py` answer questions about values and about the elements that ops read.
"""
