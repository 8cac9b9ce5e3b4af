"""Lazy evaluation: ops outside a capture are recorded, and computed together when a value is read.

`operations` records ops on tensors. Below it nothing knows of tensors: `values` has the graph of
lazy values, `pending` adds to it and cuts long chains, and `evaluation` compiles and runs it.
`varying` lets sizes that come from data share a program.
"""
