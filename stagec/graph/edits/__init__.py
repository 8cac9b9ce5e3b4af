"""The edits of a `ModelGraph`. One that raises leaves the graph as it was.

`nodes` adds, removes and rewires single nodes, and `operators` builds the op of a new one.
`replacing` adds what a traced function computes. `interface` edits the inputs and outputs, `bodies`
the calls, and `merging` joins two models. `checks` holds the refusals that they share.
"""
