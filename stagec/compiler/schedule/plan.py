"""The schedule of a module: its functions, their memory and steps, and the table of weights."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from stagec.compiler.passes.checks import Checks
from stagec.compiler.passes.patterns import kernels_in
from stagec.compiler.schedule.functions import Function, with_table
from stagec.compiler.schedule.memory import plan_memory
from stagec.compiler.schedule.steps import StepWriter
from stagec.ir import dims, scopes
from stagec.ir.caching import computed_once
from stagec.ir.graph import Graph, Node, Value
from stagec.runtime.program import Fallible, Frame, Launch, Place, Program, SizeCheck, Stored
from stagec.runtime.steps import Step


@dataclass
class Schedule:
    """What code generation works from. `functions` has callees first, and the entry last."""

    functions: dict[Graph, Function]
    program: Program
    #: The steps of each function, by its number.
    steps: list[tuple[Step, ...]]
    #: What the steps' numbers refer to. A kernel is the first node that runs it.
    kernels: list[Node]
    checks: tuple[Fallible, ...]
    launches: tuple[Launch, ...]

    @property
    def entry(self) -> Function:
        return next(reversed(self.functions.values()))

    @computed_once
    def recipes(self) -> set[int]:
        """The numbers of the functions that binding runs."""
        return {item.recipe for item in self.program.stored if item.recipe is not None}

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
    """Plans the memory, the weights and the steps of a fused graph. `checks` precede each run."""
    kernels = kernels_in(entry)
    functions: dict[Graph, Function] = {}
    numbers: dict[Graph, int] = {}
    frames: list[Frame] = []
    new_blocks = itertools.count()
    for graph in entry.reachable():
        if graph not in kernels:
            layout, frame = plan_memory(graph, numbers, frames, new_blocks)
            numbers[graph] = len(frames)
            frames.append(frame)
            functions[graph] = with_table(graph, layout, numbers, functions)
    stored: dict[Stored, int] = {}
    table = [stored.setdefault(e.resolved(), len(stored)) for e in functions[entry].table]
    sizes = [size for value in entry.parameters for size in value.shape]
    late = [
        size for graph in functions for size in (*graph.size_parameters, *scopes.made_in(graph))
    ]
    results = [functions[entry].layout.places[value] for value in entry.results]
    program = Program(
        dims=tuple(dims.symbols(*sizes)),
        checks=tuple(SizeCheck(*entry) for entry in checks.items()),
        results=tuple(value.type for value in entry.results),
        frames=tuple(frames),
        stored=tuple(stored),
        table=tuple(table),
        late_dims=tuple(dims.symbols(*late)),
        blocks=next(new_blocks),
        late_results={i: place.number for i, place in enumerate(results) if place.kind == "block"},
    )
    writer = StepWriter(functions)
    steps = [writer.steps_of(function) for function in functions.values()]
    listed = tuple(writer.tables.checks), tuple(writer.tables.launches)
    return Schedule(functions, program, steps, writer.kernels, *listed)
