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
from stagec.ir.types import DeviceRef
from stagec.onnx.importer.errors import DependsOnDataError

_GRAPHS_KEPT = 16


class Specializations:
    """The graphs for runs that one loaded graph cannot serve.

    A run may replace an initializer, which a graph has folded or packed. It may also pass a shape
    or an axis as an input, which a graph needs as a constant. `load` is `Loader.load`, and `names`
    are the inputs that have an initializer.
    """

    def __init__(self, load: Callable[..., ModelGraph], names: Collection[str]) -> None:
        self._load, self.names = load, frozenset(names)
        #: The inputs that have turned out to be shapes or axes.
        self._by_value: set[str] = set()
        self._graphs: dict[Hashable, ModelGraph] = {}

    def run(self, program: Program, inputs: Mapping[str, Any]) -> list[Tensor]:
        """Stands in for `ModelGraph.run`, with the device and the options of the first graph."""
        if program.guard.is_edited:
            raise FailedPreconditionError(
                f"the graph has been edited, so a run cannot replace the initializer of "
                f"{min(self.names & inputs.keys())!r}; make that an input, by giving its shape in "
                "the shapes= of stagec.onnx.load"
            )
        assert program.compiled is not None
        quantize, tf32 = options_of(program.compiled)
        return list(self.outputs(inputs, program.device, quantize=quantize, tf32=tf32).values())

    def outputs(
        self, inputs: Mapping[str, Any], device: DeviceRef, by_shape: bool = False, **options: Any
    ) -> dict[str, Tensor]:
        """Runs the graph for these inputs. With `by_shape`, it has fixed sizes."""
        values = {name: np.asarray(x) for name, x in inputs.items() if name in self._by_value}
        rest = {name: x for name, x in inputs.items() if name not in values}
        shapes = {name: x.shape for name, x in rest.items()} if by_shape else {}
        contents = [(name, x.shape, x.dtype, x.tobytes()) for name, x in values.items()]
        key = device, *options.values(), frozenset([*rest, *contents, *shapes.items()])
        if (graph := self._graphs.get(key)) is None:
            try:
                graph = self._load(rest.keys(), shapes, values)
            except DependsOnDataError as error:
                if not rest.keys() & error.inputs:
                    raise
                self._by_value.update(error.inputs)
                return self.outputs(inputs, device, by_shape, **options)
            graph.to(device)
            graph.finalize(**options)
            if len(self._graphs) >= _GRAPHS_KEPT:
                self._graphs.clear()
            self._graphs[key] = graph
        return dict(zip(graph.output_names(), graph.run(rest), strict=True))
