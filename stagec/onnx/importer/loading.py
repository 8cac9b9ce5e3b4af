"""`load`: from a model's file to a `ModelGraph`."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stagec.compiler.passes.rewrite import simplify
from stagec.errors import InvalidArgumentError, InvalidTypeError, ShapeError, UnsupportedError
from stagec.frontend.staged import StagedGraph
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.staging import trace_entry
from stagec.graph.access import program_of
from stagec.graph.core.names import distinct_names
from stagec.graph.core.program import Program
from stagec.graph.kv_cache import protect_layers
from stagec.graph.model import ModelGraph, model_of
from stagec.ir import ops
from stagec.ir.dims import by_form
from stagec.ir.graph import Module
from stagec.ir.types import ShapedType, SizeLike
from stagec.onnx.importer.errors import DependsOnDataError, InvalidModelError
from stagec.onnx.importer.files import Source, dtype_of, read_model, text_of
from stagec.onnx.importer.inputs import (
    Inputs,
    declared_inputs,
    input_types,
    optional_inputs,
    with_fewer_dims,
)
from stagec.onnx.importer.schemas import opsets_of
from stagec.onnx.importer.specializations import Initializers
from stagec.onnx.importer.state import Entry, Literal, Session
from stagec.onnx.importer.tracing import Frame
from stagec.onnx.importer.validation import survey
from stagec.onnx.protos import EQUAL_DIMS_KEY, elem_type_of
from stagec.runtime.calling.signature import Signature
from stagec.runtime.weights.checkpoint import Checkpoint
from stagec.support.process import collector_paused


def load(
    path_or_proto: object,
    *,
    dims: Mapping[str, SizeLike] | None = None,
    shapes: Mapping[str, Sequence[SizeLike]] | None = None,
    values: Mapping[str, object] | None = None,
    data_folder: str | os.PathLike[str] | None = None,
    allow_subgraphs: bool = True,
) -> ModelGraph:
    """The graph of an ONNX model, with its weights bound. They are read by `finalize`.

    `dims` fixes or bounds named dims, and `shapes` the shapes of inputs. `values` turns inputs into
    constants. `data_folder` holds the external data, if that is not beside the file.
    """
    for role, given in (("dims", dims), ("shapes", shapes), ("values", values)):
        if not isinstance(given, Mapping | None):
            raise InvalidTypeError(f"{role} must be a mapping by name, not {given!r:.80}")
    request = Request(dict(dims or {}), dict(shapes or {}), dict(values or {}), allow_subgraphs)
    source = read_model(path_or_proto, data_folder)
    with collector_paused():
        survey(source.model)
    graph = request.graph_of(source)
    optional = optional_inputs(source.model.graph) - {*request.shapes, *request.values}
    if optional:
        initializers = Initializers(optional, partial(request.variant_of, source))
        program_of(graph, "load()").optional_inputs = initializers
    return graph


class Request(NamedTuple):
    """The arguments of `load`."""

    dims: Mapping[str, SizeLike] = {}
    shapes: Mapping[str, Sequence[SizeLike]] = {}
    values: Mapping[str, object] = {}
    allow_subgraphs: bool = True

    def variant_of(
        self,
        source: Source,
        fed: Collection[str],
        shapes: Mapping[str, Sequence[SizeLike]],
        values: Mapping[str, object],
    ) -> ModelGraph:
        """Like `graph_of`, with further shapes and values."""
        more = self._replace(shapes={**self.shapes, **shapes}, values={**self.values, **values})
        return more.graph_of(source, fed)

    @by_form
    def graph_of(self, source: Source, fed: Collection[str] = ()) -> ModelGraph:
        """An input that has an initializer is left out, unless it is in `fed` or has a shape."""
        declared = declared_inputs(source.model.graph)
        fixed = {name: _literal(name, x, declared) for name, x in self.values.items()}
        left_out = optional_inputs(source.model.graph) - {*fed, *self.shapes} | fixed.keys()
        free = {name: type for name, type in declared.items() if name not in left_out}
        inputs = input_types(free, self.shapes, self.dims)
        if any(entry.key == EQUAL_DIMS_KEY for entry in source.model.metadata_props):
            inputs = inputs.tied()
        with collector_paused():
            session, module = _trace_unified(source, inputs, fixed, self.allow_subgraphs)
            return _as_graph(source, session, module, list(free))


def _trace_unified(
    source: Source, inputs: Inputs, fixed: Mapping[str, Entry], shares: bool
) -> tuple[Session, Module]:
    """The model with one dim for all those that its ops demand to be equal."""
    try:
        session, module = _trace(source, inputs.types, fixed, shares)
    except (ShapeError, UnsupportedError):
        if not inputs.namesakes:
            raise
        return _trace_unified(source, inputs.tied(), fixed, shares)
    while sizes := inputs.replacements(module.entry):
        inputs = inputs.with_sizes(sizes)
        if (entry := with_fewer_dims(module.entry, sizes)) is None:
            return _trace_unified(source, inputs, fixed, shares)
        module = replace(module, entry=entry)
    return session, module


def _literal(name: str, value: object, declared: Mapping[str, Any]) -> Literal:
    if name not in declared:
        raise InvalidArgumentError(f"the model has no input {name!r}, only {list(declared)}")
    tensor = Tensor(value, dtype_of(declared[name].tensor_type.elem_type))
    return Literal(name, ops.Constant.of(np.asarray(tensor)))


def _trace(
    source: Source, types: Mapping[str, ShapedType], fixed: Mapping[str, Entry], shares: bool
) -> tuple[Session, Module]:
    graph, session = source.model.graph, Session(source)
    frame = Frame(session, opsets_of(source.model.opset_import))

    @by_form
    def forward(*tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip(types, tensors, strict=True))
        given = {**inputs, **fixed}
        entries = {x.name: given[text_of(x.name)] for x in graph.input if text_of(x.name) in given}
        try:
            outputs = frame.run_with(graph, entries)
        except DependsOnDataError as error:
            error.inputs = [
                name for name, x in inputs.items() if x._traced_value in error.parameters
            ]
            raise
        return tuple(map(_checked_output, graph.output, outputs))

    module, _ = trace_entry(forward, text_of(graph.name) or "model", shares, [*types.values()], {})
    return session, replace(module, entry=simplify(module.entry, folds=False, shares=False))


def _checked_output(declared: Any, output: object) -> Tensor:
    name, code = text_of(declared.name), declared.type.tensor_type.elem_type
    if not isinstance(output, Tensor):
        raise UnsupportedError(f"the output {name!r} is no tensor")
    if code and code != elem_type_of(output.dtype):
        raise InvalidModelError(
            f"the output {name!r} is declared as {dtype_of(code)}, but is {output.dtype}"
        )
    return output


def _as_graph(source: Source, session: Session, module: Module, inputs: list[str]) -> ModelGraph:
    outputs = distinct_names(text_of(entry.name) for entry in source.model.graph.output)
    signature = Signature.named(inputs, len(outputs))
    staged = StagedGraph(replace(module, signature=signature.to_json()), signature)
    program = Program(staged._program, signature, inputs, outputs, session.name_of)
    program.weights = Checkpoint(session.weights, filter(None, [source.path, *source.files.paths]))
    for body in list(module.entry.reachable())[:-1]:
        program.open(body, name_of=session.name_of)
    protect_layers(program.entry)
    return model_of(program)
