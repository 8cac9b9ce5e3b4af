"""Opens an ONNX model for a command. Importing this file loads `onnx`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from stagec.compilation import CompiledFunction
from stagec.errors import UnsupportedError
from stagec.graph import ModelGraph
from stagec.graph.core.seeds import Seeds
from stagec.graph.transforms import outline_repeats
from stagec.ir.dtypes import Array
from stagec.ir.quantization import Quantization
from stagec.ir.types import DeviceRef
from stagec.onnx import load
from stagec.onnx.importer.specializations import Target, compiled_for, reason_for_no_graph


def usual_graph(path: Path, dim_names: Collection[str] = ()) -> ModelGraph:
    """The graph of the model's usual case.

    The importer may give a model's axes separate dims although they have one name. If `dim_names`
    lacks some of those, each of its names is taken to mean all the axes with that name.
    """
    graph = _with_dims(path, {})
    own = {dim.name for domain in graph.shape_domains() for dim in domain.dims if dim.name}
    if dim_names and own > set(dim_names):
        return _with_dims(path, {name: name for name in dim_names})
    return graph


def _with_dims(path: Path, dims: Mapping[str, str]) -> ModelGraph:
    graph = load(path, dims=dims)
    if reason := reason_for_no_graph(graph):
        raise UnsupportedError(f"{reason}, so the model can only be run on inputs")
    return graph


def folded_graph(path: Path) -> ModelGraph:
    """The usual graph, with the layers that an exporter has written out as shared bodies."""
    graph = usual_graph(path)
    graph.optimize([outline_repeats])
    return graph


def compiled_for_inputs(
    path: Path,
    read_inputs: Callable[[Sequence[str]], Sequence[Array]],
    device: DeviceRef,
    quantization: Quantization | None,
    tf32: bool,
) -> tuple[CompiledFunction, Sequence[str], Sequence[Array]]:
    """The function for the case of the inputs, the names of its outputs, and its arguments."""
    graph = load(path)
    inputs = dict(zip(graph.input_names(), read_inputs(graph.input_names()), strict=True))
    function = compiled_for(graph, inputs, Target(device, quantization, tf32))
    seeds = function._program.signature.paths[len(inputs) :]
    return function, graph.output_names(), [*inputs.values(), *(Seeds().draw() for _ in seeds)]
