"""Runs a list of transforms on a graph until they change nothing, and reports what they did."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stagec.errors import InvalidTypeError
from stagec.graph import transforms as built_in
from stagec.graph.access import program_of
from stagec.graph.core.program import Program
from stagec.graph.errors import InvalidArgumentError, as_list, checked_int
from stagec.graph.transforms import DefaultsOptions, Transform
from stagec.graph.views import graph_of
from stagec.support.process import collector_paused

if TYPE_CHECKING:
    from stagec.graph.model import ModelGraph


_MOST_ITERATIONS = 2**31 - 1


@dataclass
class TransformReport:
    """What one entry of the list of transforms did, over all iterations."""

    #: The transform's name.
    name: str
    #: How often it ran.
    runs: int = 0
    #: How many of its runs changed the graph.
    changes: int = 0
    #: The nodes that it added, less those that it removed.
    node_delta: int = 0
    #: The time of all its runs.
    seconds: float = 0.0

    @property
    def changed(self) -> bool:
        """Whether any of its runs changed the graph."""
        return self.changes > 0


@dataclass(frozen=True)
class OptimizeReport:
    """What `ModelGraph.optimize` did. `str` of it is a table."""

    #: A report for each transform, in the order of the list.
    transforms: list[TransformReport]
    #: How often the list ran.
    iterations: int
    #: Whether the last iteration changed nothing. If not, `max_num_iterations` ended the run.
    converged: bool
    #: Whether any iteration changed the graph.
    changed: bool
    #: The nodes that the model and its bodies had before. Each body counts once.
    nodes_before: int
    #: The nodes that they have now.
    nodes_after: int

    def __str__(self) -> str:
        width = max((len(entry.name) for entry in self.transforms), default=0)
        ending = "a fixed point" if self.converged else "no fixed point"
        lines = [
            f"{entry.name:{width}}  {entry.changes} of {entry.runs} runs changed the graph, "
            f"{entry.node_delta:+} nodes, {1e3 * entry.seconds:.1f} ms"
            for entry in self.transforms
        ]
        counts = f"{self.nodes_before} -> {self.nodes_after} nodes"
        return "\n".join([f"{counts}; {ending} after {self.iterations} iterations", *lines])


def default_transforms(
    graph: ModelGraph, defaults: DefaultsOptions | None = None
) -> list[Transform]:
    """The list that `optimize` runs when it is given none.

    A graph that was traced with `allow_subgraphs=False` is not outlined.
    """
    steps = built_in.defaults(defaults)
    may_outline = graph._program.allow_subgraphs
    return [step for step in steps if may_outline or step is not built_in.outline_repeats]


def optimize(
    graph: ModelGraph,
    transforms: Iterable[Transform] | None = None,
    max_num_iterations: int = 100,
    *,
    defaults: DefaultsOptions | None = None,
) -> OptimizeReport:
    """Runs the transforms in order, again and again until an iteration changes nothing.

    Without `transforms`, it runs `default_transforms(defaults)`. Each iteration ends by dropping
    what nothing reads. Nodes that survive keep their names and views. `finalize` does not need
    this, since the compiler runs the same passes.

    A list that breaks a transform's `after` or `before`, or has one that `defaults` switches off,
    is refused before anything runs. If a transform raises, the whole call is undone.
    """
    program = program_of(graph, "optimize()")
    limit = checked_int(max_num_iterations, "max_num_iterations", 1, _MOST_ITERATIONS)
    allowed = default_transforms(graph, defaults)
    steps = allowed if transforms is None else as_list(transforms, "transforms", "Transforms")
    for position, step in enumerate(steps):
        if not isinstance(step, Transform):
            hint = "; wrap a function as Transform(fn)" if callable(step) else ""
            raise InvalidTypeError(f"transforms[{position}] is {step!r:.80}, no Transform{hint}")
    with program.guard.changing("optimize()", admits_edits=True):
        program.guard.check_not_finalized("optimize()")
        _check_switches(steps, allowed, defaults or DefaultsOptions())
        _check_order(steps)
        # A user's transform may leave any amount of garbage, so the collector stays on for it.
        pause = collector_paused() if transforms is None else nullcontext()
        with program.journal.transaction(), pause:
            return _iterate(program, steps, limit)


def _check_switches(
    steps: Sequence[Transform], allowed: Sequence[Transform], options: DefaultsOptions
) -> None:
    for position, step in enumerate(steps):
        switch = built_in.SWITCHES.get(step)
        if switch and step not in allowed:
            is_on = getattr(options, switch)
            remedy = (
                "trace with allow_subgraphs=True" if is_on else f"set {switch}=True in defaults"
            )
            raise InvalidArgumentError(
                f"transforms[{position}], {step.name}, is switched off for this graph; "
                f"remove it, or {remedy}"
            )


def _check_order(steps: Sequence[Transform]) -> None:
    """Refuses a list that breaks an `after` or a `before`. A transform's first place counts."""
    first = {step.name: position for position, step in reversed(list(enumerate(steps)))}
    for step in steps:
        pairs = [(name, step.name) for name in step.after]
        for early, late in pairs + [(step.name, name) for name in step.before]:
            if early in first and late in first and first[late] < first[early]:
                raise InvalidArgumentError(
                    f"transforms[{first[late]}], {late}, must follow {early}; "
                    f"move it after transforms[{first[early]}]"
                )


def _iterate(program: Program, steps: Sequence[Transform], limit: int) -> OptimizeReport:
    reports = [TransformReport(step.name) for step in steps]
    journal, nodes_before = program.journal, _node_count(program)
    first_revision, iterations, converged = journal.revision, 0, False
    while iterations < limit and not converged:
        revision = journal.revision
        for step, report in zip(steps, reports, strict=True):
            _run(program, step, report)
        program.remove_dead()
        iterations, converged = iterations + 1, journal.revision == revision or not steps
    changed = journal.revision != first_revision
    return OptimizeReport(
        reports, iterations, converged, changed, nodes_before, _node_count(program)
    )


def _run(program: Program, step: Transform, report: TransformReport) -> None:
    revision, nodes, started = program.journal.revision, _node_count(program), time.perf_counter()
    for store in program.stores() if step.each_body else [program.entry]:
        step.fn(graph_of(store))
    report.runs += 1
    report.seconds += time.perf_counter() - started
    if program.journal.revision != revision:
        report.changes += 1
        report.node_delta += _node_count(program) - nodes


def _node_count(program: Program) -> int:
    return sum(len(store.nodes) for store in program.stores())
