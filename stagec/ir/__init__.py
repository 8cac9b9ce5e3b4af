"""The intermediate representation: what a program is, whatever target it is compiled for.

`graph` has graphs, nodes and values, whose types are made of `dtypes`, `dims` and `types`. `op`
is the base class of ops, `ops` has every op, and `rules` is what their type rules are written
with. `mlir` converts a program to an MLIR module and back, and is the only part that needs MLIR.

`weights` works out the full names of weights, `indices` is index arithmetic for kernels, and
`families` and `payloads` identify extension ops.
"""
