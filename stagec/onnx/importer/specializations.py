"""Further graphs of one model, which are loaded and compiled when a run first needs them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import numpy as np

from stagec.frontend.tensor import Tensor
from stagec.graph.core.program import Program
from stagec.graph.errors import FailedPreconditionError
from stagec.graph.model import ModelGraph
from stagec.graph.running import options_of
from stagec.onnx.importer.errors import DependsOnDataError

_GRAPHS_KEPT = 16

#: `load(fed, shapes, values)` gives a graph whose inputs replace the initializers named in `fed`.
Loader = Callable[[Collection[str], Mapping[str, Any], Mapping[str, Any]], ModelGraph]


class Specializations:
    """A graph for each set of inputs, and for each value of an input that is a shape or an axis."""

    def __init__(self, load: Loader, finalize: Callable[[ModelGraph], None]) -> None:
        self._load, self._finalize = load, finalize
        #: The inputs that have turned out to be shapes or axes.
        self._by_value: set[str] = set()
        self._graphs: dict[Hashable, ModelGraph] = {}

    def run(self, inputs: Mapping[str, Any], by_shape: bool = False) -> dict[str, Tensor]:
        """The outputs by name. With `by_shape`, there is also a graph for each set of shapes."""
        values = {name: np.asarray(x) for name, x in inputs.items() if name in self._by_value}
        rest = {name: x for name, x in inputs.items() if name not in values}
        shapes = {name: x.shape for name, x in rest.items()} if by_shape else {}
        contents = [(name, x.shape, x.dtype, x.tobytes()) for name, x in values.items()]
        key = frozenset([*rest, *contents, *shapes.items()])
        if (graph := self._graphs.get(key)) is None:
            try:
                graph = self._load(rest.keys(), shapes, values)
            except DependsOnDataError as error:
                if not rest.keys() & error.inputs:
                    raise
                self._by_value.update(error.inputs)
                return self.run(inputs, by_shape)
            self._finalize(graph)
            if len(self._graphs) >= _GRAPHS_KEPT:
                self._graphs.clear()
            self._graphs[key] = graph
        return dict(zip(graph.output_names(), graph.run(rest), strict=True))


class OverridableInputs:
    """The inputs of a model that have an initializer, which a run may replace.

    The loaded graph has folded or packed them, so such a run needs a specialization.
    """

    def __init__(self, names: Collection[str], load: Loader) -> None:
        self.names, self._load = frozenset(names), load
        self._specializations: dict[Hashable, Specializations] = {}

    def run(self, program: Program, inputs: Mapping[str, Any]) -> list[Tensor]:
        if program.guard.is_edited:
            raise FailedPreconditionError(
                f"the graph has been edited, so a run cannot replace the initializer of "
                f"{min(self.names & inputs.keys())!r}; make that an input, by giving its shape in "
                "the shapes= of stagec.onnx.load"
            )
        assert program.compiled is not None
        (quantize, tf32), device = options_of(program.compiled), program.device

        def finalize(graph: ModelGraph) -> None:
            graph.to(device)
            graph.finalize(quantize=quantize, tf32=tf32)

        key = device, quantize, tf32
        graphs = self._specializations.setdefault(key, Specializations(self._load, finalize))
        return list(graphs.run(inputs).values())
