"""Traces the graphs and functions of a model, by calling the converter of each node."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import onnx

from stagec import functional as F
from stagec.errors import InvalidTypeError, StagecError, UnsupportedError
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.subgraphs import as_subgraph
from stagec.ir import dims
from stagec.ir.graph import Value
from stagec.ir.types import TensorType
from stagec.onnx.importer.cases import Undecided, current_case
from stagec.onnx.importer.errors import InvalidModelError, naming_in_errors
from stagec.onnx.importer.folding import traced_value
from stagec.onnx.importer.node import OnnxNode, describe
from stagec.onnx.importer.ordering import sorted_nodes
from stagec.onnx.importer.packed import Packed
from stagec.onnx.importer.precision import (
    Unrounded,
    as_outputs,
    can_widen,
    convert_with_precision,
    dtype_in_model,
    in_float32,
    rounded,
    unrounded,
)
from stagec.onnx.importer.registry import built_in, find_converter
from stagec.onnx.importer.schemas import Opsets, body_of, has_body, op_key, opsets_of, schema_of
from stagec.onnx.importer.state import Entry, ModelState
from stagec.onnx.importer.validation import check_node
from stagec.onnx.protos import node_name, text_of, value_info

#: What a converter's own code raises when a node's ranks or attributes are not as ONNX demands.
_MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError)


class GraphTracer:
    """Traces one graph or function. It holds the values by name, and the attributes of the call."""

    def __init__(
        self,
        state: ModelState,
        opsets: Opsets,
        values: ChainMap[str, Entry] | None = None,
        attributes: Mapping[str, Any] | None = None,
    ) -> None:
        self.state, self.folder, self.opsets = state, state.folder, opsets
        self._values: ChainMap[str, Entry] = ChainMap() if values is None else values
        self._attributes = attributes or {}

    def _trace_subgraph(self, graph: Any, *inputs: Entry) -> list[Any]:
        """Like `trace_graph`, but it takes the inputs that have no initializer by position."""
        stored = {tensor.name for tensor in graph.initializer}
        names = [entry.name for entry in graph.input if entry.name not in stored]
        if len(names) != len(inputs):
            raise InvalidModelError(f"a graph takes {len(names)} inputs, not {len(inputs)}")
        with current_case().within((graph.name, *(entry.name for entry in graph.output))):
            return self.trace_graph(graph, dict(zip(names, inputs, strict=True)))

    @dims.by_form
    def trace_graph(self, graph: Any, inputs: Mapping[str, Entry]) -> list[Any]:
        """The outputs of a graph, which may also read the values of this one."""
        if graph.sparse_initializer:
            raise UnsupportedError("sparse initializers are not supported")
        stored = {x.name: self.state.literal(x) for x in graph.initializer if x.name not in inputs}
        values = self._values.new_child({**stored, **inputs})
        inner = GraphTracer(self.state, self.opsets, values, self._attributes)
        outputs = inner._trace_nodes(graph.node, [entry.name for entry in graph.output])
        return list(map(rounded, outputs))

    def to_python(self, value: Any, node: Any) -> Any:
        """The value of an attribute of `node`, as a converter gets it."""
        if isinstance(value, list):
            return [self.to_python(entry, node) for entry in value]
        if isinstance(value, onnx.GraphProto):
            return lambda *inputs: self._trace_subgraph(value, *inputs)
        if isinstance(value, onnx.TensorProto):
            return self.state.tensor(self.state.literal(value, node_name(node)))
        return text_of(value) if isinstance(value, bytes) else value

    @dims.by_form
    def expand(self, node: Any, attributes: Mapping[str, Any], inputs: Sequence[Any]) -> list[Any]:
        """Traces the body that ONNX gives an op, in place."""
        domain, op_type, _ = op_key(node)
        opset = self.opsets.get(domain, 0)
        resolved = onnx.NodeProto(op_type=op_type, input=node.input, output=node.output)
        for name, attribute in attributes.items():
            resolved.attribute.append(attribute)
            resolved.attribute[-1].name = name
        schema = schema_of(domain, op_type, opset)

        def run(*inputs: Any) -> list[Any]:
            types = [_type_proto(x) for x in inputs[: len(node.input)]]
            body = body_of(schema, opset, resolved, types)
            with self.state.without_naming():
                return self._trace_function(body, attributes, inputs, node.output)

        return in_float32(run, schema, inputs) if can_widen(schema, inputs) else run(*inputs)

    def _trace_function(
        self, body: Any, attributes: Mapping[str, Any], inputs: Sequence[Any], wanted: Sequence[str]
    ) -> list[Any]:
        """The outputs of a `FunctionProto` for a node that lists the outputs `wanted`."""
        values = dict.fromkeys(body.input) | dict(zip(body.input, inputs, strict=False))
        given = {default.name: default for default in body.attribute_proto} | dict(attributes)
        opsets = {**self.opsets, **opsets_of(body.opset_import)}
        outputs = [own if name else "" for name, own in zip(wanted, body.output, strict=False)]
        inner = GraphTracer(self.state, opsets, ChainMap(values), given)
        return inner._trace_nodes(body.node, outputs)

    def _call(self, function: Any, node: Any, attributes: Any, inputs: Sequence[Any]) -> list[Any]:
        """Traces a call of a local function. Calls whose traces are equal share one body."""
        if len(inputs) > len(function.input):
            raise InvalidModelError(f"it has {len(inputs)} inputs, not {len(function.input)}")
        arguments = list(map(unrounded, inputs))
        inner_results: list[Any] = []
        folded_results: dict[int, Value] = {}

        @dims.by_form
        def body(*parameters: Any) -> list[Any]:
            for argument, parameter in zip(arguments, parameters, strict=True):
                if isinstance(argument, Tensor):
                    self.folder.bind_parameter(traced_value(parameter), traced_value(argument))
            operands = _unrounded_like(inputs, parameters)
            inner_results.extend(self._trace_function(function, attributes, operands, node.output))
            results = list(map(unrounded, inner_results))
            _refuse_packed(results)
            for position, y in enumerate(results):
                if isinstance(y, Tensor) and self.folder.fold(traced_value(y)) is not None:
                    folded_results[position] = traced_value(y)
            return results

        name = text_of(function.name) or "function"
        try:
            _refuse_packed(arguments)
            with self.state.keys.apart():
                results = as_subgraph(body, name=name, key=None)(*arguments)
        except (Undecided, _NotShareable):  # Only the entry graph can answer a question.
            return self._trace_function(function, attributes, inputs, node.output)
        for position, inner in folded_results.items():
            self.folder.bind_result(traced_value(results[position]), inner)
        return _unrounded_like(inner_results, results)

    def _trace_nodes(self, nodes: Sequence[Any], outputs: Sequence[str]) -> list[Any]:
        ordered, returned = sorted_nodes(nodes), set(outputs)
        # What an `Identity` passes on to an output counts as returned too.
        for _, node in reversed(ordered):
            if node.op_type == "Identity" and not returned.isdisjoint(node.output):
                returned.update(node.input)
        for position, node in ordered:
            is_returned = any(name in returned for name in node.output if name)
            with naming_in_errors(describe(node)), current_case().within(position):
                self._convert(node, position, is_returned)
        return list(map(self._read, outputs))

    def _read(self, name: str) -> Any:
        if name and name not in self._values:
            raise InvalidModelError(f"nothing gives the value {text_of(name)!r}")
        return self.state.tensor(self._values[name]) if name else None

    def _convert(self, node: Any, position: int, is_returned: bool) -> None:
        inputs = list(map(self._read, node.input))
        with self.state.naming_nodes(node, position):
            results = as_outputs(self.apply(node, inputs, is_returned))
        for name, result in zip_longest(node.output, results):
            if name and result is None:
                raise UnsupportedError(f"its converter does not give the output {text_of(name)!r}")
            if name:
                self._values[name] = self.state.entry(_as_result(result), text_of(name))

    def apply(self, node: Any, inputs: list[Any], is_returned: bool) -> Any:
        """Uses the first of: a user's converter, a local function, our converter, ONNX's body."""
        key = domain, op_type, _ = op_key(node)
        opset, attributes = self.opsets.get(domain, 0), dict(self._attributes_of(node))
        function, schema = self.state.functions.get(key), schema_of(domain, op_type, opset)
        converter = find_converter(domain, op_type, opset, is_local=function is not None)
        if converter is None and function is not None:
            return self._call(function, node, attributes, inputs)
        if schema is not None:
            check_node(schema, node, attributes)
        view = OnnxNode(node, self, attributes)
        if converter is not None and converter is not built_in(op_type, opset, domain):
            return dims.by_value(converter)(view, *map(rounded, inputs))
        if converter is None and not has_body(schema):
            raise UnsupportedError(f"it has no converter in opset {opset}")
        try:
            if converter is None:
                return self.expand(node, view._attributes, inputs)
            if schema is None:
                return converter(view, *map(rounded, inputs))
            return convert_with_precision(partial(converter, view), schema, inputs, is_returned)
        except _MALFORMED as error:
            # An error with a note comes from a user's converter inside this node.
            if isinstance(error, StagecError) or hasattr(error, "__notes__"):
                raise
            raise InvalidModelError(f"its inputs and attributes do not fit: {error}") from error

    def _attributes_of(self, node: Any) -> Iterator[tuple[str, Any]]:
        """In a function, an attribute may refer to one of the call's, which may be absent."""
        for attribute in node.attribute:
            if not attribute.ref_attr_name:
                yield attribute.name, attribute
            elif attribute.ref_attr_name in self._attributes:
                yield attribute.name, self._attributes[attribute.ref_attr_name]


class _NotShareable(Exception):
    """A call has to be traced in place."""


def _refuse_packed(values: Sequence[Any]) -> None:
    if any(isinstance(x, Packed) for x in values):
        raise _NotShareable


def _unrounded_like(originals: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
    """`tensors`, each marked as `Unrounded` if its counterpart in `originals` is."""
    pairs = zip(originals, tensors, strict=True)
    return [Unrounded(x) if isinstance(original, Unrounded) else x for original, x in pairs]


def _as_result(result: object) -> Any:
    """What a converter gives as a tensor or a sequence."""
    if isinstance(result, Unrounded):
        return Unrounded(_as_result(result.wide))
    if isinstance(result, list | Packed):
        return result
    try:
        is_traced = isinstance(result, Tensor) and result._traced_value is not None
        return result if is_traced else F.asarray(result, copy=True)
    except StagecError:
        raise InvalidTypeError(f"its converter gives {result!r:.80}, not a tensor") from None


def _type_proto(x: object) -> Any:
    if (dtype := dtype_in_model(x)) is None:
        return onnx.TypeProto()
    return value_info("", TensorType(dtype, unrounded(x).shape)).type
