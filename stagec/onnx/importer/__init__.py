"""Turns an ONNX model into a `ModelGraph`, by running its nodes on traced tensors.

To support a new op, add a function to the file of its family in `converters/`.

`loading` holds `load`, which takes these steps:

1. `files` reads the model and finds its external data, and `validation` refuses a malformed one.
2. `inputs` gives the inputs their types, and finds out which of their dims are equal.
3. `tracing` walks the graph, and keeps weights and names in `state`. For each node, it finds a
   converter in `registry` and calls it with a `node.OnnxNode`. An op without a converter is traced
   through the function body that `schemas` finds for it.

A converter that needs a shape gets it from `folding`, which computes with `size_arithmetic`, or
from `partial_folding` if some of it is data. What a trace must know of a run, it asks in
`questions` of one of the `cases`, and `specializations` finds the graph of each run's case. `turns`
traces loops, which carry their values in `forms`, and a sequence of dynamic length as `packed` has
it. `precision` decides where 16-bit floats are rounded.
"""
