"""The schedule of a whole module: its functions, their memory, and the table of weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from stagec.compiler.passes.checks import Checks
from stagec.compiler.passes.patterns import kernels_in
from stagec.compiler.schedule.memory import Layout, plan_memory, runs_functions
from stagec.ir import dims, ops
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.limits import check_weight_uses
from stagec.ir.types import ShapedType
from stagec.ir.weights import WeightName
from stagec.runtime.program import Frame, Place, Program, SizeCheck, Stored


class _Entry(NamedTuple):
    """An entry of a function's table of weights, named as that function sees it."""

    type: ShapedType
    recipe: int | None
    sources: tuple[WeightName | ops.Constant, ...]


@dataclass
class Function:
    """A fused graph that runs as host code."""

    graph: Graph
    number: int
    layout: Layout
    #: For each graph that a node runs: where its part of the table of weights begins.
    table_starts: dict[tuple[Node, Graph], int]
    table: list[_Entry]


@dataclass
class Schedule:
    """What code generation works from. `functions` has callees first, and the entry last."""

    functions: dict[Graph, Function]
    program: Program

    def __str__(self) -> str:
        lines = []
        for function, frame in zip(self.functions.values(), self.program.frames, strict=True):
            lines.append(f"function {function.number} {function.graph.name!r}")
            for number, slot in enumerate(frame.slots):
                held = [f"{size} bytes" for size in slot.sizes]
                held += [f"frame of {callee}" for callee in slot.frames]
                lines.append(f"  slot{number}: {' | '.join(sorted(held))}")
            lines += [_describe(node, function) for node in function.graph.nodes if node.inputs]
        return "\n".join([*lines, ""])


def _describe(node: Node, function: Function) -> str:
    def places(values: tuple[Value, ...]) -> str:
        found = filter(None, map(function.layout.places.get, values))
        return ", ".join(map(_describe_place, found))

    callees = "".join(f" {graph.name!r}" for graph in node.op.graphs)
    return f"  ({places(node.outputs)}) = {node.op.name}{callees}({places(node.inputs)})"


def _describe_place(place: Place) -> str:
    offset = f" + {place.offset}" if place.offset != 0 else ""
    return f"{place.kind}{place.number}{offset}"


def schedule(entry: Graph, checks: Checks) -> Schedule:
    """Plans the memory and the weights of a fused graph. `checks` run before each call."""
    kernels = kernels_in(entry)
    functions: dict[Graph, Function] = {}
    numbers: dict[Graph, int] = {}
    frames: list[Frame] = []
    for graph in entry.reachable():
        if graph not in kernels:
            layout, frame = plan_memory(graph, numbers, frames)
            numbers[graph] = len(frames)
            frames.append(frame)
            functions[graph] = _with_table(graph, layout, numbers, functions)
    stored: dict[Stored, int] = {}
    table = [stored.setdefault(_resolved(e), len(stored)) for e in functions[entry].table]
    sizes = [size for value in entry.parameters for size in value.shape]
    program = Program(
        dims=tuple(dims.symbols(*sizes)),
        checks=tuple(SizeCheck(*entry) for entry in checks.items()),
        results=tuple(value.type for value in entry.results),
        frames=tuple(frames),
        stored=tuple(stored),
        table=tuple(table),
    )
    return Schedule(functions, program)


def _with_table(
    graph: Graph, layout: Layout, numbers: dict[Graph, int], functions: dict[Graph, Function]
) -> Function:
    """The function of `graph`. Its table has its own weights, then those of each callee."""
    table = [_own_entry(value, numbers) for value in layout.stored]
    starts = {}
    for node in filter(runs_functions, graph.nodes):
        for callee in node.op.graphs:
            starts[node, callee] = len(table)
            check_weight_uses(len(table) + len(functions[callee].table))
            for type, recipe, sources in functions[callee].table:
                named = [s.seen_from(node.op) if isinstance(s, WeightName) else s for s in sources]
                table.append(_Entry(type, recipe, tuple(named)))
    return Function(graph, numbers[graph], layout, starts, table)


def _own_entry(value: Value, numbers: dict[Graph, int]) -> _Entry:
    if isinstance(value.op, ops.Prepare):
        return _Entry(value.type, numbers[value.op.body], tuple(map(_source, value.operands)))
    return _Entry(value.type, None, (_source(value),))


def _source(value: Value) -> WeightName | ops.Constant:
    if isinstance(value.op, ops.Weight):
        return WeightName.of(value.op)
    assert isinstance(value.op, ops.Constant)
    return value.op


def _resolved(entry: _Entry) -> Stored:
    sources = [s.text if isinstance(s, WeightName) else s.data for s in entry.sources]
    return Stored(int(entry.type.nbytes), entry.recipe, tuple(sources))
