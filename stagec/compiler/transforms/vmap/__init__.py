"""Turns a graph for one example into a graph for a whole batch.

`batch` walks the graph, and `rules` finds the rule for each op. The rules for run-time indices and
buffers are in `indexing`, and those for calls, branches and loops in `control`.
"""
