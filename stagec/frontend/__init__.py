"""The front end: tensors, the functions of F, and the ways from Python to a program.

`tensor.py` has `Tensor`, over its `storage`, `views` and `conversions`. `functions/` has F, over
the rules in `operands` and `promotion`. An op becomes a node of a graph in `tracing/`, or outside a
capture a pending value in `lazy/`. `staged.py` and `compiled.py` have programs. `jit/` and
`vmap.py` wrap functions, and `state/` finds the Python state that a function reads.
"""

from collections.abc import Callable
from typing import Any

# Tensors and F import each other, which works only if F comes first: see `tensor.py`.
from stagec.frontend import functions as functions

#: Gives the `ModelGraph` of a `StagedGraph`. `stagec.graph` is built on the front end and loads on
#: first use, so the top package sets this.
make_model_graph: Callable[[Any], Any]
