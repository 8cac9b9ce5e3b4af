"""Lets one program serve all the sizes that come from data, outside a capture.

A concrete tensor has numbers for its sizes. Where a number has come from data, a program is
compiled with a dim in each place where that number is a size. With the dim at that number it is the
same program, so a size that is equal only by chance does no harm.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from functools import cache
from typing import Any

import numpy as np

from stagec.ir.dims import Dim, Shape, Size, by_form
from stagec.ir.dtypes import Array, DType
from stagec.ir.graph import Graph
from stagec.ir.op import SHAPE, SIZE, Op
from stagec.ir.ops import Slice
from stagec.ir.types import TensorType


def dims_for(numbers: Iterable[Size]) -> dict[Any, Dim]:
    """A dim for each distinct number. Their names follow the order of the numbers."""
    return {number: _dim(position) for position, number in enumerate(dict.fromkeys(numbers))}


@cache
def _dim(position: int) -> Dim:
    return Dim(f"n{position}")


@by_form
def with_dims(graph: Graph, varying: Set[int]) -> tuple[Graph, list[Array]]:
    """`graph` with a dim for each of the `varying` sizes, and the arrays to pass it further.

    Those are empty, and give a value to each dim that no other parameter has.
    """
    given = [size for value in graph.parameters for size in value.shape]
    made = [size for node in graph.nodes for value in node.outputs for size in value.shape]
    names = dims_for([size for size in (*given, *made) if size in varying])
    types = [type(x.type)(x.dtype, _shape_with(names, x.shape)) for x in graph.parameters]
    general = Graph(graph.name, types)
    values = dict(zip(graph.parameters, general.parameters, strict=True))
    for node in graph.nodes:
        copy = general.add(_op_with(names, node.op), [values[value] for value in node.inputs])
        values.update(zip(node.outputs, copy.outputs, strict=True))
    general.results = tuple([values[value] for value in graph.results])
    unbound = [number for number in names if number not in given]
    for number in unbound:
        general.add_parameter(TensorType(DType.bool, (names[number], 0)))
    return general, [np.empty((number, 0), bool) for number in unbound]


def _shape_with(names: Mapping[Any, Dim], shape: Shape) -> Shape:
    return tuple([names.get(size, size) for size in shape])


def _op_with(names: Mapping[Any, Dim], op: Op) -> Op:
    """`op` with dims in place of these numbers among its sizes."""
    changed: dict[str, Any] = {}
    for name, kind in op.field_kinds().items():
        if kind == SHAPE:
            changed[name] = _shape_with(names, getattr(op, name))
        elif kind == SIZE:
            (changed[name],) = _shape_with(names, (getattr(op, name),))
    if isinstance(op, Slice):  # Only a reversed one has a start here, which is its last element.
        changed["starts"] = tuple([names.get(start + 1, start + 1) - 1 for start in op.starts])
    return op.replace(**changed) if changed else op
