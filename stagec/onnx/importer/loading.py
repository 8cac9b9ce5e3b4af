"""`load` takes a model through the steps of the importer, to a `ModelGraph`."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from stagec import functional as F
from stagec.compiler.passes.rewrite import simplify
from stagec.errors import InvalidArgumentError, InvalidTypeError, UnsupportedError
from stagec.frontend.staged import StagedGraph
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit_all
from stagec.frontend.tracing.staging import trace_entry
from stagec.graph.access import program_of
from stagec.graph.core.names import distinct_names, free_name
from stagec.graph.core.program import Program
from stagec.graph.core.seeds import Seeds
from stagec.graph.kv_cache import protect_layers
from stagec.graph.model import ModelGraph, model_of
from stagec.ir import ops
from stagec.ir.dims import by_form
from stagec.ir.graph import Module
from stagec.ir.rules import Check
from stagec.ir.types import ShapedType, SizeLike
from stagec.onnx.importer.cases import MISFITS, Case, Caution, Undecided, current_case
from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.importer.files import ModelSource
from stagec.onnx.importer.folding import active_scope
from stagec.onnx.importer.inputs import InputTypes, declared_inputs, input_types, with_fewer_dims
from stagec.onnx.importer.registry import model_opsets
from stagec.onnx.importer.schemas import dtype_of
from stagec.onnx.importer.specializations import Specializations
from stagec.onnx.importer.state import Entry, Literal, ModelState
from stagec.onnx.importer.tracing import GraphTracer
from stagec.onnx.importer.validation import validate_model
from stagec.onnx.protos import EQUAL_DIMS_KEY, elem_type_of, text_of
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
    """Turns an ONNX model into a `ModelGraph`, with its weights bound. `finalize` reads them.

    No model needs an option. Where a rank, an axis or a broadcast depends on the run, the graph
    holds the usual case, and its `run` compiles each other case when it first meets it.

    - `path_or_proto` is a path, a `ModelProto` or its bytes. A `ModelProto` is copied.
    - `dims` fixes a named dim, as in `{"batch": 1}`, or bounds it with a `Dim`. A name stands for
      every axis that has it.
    - `shapes` gives inputs their shapes, as in `{"x": [1, "length"]}`. An input that has an
      initializer then becomes a plain input.
    - `values` turns inputs into constants, as in `{"axes": [1]}`.
    - `data_folder` holds the external data, if that is not beside the file. The data may not lie
      outside this folder, with two exceptions. If the model is a link, its data may lie beside the
      link's target. In a hub's cache, the data may be a link into the cache's `blobs`.
    - `allow_subgraphs=False` inlines the model's functions, and keeps repeated layers apart.

    Raises `InvalidModelError` for a damaged model, and `InvalidArgumentError` for a name that the
    model does not have. One `UnsupportedError` lists all the ops that have no converter, or that
    are in a form older than opset 7. That error is also raised for strings, and for sequences
    and 4-bit or 8-bit floats as inputs or outputs.
    """
    for role, given in (("dims", dims), ("shapes", shapes), ("values", values)):
        if not isinstance(given, Mapping | None):
            raise InvalidTypeError(f"{role} must be a mapping by name, not {given!r:.80}")
    source = ModelSource(path_or_proto, data_folder)
    validate_model(source.model)
    loader = Loader(
        source, Seeds(), dict(dims or {}), dict(shapes or {}), dict(values or {}), allow_subgraphs
    )
    graph = loader.load(case := Case())
    program = program_of(graph, "load()")
    if program.sizes() or case.can_generalize or case.stop or loader.overridable_inputs():
        program.other_graphs = Specializations(loader, case)
    return graph


class Loader(NamedTuple):
    """A valid model and the options of `load`. They are kept, as a run may need another graph."""

    source: ModelSource
    #: All the graphs of the model count their runs together.
    seeds: Seeds
    dims: Mapping[str, SizeLike] = {}
    shapes: Mapping[str, Sequence[SizeLike]] = {}
    values: Mapping[str, object] = {}
    allow_subgraphs: bool = True

    def overridable_inputs(self) -> frozenset[str]:
        """The inputs that have an initializer, and to which the options give no shape or value."""
        graph = self.source.model.graph
        stored = {text_of(tensor.name) for tensor in graph.initializer}
        return frozenset(stored & declared_inputs(graph).keys()) - {*self.shapes, *self.values}

    def required_inputs(self) -> frozenset[str]:
        declared = frozenset(declared_inputs(self.source.model.graph))
        return declared - self.overridable_inputs() - self.values.keys()

    @by_form
    @collector_paused()
    def load(self, case: Case, fed: Collection[str] = ()) -> ModelGraph:
        """The model's graph for `case`. An input with an initializer is left out unless `fed`."""
        model, declared = self.source.model, declared_inputs(self.source.model.graph)
        fixed = {name: _literal(name, x, declared) for name, x in self.values.items()}
        left_out = fixed.keys() | (self.overridable_inputs() - {*fed})
        free = {name: type for name, type in declared.items() if name not in left_out}
        ranks = {name: len(shape) for name, shape in (case.shapes or {}).items()}
        inputs = input_types(free, self.shapes, self.dims, ranks)
        if any(entry.key == EQUAL_DIMS_KEY for entry in model.metadata_props):
            inputs = inputs.unified_by_name()
        case.set_inputs(inputs.types)
        for name, type in free.items():
            if not (type.tensor_type.HasField("shape") or name in self.shapes or name in ranks):
                case.stop = f"the input {name!r} has no declared rank"
        with case.tracing():
            state, module = self._trace_any_guess(inputs, fixed)
        case.is_traced = True

        names = [text_of(entry.name) for entry in model.graph.output]
        outputs = distinct_names(names if case.question is None else ["answer"])
        seeds = [] if state.keys.run_seed is None else [free_name("random_seed", declared, outputs)]
        signature = Signature.named([*free, *seeds], len(outputs))
        staged = StagedGraph(replace(module, signature=signature.to_json()), signature)
        program = Program(staged._program, signature, [*free, *seeds], outputs, state.name_of)
        program.seeds = dict.fromkeys(seeds, self.seeds)
        program.weights = Checkpoint(state.weights, self.source.paths)
        program.folded_weights = state.folded_weights
        for body in list(module.entry.reachable())[:-1]:
            program.open(body, name_of=state.name_of)
        protect_layers(program.entry)
        return model_of(program)

    def _trace_any_guess(
        self, inputs: InputTypes, fixed: Mapping[str, Literal]
    ) -> tuple[ModelState, Module]:
        """Traces the model. If it is not valid as guessed, the guesses are reversed in turn."""
        case = current_case()
        if case.caution is Caution.FIXED_ONES:
            inputs = inputs.with_fixed_ones()
        while True:
            try:
                return self._trace_unified(inputs, fixed)
            except (Undecided, *MISFITS) as error:
                is_guess = not isinstance(error, Undecided)
                if is_guess and case.reverse_guess():
                    continue
                if case.shapes is not None or (is_guess and not case.guesses):
                    raise
                case.stop = error.message

    def _trace_unified(
        self, inputs: InputTypes, fixed: Mapping[str, Literal]
    ) -> tuple[ModelState, Module]:
        """Traces the model, with one dim for all those that its ops need to be equal."""
        state, module = self._trace(inputs.types, fixed)
        while sizes := inputs.required_equalities(module.entry):
            inputs = inputs.with_sizes(sizes)
            if (entry := with_fewer_dims(module.entry, sizes)) is None:
                return self._trace_unified(inputs, fixed)
            module = replace(module, entry=entry)
        return state, module

    def _trace(
        self, types: Mapping[str, ShapedType], fixed: Mapping[str, Literal]
    ) -> tuple[ModelState, Module]:
        graph, state, case = self.source.model.graph, ModelState(self.source), current_case()
        tracer = GraphTracer(state, model_opsets(self.source.model))
        case.guesses, case.question = [], None

        @by_form
        def forward(*tensors: Tensor) -> tuple[Tensor, ...]:
            if case.stop is not None:
                return _failing_outputs(graph.output, case.stop)
            given: dict[str, Entry] = {**dict(zip(types, tensors, strict=True)), **fixed}
            names = {x.name: text_of(x.name) for x in graph.input}
            entries = {raw: given[name] for raw, name in names.items() if name in given}
            try:
                outputs = tracer.trace_graph(graph, entries)
            except Undecided as error:
                site, tensor = error.question or ((), None)
                if case.shapes is None or tensor is None or tensor._scope is not active_scope():
                    raise
                case.question = site
                return (tensor,)
            return tuple(map(_checked_output, graph.output, outputs))

        name = text_of(graph.name) or "model"
        module, _ = trace_entry(forward, name, self.allow_subgraphs, [*types.values()], {})
        return state, replace(module, entry=simplify(module.entry, folds=False, shares=False))


def _failing_outputs(outputs: Sequence[Any], reason: str) -> tuple[Tensor, ...]:
    """Stand-ins for the outputs of a model that has no graph before its first run."""
    message = f"{reason}, so only the unedited graph that stagec.onnx.load gives can run this model"
    emit_all(ops.CheckSizes.of(Check(0, ">=", 1, message)))
    codes = (entry.type.tensor_type.elem_type for entry in outputs)
    return tuple([F.zeros((), dtype=dtype_of(code) if code else None) for code in codes])


def _literal(name: str, value: object, declared: Mapping[str, Any]) -> Literal:
    if name not in declared:
        raise InvalidArgumentError(f"the model has no input {name!r}, only {list(declared)}")
    tensor = Tensor(value, dtype_of(declared[name].tensor_type.elem_type))
    return Literal(name, ops.Constant.of(np.asarray(tensor)))


def _checked_output(declared: Any, output: object) -> Tensor:
    name, code = text_of(declared.name), declared.type.tensor_type.elem_type
    if not isinstance(output, Tensor):
        raise UnsupportedError(f"the output {name!r} is no tensor")
    if code and code != elem_type_of(output.dtype):
        raise InvalidModelError(
            f"the output {name!r} is declared as {dtype_of(code)}, but is {output.dtype}"
        )
    return output
