"""Runs models behind the interface of `onnx.backend`, which ONNX's own tests use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from stagec.errors import (
    DeviceError,
    InvalidArgumentError,
    InvalidTypeError,
    StagecError,
    UnsupportedError,
)
from stagec.graph.core.seeds import Seeds
from stagec.graph.running import device_named
from stagec.ir.dtypes import Array, as_dtype
from stagec.ir.types import TensorType
from stagec.onnx.importer.files import ModelSource
from stagec.onnx.importer.inputs import declared_inputs
from stagec.onnx.importer.loading import Loader
from stagec.onnx.importer.specializations import Specializations, Target
from stagec.onnx.importer.validation import validate_model
from stagec.onnx.protos import value_info
from stagec.runtime.arrays.placement import synchronize


class BackendRep(base.BackendRep):  # type: ignore[misc]
    """A model that `Backend.prepare` has checked. It is compiled when a run needs that."""

    def __init__(self, model: object, device: str) -> None:
        source = ModelSource(model)
        validate_model(source.model)
        self._device, self._graphs = device_named(device), Specializations(Loader(source, Seeds()))
        self._optional = self._graphs.names
        self._names = [x for x in declared_inputs(source.model.graph) if x not in self._optional]

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Runs the model on a sequence of arrays, or on a mapping from the names of its inputs.

        Gives a tuple of NumPy arrays, which can also be indexed by the names of the outputs.
        """
        _check_options(kwargs)
        arrays = self._by_name(inputs)
        graph, outputs = self._graphs.family(arrays, Target(self._device)).run(arrays)
        record = base.namedtupledict("Outputs", graph.output_names())
        results: tuple[Any, ...] = record(*(output.to_numpy() for output in outputs))
        return results

    def _by_name(self, inputs: Any) -> dict[str, Array]:
        if not isinstance(inputs, Mapping):
            entries = inputs if isinstance(inputs, Sequence) else [inputs]
            if (count := len(entries)) != len(self._names):
                raise InvalidArgumentError(f"the inputs are {self._names}, not {count} arrays")
            inputs = dict(zip(self._names, entries, strict=True))
        if inputs.keys() - self._optional != set(self._names):
            raise InvalidArgumentError(f"the inputs are {self._names}, not {list(inputs)}")
        return {name: _as_array(name, value) for name, value in inputs.items()}


def _as_array(name: str, value: object) -> Array:
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value)
    try:
        array = np.asarray(value)
        as_dtype(array.dtype)
    except (ValueError, TypeError) as error:
        raise UnsupportedError(f"the input {name!r} is no tensor of a dtype of stagec") from error
    return array


def _check_options(options: Mapping[str, Any], *known: str) -> None:
    """Refuses any other option, except the tolerances that ONNX's test runner always passes."""
    if unknown := options.keys() - {"atol", "rtol", *known}:
        raise InvalidTypeError(
            f"the backend has no option {min(unknown)!r}; for options, use stagec.onnx.load and "
            "the graph's finalize"
        )


class Backend(base.Backend):  # type: ignore[misc]
    """stagec as an `onnx.backend`: `Backend.prepare(model).run(inputs)` runs a model.

    `Backend.run_model(model, inputs)` takes both steps. The backend has no options. It ignores the
    `rtol` and `atol` that ONNX's test runner passes, and raises `TypeError` for any other keyword.
    """

    @classmethod
    def is_compatible(cls, model: Any, device: str = "CPU", **kwargs: Any) -> bool:
        """Tells whether `prepare` accepts the model, which needs a converter for every op."""
        _check_options(kwargs)
        try:
            cls.prepare(model, device)
        except StagecError:
            return False
        return True

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Checks a model, and gives an object whose `run(inputs)` compiles and runs it.

        One program serves all sizes. If a rank, an axis or a broadcast depends on the inputs, each
        case is compiled when a run first meets it.
        """
        _check_options(kwargs)
        return BackendRep(model, device)

    @classmethod
    def run_node(
        cls, node: Any, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Runs one node, in the newest opset unless `opset_version` is given."""
        _check_options(kwargs, "opset_version")
        helper, names = onnx.helper, list(filter(None, node.input))
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=False))
        arrays = {name: _as_array(name, value) for name, value in given.items()}
        types = [value_info(name, TensorType(x.dtype, x.shape)) for name, x in arrays.items()]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        version = kwargs.get("opset_version", onnx.defs.onnx_opset_version())
        graph = helper.make_graph([node], node.op_type, types, outputs)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, version)])
        return cls.prepare(model, device).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Tells whether a device is there. Its name is like `"CPU"`, `"CUDA"` or `"CUDA:1"`."""
        try:
            synchronize(device_named(device))
        except (DeviceError, InvalidArgumentError):
            return False
        return True
