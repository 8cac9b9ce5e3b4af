"""The attributes by which late sizes pass into and out of bodies, branches and loops.

A function states the sizes that it takes and gives. So does an `scf` op, for each of its regions.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from stagec.errors import ParseError
from stagec.ir.dims import Dim, Shape
from stagec.ir.graph import Graph
from stagec.ir.mlir.attributes import read_attributes, write_attributes
from stagec.ir.mlir.sizes import SizeWriter
from stagec.ir.op import SHAPE
from stagec.ir.ops import Call, Nested

_PARAMETERS, _RESULTS = "stage.size_parameters", "stage.size_results"
SIGNATURE_ATTRIBUTES: dict[str, Any] = {_PARAMETERS: SHAPE, _RESULTS: SHAPE}
PASSED_ATTRIBUTES: dict[str, Any] = {"stage.sizes": SHAPE, "stage.new_sizes": SHAPE}
_REGION_ATTRIBUTES = PASSED_ATTRIBUTES | dict.fromkeys(SIGNATURE_ATTRIBUTES, tuple[SHAPE, ...])


def write_signature(graph: Graph, sizes: SizeWriter) -> dict[str, Any]:
    """The attributes of the function of `graph`."""
    fields = {_PARAMETERS: graph.size_parameters, _RESULTS: graph.size_results}
    return write_attributes({k: v for k, v in fields.items() if v}, SIGNATURE_ATTRIBUTES, sizes)


def write_passed(op: Nested, sizes: SizeWriter) -> dict[str, Any]:
    """The attributes of a call, a branch or a loop."""
    fields: dict[str, Any] = {}
    if op.sizes:
        fields["stage.sizes"] = op.sizes
        fields[_PARAMETERS] = [graph.size_parameters for graph in op.graphs]
    if op.new_sizes:
        fields["stage.new_sizes"] = op.new_sizes
        fields[_RESULTS] = [graph.size_results for graph in op.graphs]
    kinds = PASSED_ATTRIBUTES if isinstance(op, Call) else _REGION_ATTRIBUTES
    return write_attributes(fields, kinds, sizes)


def read_signature(function: Any, graph: Graph, bounded: Mapping[str, Dim]) -> None:
    """Gives `graph` the sizes that its function takes and gives."""
    fields = read_attributes(function, SIGNATURE_ATTRIBUTES, bounded)
    _set_signature(graph, fields.get(_PARAMETERS, ()), fields.get(_RESULTS, ()))


def read_regions(
    operation: Any, graphs: Sequence[Graph], bounded: Mapping[str, Dim]
) -> tuple[Shape, Shape]:
    """Does the same for the graphs of an `scf` op, and gives its `sizes` and `new_sizes`."""
    fields = read_attributes(operation, _REGION_ATTRIBUTES, bounded)
    parameters, results = (fields.get(name, [()] * len(graphs)) for name in (_PARAMETERS, _RESULTS))
    if not len(parameters) == len(results) == len(graphs):
        raise ParseError(f"{_PARAMETERS} and {_RESULTS} need one list for each of the two regions")
    for signature in zip(graphs, parameters, results, strict=True):
        _set_signature(*signature)
    return passed_in(fields)


def passed_in(fields: Mapping[str, Any]) -> tuple[Shape, Shape]:
    """The `sizes` and the `new_sizes` among the attributes of an op."""
    return fields.get("stage.sizes", ()), fields.get("stage.new_sizes", ())


def _set_signature(graph: Graph, parameters: Shape, results: Shape) -> None:
    named = tuple([size for size in parameters if isinstance(size, Dim) and size.name])
    if len(named) != len(parameters):
        raise ParseError(f"each of {_PARAMETERS} is the name of a size, unlike {list(parameters)}")
    graph.size_parameters, graph.size_results = named, results
