"""Finds the graph for each run of a model, and compiles one when a case is first met."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakSet

import numpy as np

from stagec.errors import (
    InvalidTypeError,
    OutOfRangeError,
    ShapeError,
    StagecError,
    UnsupportedError,
)
from stagec.frontend.compiled import CompiledFunction
from stagec.frontend.tensor import Tensor
from stagec.graph.core.program import Program
from stagec.graph.errors import FailedPreconditionError, InvalidArgumentError
from stagec.graph.model import ModelGraph
from stagec.graph.running import check_shapes, compiled_function, options_of, refusing_inputs
from stagec.ir.dtypes import Array
from stagec.ir.quantization import Quantization
from stagec.ir.types import DeviceRef
from stagec.onnx.importer.cases import MISFITS, Case, Caution, Shapes, Site
from stagec.support.process import lock_freed_by_fork

if TYPE_CHECKING:
    from stagec.onnx.importer.loading import Loader

_GRAPHS_KEPT, _SHAPES_KEPT = 64, 1024


class Target(NamedTuple):
    """What a graph is compiled for."""

    device: DeviceRef
    quantize: Quantization | None = None
    tf32: bool = False

    def finalize(self, graph: ModelGraph) -> None:
        graph.to(self.device)
        graph.finalize(quantize=self.quantize, tf32=self.tf32)


class Specializations:
    """The graphs of one model. Each serves all the sizes of one case."""

    def __init__(self, loader: Loader, first: Case | None = None) -> None:
        """`first` is the case of the graph that `load` has given."""
        self._loader, self.names, self.first = loader, loader.overridable_inputs(), first
        self._families: dict[Hashable, Family] = {}

    def family(self, names: Collection[str], target: Target) -> Family:
        """The graphs that take the inputs with these names."""
        key = frozenset(names), target
        return self._families.get(key) or self._families.setdefault(key, Family(self._loader, *key))

    def run(
        self, program: Program, inputs: Mapping[str, Any], failure: StagecError | None = None
    ) -> list[Tensor]:
        """Stands in for `ModelGraph.run`, with the device and the options of the first graph."""
        if program.guard.is_edited:
            raise failure or FailedPreconditionError(
                f"the graph has been edited, so a run cannot replace the initializer of "
                f"{min(self.names & inputs.keys())!r}; make that an input, by giving its shape in "
                "the shapes= of stagec.onnx.load"
            )
        assert program.compiled is not None
        family = self.family(inputs, Target(program.device, *options_of(program.compiled)))
        with refusing_inputs():
            return family.run(inputs, {self.first: failure} if self.first and failure else {})[1]


def reason_for_no_graph(graph: ModelGraph) -> str | None:
    """Why a loaded graph only stands in for those that its runs compile, if it does."""
    others = graph._program.other_graphs
    return others.first.stop if isinstance(others, Specializations) and others.first else None


def compiled_for(graph: ModelGraph, inputs: Mapping[str, Any], target: Target) -> CompiledFunction:
    """The program that serves these inputs. It uses up a loaded graph, and may take a run."""
    others, graph._program.other_graphs = graph._program.other_graphs, None
    if isinstance(others, Specializations):
        family = others.family(inputs, target)
        if others.first and others.first.stop is None:
            family.add_usual(others.first, graph)
        graph, _ = family.run(inputs)
    else:
        target.finalize(graph)
    return compiled_function(graph)


class Family:
    """The graphs for one set of inputs and one target.

    A run tries the graph that is likeliest to serve it. That is safe, since a graph fails any run
    of another case. Many threads may run at once, and one of them at a time traces or compiles.
    """

    def __init__(self, loader: Loader, names: frozenset[str], target: Target) -> None:
        self._loader, self._names, self._target = loader, names, target
        self._graphs: dict[Case, ModelGraph] = {}
        self._compiled = WeakSet[ModelGraph]()
        #: The latest usual case that has served a run, and the latest of any for each shapes.
        self._likeliest: Case | None = None
        self._by_shapes: dict[Hashable, Case] = {}
        self._lock = lock_freed_by_fork()

    def prepare(self) -> None:
        """Compiles the graph of the usual case, if there is one."""
        graph = self._loader.load(case := Case(), self._names)
        if case.stop is None:
            self.add_usual(case, graph)

    def add_usual(self, case: Case, graph: ModelGraph) -> None:
        self._compile(graph)
        self._graphs[case], self._likeliest = graph, case

    def run(
        self, inputs: Mapping[str, Any], failures: Mapping[Case, StagecError] = {}
    ) -> tuple[ModelGraph, list[Tensor]]:
        """A graph that serves the run, and its outputs. The run has already had the `failures`."""
        case = self._likeliest
        if self._by_shapes:
            case = self._by_shapes.get(frozenset(_shapes_of(inputs).items()), case)
        if case is not None and (graph := self._graphs.get(case)):
            try:
                return graph, graph.run(inputs)
            except (ShapeError, OutOfRangeError) as error:
                failures = {**failures, case: error}
        return self._search(inputs, dict(failures))

    def _search(
        self, inputs: Mapping[str, Any], failures: dict[Case, StagecError]
    ) -> tuple[ModelGraph, list[Tensor]]:
        """Assumes less and less, for as long as that may mend the run's failure."""
        for name in sorted(self._loader.required_inputs() - inputs.keys()):
            raise InvalidArgumentError(f"the input {name!r} is missing")
        shapes, caution = _shapes_of(inputs), Caution.USUAL
        while True:
            case, outcome = self._follow(inputs, Case(shapes, {}, caution), failures)
            if not isinstance(outcome, StagecError):
                self._remember(case, shapes)
                return outcome
            is_misfit = isinstance(outcome, ShapeError)
            if caution < Caution.GENERAL and case.can_generalize:
                caution = Caution.GENERAL
            elif caution < Caution.FIXED_ONES and is_misfit and case.has_dims_of_one(shapes):
                caution = Caution.FIXED_ONES
            else:
                raise outcome

    def _follow(
        self, inputs: Mapping[str, Any], wanted: Case, failures: dict[Case, StagecError]
    ) -> tuple[Case, tuple[ModelGraph, list[Tensor]] | StagecError]:
        """Runs the graph of a case. One that stops at a question leads to that of its answer."""
        while True:
            case = wanted
            try:
                case, graph = self._find(wanted, failures)
                if graph is None:
                    return case, failures[case]
                self._compile_for(graph, inputs)
                outputs = graph.run(inputs)
            except (UnsupportedError, *MISFITS) as error:
                if isinstance(error, InvalidTypeError):
                    raise
                return case, failures.setdefault(case, error)
            if case.question is None:
                return case, (graph, outputs)
            answers: dict[Site, Array] = {**wanted.answers, case.question: outputs[0].to_numpy()}
            wanted = Case(wanted.shapes, answers, wanted.caution)

    def _find(
        self, wanted: Case, failures: Mapping[Case, StagecError]
    ) -> tuple[Case, ModelGraph | None]:
        """A case that covers `wanted`, with its graph unless that has failed the run."""
        for case in failures:
            if case.covers(wanted):
                return case, None
        if found := self._known(wanted):
            return found
        with self._lock:
            if found := self._known(wanted):
                return found
            graph = self._loader.load(wanted, self._names)
            if len(self._graphs) >= _GRAPHS_KEPT:
                del self._graphs[next(iter(self._graphs))]
            self._graphs[wanted] = graph
        return wanted, graph

    def _known(self, wanted: Case) -> tuple[Case, ModelGraph] | None:
        return next((pair for pair in self._graphs.copy().items() if pair[0].covers(wanted)), None)

    def _compile_for(self, graph: ModelGraph, inputs: Mapping[str, Any]) -> None:
        """Inputs that do not fit the graph cost no compile."""
        if graph in self._compiled:
            return
        with self._lock:
            if graph not in self._compiled:
                check_shapes(graph, [np.shape(inputs[name]) for name in graph.input_names()])
                self._compile(graph)

    def _compile(self, graph: ModelGraph) -> None:
        self._target.finalize(graph)
        self._compiled.add(graph)

    def _remember(self, case: Case, shapes: Shapes) -> None:
        if case.caution is Caution.USUAL:
            is_first, self._likeliest = self._likeliest is None, case
            if is_first and not self._by_shapes:
                return
        if len(self._by_shapes) >= _SHAPES_KEPT:
            self._by_shapes.clear()
        self._by_shapes[frozenset(shapes.items())] = case


def _shapes_of(inputs: Mapping[str, Any]) -> Shapes:
    return {name: tuple(np.shape(x)) for name, x in inputs.items()}
