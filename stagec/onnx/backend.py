"""stagec behind the interface of `onnx.backend`."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from stagec.errors import DeviceError, ShapeError, StagecError, UnsupportedError
from stagec.graph.errors import InvalidArgumentError
from stagec.graph.model import ModelGraph
from stagec.graph.serving.running import device_named
from stagec.ir.dtypes import Array, as_dtype
from stagec.onnx.errors import DependsOnDataError
from stagec.onnx.inputs import declared_inputs
from stagec.onnx.loading import load
from stagec.onnx.reading import read_model
from stagec.onnx.survey import survey
from stagec.onnx.tensors import code_of
from stagec.runtime.placement import synchronize

_GRAPHS_KEPT = 16


class BackendRep(base.BackendRep):  # type: ignore[misc]
    """A model that is compiled by its first run.

    Where a shape or an axis arrives as an input, it is compiled for each value of that input. Where
    dynamic dims are more than it can take, it is compiled for each set of shapes.
    """

    def __init__(self, model: Any, device: str) -> None:
        self._model, self._device = model, device_named(device)
        self._names = list(declared_inputs(model.graph))
        self._by_value: list[str] = []
        self._by_shape = False
        self._graphs: dict[Hashable, ModelGraph] = {}

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs as NumPy arrays, by position or name. `inputs` come in order or by name."""
        arrays = self._by_name(inputs)
        try:
            return self._run(arrays, self._by_shape)
        except (UnsupportedError, ShapeError):
            if self._by_shape:
                raise
        outputs, self._by_shape = self._run(arrays, by_shape=True), True
        return outputs

    def _run(self, arrays: Mapping[str, Array], by_shape: bool) -> tuple[Any, ...]:
        try:
            graph = self._graph_for(arrays, by_shape)
        except DependsOnDataError as error:
            if not error.inputs:
                raise
            self._by_value += error.inputs
            return self._run(arrays, by_shape)
        outputs = graph.run({name: arrays[name] for name in graph.input_names()})
        record = base.namedtupledict("Outputs", graph.output_names())
        results: tuple[Any, ...] = record(*(output.to_numpy() for output in outputs))
        return results

    def _by_name(self, inputs: Any) -> dict[str, Array]:
        if not isinstance(inputs, Mapping):
            entries = inputs if isinstance(inputs, Sequence) else [inputs]
            if len(entries) != len(self._names):
                raise InvalidArgumentError(
                    f"the inputs are {self._names}, not {len(entries)} arrays"
                )
            inputs = dict(zip(self._names, entries, strict=True))
        if inputs.keys() != set(self._names):
            raise InvalidArgumentError(f"the inputs are {self._names}, not {list(inputs)}")
        return {name: _as_array(name, inputs[name]) for name in self._names}

    def _graph_for(self, arrays: Mapping[str, Array], by_shape: bool) -> ModelGraph:
        values = {name: arrays[name] for name in self._by_value}
        shapes = {n: x.shape for n, x in arrays.items() if by_shape and n not in values}
        key = *[(n, x.shape, x.dtype, x.tobytes()) for n, x in values.items()], *shapes.items()
        if key not in self._graphs:
            graph = load(self._model, shapes=shapes, values=values)
            graph.to(self._device)
            graph.finalize()
            if len(self._graphs) >= _GRAPHS_KEPT:
                self._graphs.clear()
            self._graphs[key] = graph
        return self._graphs[key]


def _as_array(name: str, value: object) -> Array:
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value)
    try:
        array = np.asarray(value)
        as_dtype(array.dtype)
    except (ValueError, TypeError) as error:
        raise UnsupportedError(f"the input {name!r} is no tensor of a dtype of stagec") from error
    return array


class Backend(base.Backend):  # type: ignore[misc]
    """`Backend.prepare(model).run(inputs)`, as ONNX's own tests call it."""

    @classmethod
    def is_compatible(cls, model: Any, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether every op of the model has a converter."""
        try:
            cls.prepare(model, device)
        except StagecError:
            return False
        return True

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> BackendRep:
        proto = read_model(model).model
        survey(proto)
        return BackendRep(proto, device)

    @classmethod
    def run_node(
        cls, node: Any, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Runs one node, in the newest opset unless `opset_version` is given."""
        helper, names = onnx.helper, list(filter(None, node.input))
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=False))
        arrays = {name: _as_array(name, value) for name, value in given.items()}
        types = [
            helper.make_tensor_value_info(name, code_of(as_dtype(x.dtype)), x.shape)
            for name, x in arrays.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        version = kwargs.get("opset_version", onnx.defs.onnx_opset_version())
        graph = helper.make_graph([node], node.op_type, types, outputs)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, version)])
        return cls.prepare(model, device).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether "CPU", "CUDA" or "CUDA:1" is there."""
        try:
            synchronize(device_named(device))
        except (DeviceError, InvalidArgumentError):
            return False
        return True
