"""Tracing: how a Python function becomes a graph.

`staging` traces a whole program, in the `Capture` and the scopes of `capture`. The functions of F
add nodes through `emit`, and `recordings` lets them repeat earlier ones quickly. `subgraphs`
decides which sites share a body, `bodies` traces and calls one, and `control` traces branches and
loops. `writes` and `containers` carry what such an inner function changes back to its caller.
`callables` names users' functions, and `static_objects` watches the arguments that are no tensors.
"""
