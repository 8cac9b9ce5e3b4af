"""Runs a model's nodes on traced tensors, which records them in a capture."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import onnx

from stagec import functional as F
from stagec.errors import InvalidTypeError, StagecError, UnsupportedError
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.subgraphs import as_subgraph
from stagec.ir import dims
from stagec.ir.graph import Value
from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.importer.files import node_name, text_of
from stagec.onnx.importer.node import OnnxNode
from stagec.onnx.importer.precision import (
    Unrounded,
    as_outputs,
    can_widen,
    convert_accurately,
    dtype_in_model,
    in_float32,
    rounded,
    unrounded,
)
from stagec.onnx.importer.registry import built_in, find_converter
from stagec.onnx.importer.schemas import Opsets, body_of, check_node, has_body, opsets_of, schema_of
from stagec.onnx.importer.state import Entry, Session
from stagec.onnx.importer.validation import function_key, in_order
from stagec.onnx.protos import elem_type_of

#: What a converter's own code raises when a node's ranks or attributes are not as ONNX demands.
_MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError)


class Frame:
    """One graph or function while it is traced: its names, its opsets and its attributes."""

    def __init__(
        self,
        session: Session,
        opsets: Opsets,
        values: ChainMap[str, Entry] | None = None,
        attributes: Mapping[str, Any] | None = None,
    ) -> None:
        self.session, self.known, self.opsets = session, session.known, opsets
        self._values: ChainMap[str, Entry] = ChainMap() if values is None else values
        self._attributes = attributes or {}

    def run_graph(self, graph: Any, inputs: Sequence[Entry]) -> list[Any]:
        """Like `run_with`, given in order the inputs that have no initializer."""
        stored = {tensor.name for tensor in graph.initializer}
        names = [entry.name for entry in graph.input if entry.name not in stored]
        if len(names) != len(inputs):
            raise InvalidModelError(f"a graph takes {len(names)} inputs, not {len(inputs)}")
        return self.run_with(graph, dict(zip(names, inputs, strict=True)))

    @dims.by_form
    def run_with(self, graph: Any, inputs: Mapping[str, Entry]) -> list[Any]:
        """The outputs of a graph that sees this frame's names."""
        if graph.sparse_initializer:
            raise UnsupportedError("sparse initializers are not supported")
        stored = {x.name: self.session.stored(x) for x in graph.initializer if x.name not in inputs}
        values = self._values.new_child({**stored, **inputs})
        inner = Frame(self.session, self.opsets, values, self._attributes)
        return list(map(rounded, inner._run(graph.node, [entry.name for entry in graph.output])))

    def stored_attribute(self, tensor: Any, node: Any) -> Any:
        return self.session.tensor(self.session.stored(tensor, node_name(node)))

    @dims.by_form
    def expand(self, node: Any, attributes: Mapping[str, Any], inputs: Sequence[Any]) -> list[Any]:
        """Traces the body that ONNX gives an op, in place."""
        domain, op_type, _ = function_key(node)
        opset = self.opsets.get(domain, 0)
        resolved = onnx.NodeProto(op_type=op_type, input=node.input, output=node.output)
        for name, attribute in attributes.items():
            resolved.attribute.append(attribute)
            resolved.attribute[-1].name = name
        schema = schema_of(domain, op_type, opset)

        def run(*inputs: Any) -> list[Any]:
            types = [_type_proto(x) for x in inputs[: len(node.input)]]
            body = body_of(schema, opset, resolved, types)
            with self.session.unnamed():
                return self._run_function(body, attributes, inputs, node.output)

        return in_float32(run, schema, inputs) if can_widen(schema, inputs) else run(*inputs)

    def _run_function(
        self, body: Any, attributes: Mapping[str, Any], inputs: Sequence[Any], wanted: Sequence[str]
    ) -> list[Any]:
        values = dict.fromkeys(body.input) | dict(zip(body.input, inputs, strict=False))
        given = {default.name: default for default in body.attribute_proto} | dict(attributes)
        opsets = {**self.opsets, **opsets_of(body.opset_import)}
        outputs = [name and own for name, own in zip(wanted, body.output, strict=False)]
        return Frame(self.session, opsets, ChainMap(values), given)._run(body.node, outputs)

    def _call(self, function: Any, node: Any, attributes: Any, inputs: Sequence[Any]) -> list[Any]:
        """A local function is traced at each call. Equal traces share one body."""
        if len(inputs) > len(function.input):
            raise InvalidModelError(f"it has {len(inputs)} inputs, not {len(function.input)}")
        arguments = list(map(unrounded, inputs))
        inner_results: list[Any] = []
        known_results: list[Value | None] = []

        @dims.by_form
        def body(*parameters: Any) -> list[Any]:
            for argument, parameter in zip(arguments, parameters, strict=True):
                if isinstance(argument, Tensor) and argument._traced_value:
                    self.known.pass_on(argument._traced_value, parameter._traced_value)
            operands = _marked_like(inputs, parameters)
            inner_results.extend(self._run_function(function, attributes, operands, node.output))
            results = list(map(unrounded, inner_results))
            for result in results:
                is_known = self.session.facts_of(result) is not None
                known_results.append(result._traced_value if is_known else None)
            return results

        name = text_of(function.name) or "function"
        results = as_subgraph(body, name=name, key=None)(*arguments)
        for result, inner in zip(results, known_results, strict=True):
            if inner is not None:
                self.known.pass_back(inner, result._traced_value)
        return _marked_like(inner_results, results)

    def _run(self, nodes: Sequence[Any], outputs: Sequence[str]) -> list[Any]:
        ordered, returned = in_order(nodes), set(outputs)
        for _, node in reversed(ordered):
            if node.op_type == "Identity" and not returned.isdisjoint(node.output):
                returned.update(node.input)
        for position, node in ordered:
            with _blaming(node):
                self._convert(node, position, not returned.isdisjoint(filter(None, node.output)))
        return list(map(self._read, outputs))

    def _read(self, name: str) -> Any:
        if name and name not in self._values:
            raise InvalidModelError(f"nothing gives the value {text_of(name)!r}")
        return self.session.tensor(self._values[name]) if name else None

    def _convert(self, node: Any, position: int, is_returned: bool) -> None:
        inputs = list(map(self._read, node.input))
        with self.session.locating(node, position):
            results = as_outputs(self._apply(node, inputs, is_returned))
        results += [None] * (len(node.output) - len(results))
        for name, result in zip(node.output, results, strict=False):
            if name and result is None:
                raise UnsupportedError(f"its converter does not give the output {text_of(name)!r}")
            if name:
                self._values[name] = self.session.entry(_checked(result), text_of(name))

    def _apply(self, node: Any, inputs: list[Any], is_returned: bool) -> Any:
        key = domain, op_type, _ = function_key(node)
        opset, attributes = self.opsets.get(domain, 0), dict(self._attributes_of(node))
        function, schema = self.session.functions.get(key), schema_of(domain, op_type, opset)
        converter = find_converter(domain, op_type, opset, is_local=function is not None)
        if converter is None and function is not None:
            return self._call(function, node, attributes, inputs)
        if schema is not None:
            check_node(schema, node, attributes)
        view = OnnxNode(node, self, attributes)
        if converter is not None and converter is not built_in(op_type, opset):
            return dims.by_value(converter)(view, *map(rounded, inputs))
        if converter is None and not has_body(schema):
            raise UnsupportedError(f"it has no converter in opset {opset}")
        try:
            if converter is None:
                return self.expand(node, view._attributes, inputs)
            return convert_accurately(partial(converter, view), schema, inputs, is_returned)
        except _MALFORMED as error:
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


@contextmanager
def _blaming(node: Any) -> Iterator[None]:
    """Names the node in an error."""
    try:
        yield
    except Exception as error:
        culprit = f"the {text_of(node.op_type)} node {node_name(node)!r}"
        if isinstance(error, StagecError):
            error.message = f"{culprit}: {error.message}"
            error.args = (error.message,)
        else:
            error.add_note(f"while converting {culprit}")
        raise


def _marked_like(models: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
    """`tensors`, each unrounded if its model is."""
    pairs = zip(models, tensors, strict=True)
    return [Unrounded(x) if isinstance(model, Unrounded) else x for model, x in pairs]


def _checked(result: object) -> Any:
    if isinstance(result, Unrounded):
        return Unrounded(_checked(result.wide))
    if isinstance(result, list):
        return result
    try:
        is_traced = isinstance(result, Tensor) and result._traced_value is not None
        return result if is_traced else F.asarray(result, copy=True)
    except StagecError:
        raise InvalidTypeError(f"its converter gives {result!r:.80}, not a tensor") from None


def _type_proto(x: object) -> Any:
    if (dtype := dtype_in_model(x)) is None:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else str(size) for size in unrounded(x).shape]
    return onnx.helper.make_tensor_type_proto(elem_type_of(dtype), shape)
