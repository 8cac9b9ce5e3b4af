"""Chooses how many bits each matrix gets under "int4", from the shapes in a program alone.

All begin with four bits. A budget then buys further bits, each where it removes the most error for
its bytes. Matrices of one shape get one format, so the layers of a model still share their code.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from stagec.compiler.passes.blocks import is_lookup
from stagec.compiler.passes.sink_weights import unwidened
from stagec.ir import ops
from stagec.ir.block_formats import BLOCK_FORMATS
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.ops.sources import SNAPSHOT_PREFIX
from stagec.ir.quantization import Quantization
from stagec.ir.weights import declared_weights
from stagec.runtime.target import CpuTarget, Target

#: The formats in the order of their size, each with the squared error that it leaves, roughly.
_LADDER = (("nested4", 1.0), ("nested4_offsets", 0.8), ("nested5", 0.25), ("nested6", 0.06))
#: The bits that a weight adds to the budget: if its depth is a multiple of 256, and if it is not.
#: They stay under what llama.cpp spends on the same matrices in Q4_K_M.
_ALLOWED = {"layer": (4.75, 5.5), "head": (6.5625, 8.5), "table": (4.5, 5.5)}
#: What the error of a matrix costs a language model, by whether its product is wider than its
#: input, as wide, or narrower. The head counts as many, since all layers together have one.
_WIDENING_COST, _SQUARE_COST, _NARROWING_COST, _HEAD_COST = 1, 0.5, 3, 128


class Matrix(NamedTuple):
    """A kind of matrix. Its `role` is "layer", "head" or "table"."""

    depth: int
    columns: int
    role: str = "layer"

    @property
    def cost(self) -> float:
        if self.role == "head":
            return _HEAD_COST
        if self.columns == self.depth:
            return _SQUARE_COST
        return _NARROWING_COST if self.columns < self.depth else _WIDENING_COST


class Mix(NamedTuple):
    """The format for the right operand of a matmul, by its shape, and for some `tables`."""

    formats: dict[tuple[int, int], str]
    tables: dict[Value, str]


def choose_mix(
    entry: Graph,
    request: Quantization | None,
    target: Target,
    is_quantized: Callable[[Node, Graph], bool],
    quantized: set[Value],
) -> Mix:
    """The block formats for the matmuls that are quantized. Only int4 has any.

    The largest table that a program looks rows up in is its vocabulary, if a matmul has that depth.
    A matrix of that shape is the head, which shares its bytes with the table if they are tied.
    """
    if request is None or request.format != "int4":
        return Mix({}, {})
    if request.group_size is not None and not isinstance(target, CpuTarget):
        return Mix({}, {})  # A GPU has a layout of its own for four bits everywhere.
    sizes: Counter[Matrix] = Counter()
    for graph, runs in _count_sites(entry).items():
        for right in {node.inputs[1] for node in graph.nodes if is_quantized(node, graph)}:
            depth, columns = map(int, right.shape[-2:])
            sizes[Matrix(depth, columns)] += runs * int(right.type.size)
    if request.group_size is not None:
        return Mix({(x.depth, x.columns): f"int4_{request.group_size}" for x in sizes}, {})
    tables = _vocabularies(entry, quantized, {matrix.depth for matrix in sizes})
    table = None
    if tables:
        count, depth = map(int, tables[0].shape)
        alike = [x for x in declared_weights(entry).values() if x.shape == (count, depth)]
        table, head = Matrix(depth, count, "table"), Matrix(depth, count, "head")
        if Matrix(depth, count) in sizes:
            sizes[head] = sizes.pop(Matrix(depth, count))
        if head in sizes and len(alike) == 1:
            table = head
        else:
            sizes[table] = count * depth
    chosen = _spend(sizes)
    formats = {(x.depth, x.columns): name for x, name in chosen.items() if x.role != "table"}
    return Mix(formats, dict.fromkeys(tables, chosen[table]) if table else {})


def _count_sites(entry: Graph) -> Counter[Graph]:
    sites = Counter({entry: 1})
    for graph in reversed(list(entry.reachable())):
        for node in graph.nodes:
            sites.update(dict.fromkeys(node.op.graphs, sites[graph]))
    return sites


def _vocabularies(entry: Graph, quantized: set[Value], depths: set[int]) -> list[Value]:
    """The named tables of the largest shape. Each has more rows than a row has elements."""
    tables = []
    for node in filter(is_lookup, entry.all_nodes()):
        table = unwidened(node.inputs[0])
        is_named = isinstance(table.op, ops.Weight) and SNAPSHOT_PREFIX not in table.op.weight_name
        if is_named and table in quantized and table.dtype.widened is DType.float32:
            count, depth = map(int, table.shape)
            tables += [table] if depth in depths and count > depth else []
    largest = max(tables, key=lambda table: int(table.type.size), default=None)
    return [table for table in tables if largest and table.shape == largest.shape]


def _spend(sizes: Counter[Matrix]) -> dict[Matrix, str]:
    def bits(matrix: Matrix, rung: int) -> float:
        return sizes[matrix] * BLOCK_FORMATS[_LADDER[rung][0]].bits_for(matrix.depth)

    def price(matrix: Matrix) -> float:
        return bits(matrix, rungs[matrix] + 1) - bits(matrix, rungs[matrix])

    def gain(matrix: Matrix) -> float:
        (_, error), (_, less) = _LADDER[rungs[matrix] : rungs[matrix] + 2]
        count = sizes[matrix] / (matrix.depth * matrix.columns)
        return (error - less) * matrix.cost * count / max(price(matrix), 1)

    rungs = dict.fromkeys(sizes, 0)
    left = sum(n * _ALLOWED[x.role][x.depth % 256 != 0] - bits(x, 0) for x, n in sizes.items())
    while affordable := [x for x in sizes if rungs[x] + 1 < len(_LADDER) and price(x) <= left]:
        best = max(affordable, key=gain)
        left -= price(best)
        rungs[best] += 1
    return {matrix: _LADDER[rung][0] for matrix, rung in rungs.items()}
