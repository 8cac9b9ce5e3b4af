"""Loads a model again when a run needs a graph with other inputs, constants or sizes."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from stagec.errors import ShapeError, UnsupportedError
from stagec.frontend.tensor import Tensor
from stagec.graph.core.program import Program
from stagec.graph.errors import FailedPreconditionError
from stagec.graph.model import ModelGraph
from stagec.graph.running import options_of
from stagec.ir.types import DeviceRef
from stagec.onnx.importer.errors import DependsOnDataError

if TYPE_CHECKING:
    from stagec.onnx.importer.loading import Loader

_GRAPHS_KEPT = 16


class Specializations:
    """The graphs for runs that one loaded graph cannot serve.

    A run may replace an initializer, which a graph has folded or packed. It may also pass an axis
    as an input, which a graph needs as a constant. And a model may load only with fixed sizes.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader, self.names = loader, loader.overridable_inputs()
        #: The inputs that have turned out to be shapes or axes.
        self._by_value: set[str] = set()
        self._by_shape = False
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
        return list(self._outputs(inputs, program.device, quantize=quantize, tf32=tf32).values())

    def prepare(self, names: Collection[str], device: DeviceRef) -> None:
        """Compiles the graph that serves all values of these inputs, if there is one."""
        with suppress(UnsupportedError, ShapeError):
            self._graph(names, {}, {}, device, {})

    def outputs(self, inputs: Mapping[str, Any], device: DeviceRef) -> dict[str, Tensor]:
        """Runs the graph for these inputs. If dynamic sizes fail, it gets fixed ones."""
        try:
            return self._outputs(inputs, device, self._by_shape)
        except (UnsupportedError, ShapeError):
            if self._by_shape:
                raise
        outputs, self._by_shape = self._outputs(inputs, device, by_shape=True), True
        return outputs

    def _outputs(
        self, inputs: Mapping[str, Any], device: DeviceRef, by_shape: bool = False, **options: Any
    ) -> dict[str, Tensor]:
        values = {name: np.asarray(x) for name, x in inputs.items() if name in self._by_value}
        rest = {name: x for name, x in inputs.items() if name not in values}
        shapes = {name: np.shape(x) for name, x in rest.items()} if by_shape else {}
        try:
            graph = self._graph(rest.keys(), shapes, values, device, options)
        except DependsOnDataError as error:
            if not rest.keys() & error.inputs:
                raise
            self._by_value.update(error.inputs)
            return self._outputs(inputs, device, by_shape, **options)
        return dict(zip(graph.output_names(), graph.run(rest), strict=True))

    def _graph(
        self,
        fed: Collection[str],
        shapes: Mapping[str, Any],
        values: Mapping[str, Any],
        device: DeviceRef,
        options: Mapping[str, Any],
    ) -> ModelGraph:
        contents = [(name, x.shape, x.dtype, x.tobytes()) for name, x in values.items()]
        key = device, *options.values(), frozenset([*fed, *contents, *shapes.items()])
        if (graph := self._graphs.get(key)) is None:
            graph = self._loader.load(fed, shapes, values)
            graph.to(device)
            graph.finalize(**options)
            if len(self._graphs) >= _GRAPHS_KEPT:
                self._graphs.clear()
            self._graphs[key] = graph
        return graph
