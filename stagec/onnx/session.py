"""Runs models behind the interface of ONNX Runtime, so that switching costs one line."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from stagec.errors import DeviceError, InvalidArgumentError, InvalidTypeError
from stagec.graph.core.seeds import Seeds
from stagec.graph.errors import check_type, checked_int
from stagec.graph.running import refusing_inputs
from stagec.ir.dtypes import Array
from stagec.ir.types import HOST, Accelerator, DeviceRef
from stagec.onnx.importer.files import ModelSource
from stagec.onnx.importer.inputs import declared_inputs, declared_size
from stagec.onnx.importer.loading import Loader
from stagec.onnx.importer.schemas import dtype_of
from stagec.onnx.importer.specializations import Specializations, Target
from stagec.onnx.importer.validation import validate_model
from stagec.onnx.protos import text_of
from stagec.runtime.arrays.placement import synchronize
from stagec.support.config import callers_thread_limit

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


@dataclass
class SessionOptions:
    """The options of an `InferenceSession`, which takes those of ONNX Runtime as well."""

    #: The most threads of a run. With 0, that is `stagec.get_num_threads()`.
    intra_op_num_threads: int = 0


@dataclass(frozen=True)
class NodeArg:
    """An input or an output, as the model declares it."""

    name: str
    #: Such as `"tensor(float)"`.
    type: str
    #: For each axis its size, its name, or None if it has neither.
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    """What a model says about itself."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """A compiled model with the methods of `onnxruntime.InferenceSession`, on NumPy arrays.

    `path_or_bytes` is anything that `load` takes. Of `sess_options`, only `intra_op_num_threads`
    counts. The model runs on a GPU if `"CUDAExecutionProvider"` comes before the CPU's in
    `providers`, and there is one. Any other provider is passed over, as are the keyword-only
    arguments, which steer ONNX Runtime's own work.

    One program serves all sizes. If a rank, an axis or a broadcast depends on the inputs, each case
    is compiled when a run first meets it. Many threads may call `run` at once.
    """

    def __init__(
        self,
        path_or_bytes: object,
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        disabled_optimizers: object = None,
        enable_fallback: object = None,
        read_config_from_model: object = None,
    ) -> None:
        self._options = SessionOptions() if sess_options is None else sess_options
        if not hasattr(self._options, "intra_op_num_threads"):
            raise InvalidTypeError(f"sess_options must be SessionOptions, not {sess_options!r:.80}")
        self._threads = checked_int(self._options.intra_op_num_threads, "intra_op_num_threads", 0)
        self._device = _first_device(providers or (), provider_options or ())
        source = ModelSource(path_or_bytes)
        validate_model(source.model)
        self._model, self._graphs = source.model, Specializations(Loader(source, Seeds()))
        declared = declared_inputs(self._model.graph).items()
        self._dtypes = {name: dtype_of(x.tensor_type.elem_type).dtype for name, x in declared}
        self._scalars = {
            name
            for name, x in declared
            if x.tensor_type.HasField("shape") and not x.tensor_type.shape.dim
        }
        self._required = self._dtypes.keys() - self._graphs.names
        self._outputs = [text_of(entry.name) for entry in self._model.graph.output]
        self._graphs.family(self._required, Target(self._device)).prepare()

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Array]:
        """Gives the outputs with these names as new arrays, or all of them for None.

        An input is an array of exactly the declared dtype, or a list of numbers. A vector of one
        element may stand for a scalar. A wrong name, dtype or shape raises `InvalidArgumentError`.
        `run_options` has no effect.
        """
        check_type(input_feed, Mapping, "input_feed")
        if input_feed.keys() != self._required:
            _check_names(input_feed, list(self._dtypes), "input")
            for name in sorted(self._required - input_feed.keys()):
                raise InvalidArgumentError(f"the input {name!r} is missing")
        _check_names(output_names or (), self._outputs, "output")
        arrays = {
            name: np.asarray(x, self._dtypes[name]) if isinstance(x, list | tuple) else x
            for name, x in input_feed.items()
        }
        for name in self._scalars & arrays.keys():
            if np.shape(arrays[name]) == (1,):
                arrays[name] = np.reshape(arrays[name], ())
        before = callers_thread_limit.set(self._threads or callers_thread_limit.get())
        try:
            with refusing_inputs():
                _, outputs = self._graphs.family(arrays, Target(self._device)).run(arrays)
        finally:
            callers_thread_limit.reset(before)
        if output_names:
            outputs = [outputs[self._outputs.index(name)] for name in output_names]
        return [output.to_numpy() for output in outputs]

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that each run needs."""
        return [x for x in map(_described, self._model.graph.input) if x.name in self._required]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that a run may leave out, as the model stores a value for them."""
        inputs = map(_described, self._model.graph.input)
        return [x for x in inputs if x.name not in self._required]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the order in which `run` gives them."""
        return list(map(_described, self._model.graph.output))

    def get_modelmeta(self) -> ModelMetadata:
        """The model's names, descriptions and metadata."""
        model, graph = self._model, self._model.graph
        texts = model.producer_name, graph.name, graph.doc_string, model.domain, model.doc_string
        producer, name, summary, domain, description = map(text_of, texts)
        custom = {text_of(entry.key): text_of(entry.value) for entry in model.metadata_props}
        return ModelMetadata(
            producer, name, summary, domain, description, model.model_version, custom
        )

    def get_providers(self) -> list[str]:
        """Where the model runs, by ONNX Runtime's names."""
        return [_CUDA, _CPU] if isinstance(self._device, Accelerator) else [_CPU]

    def get_session_options(self) -> Any:
        """The options that the session was made with."""
        return self._options


def _first_device(providers: Sequence[Any], options: Sequence[Mapping[str, Any]]) -> DeviceRef:
    for position, provider in enumerate(providers):
        own = options[position] if position < len(options) else {}
        name, settings = (provider, own) if isinstance(provider, str) else provider
        if name == _CPU:
            break
        if name == _CUDA:
            try:
                synchronize(device := Accelerator(int(settings.get("device_id", 0))))
            except DeviceError as error:
                warnings.warn(f"{_CUDA} is passed over: {error}", stacklevel=3)
            else:
                return device
    return HOST


def _check_names(given: Any, known: Sequence[str], role: str) -> None:
    for name in given:
        if name not in known:
            raise InvalidArgumentError(f"the model has no {role} {name!r}, only {known!r:.200}")


def _described(entry: onnx.ValueInfoProto) -> NodeArg:
    tensor = entry.type.tensor_type
    element = onnx.TensorProto.DataType.Name(tensor.elem_type).lower()
    shape = [None if size == "" else size for size in map(declared_size, tensor.shape.dim)]
    return NodeArg(text_of(entry.name), f"tensor({element})", shape)
