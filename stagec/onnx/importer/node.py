"""A node of a model, as its converter sees it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import onnx

from stagec.errors import UnsupportedError
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit_all
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import Array, DType
from stagec.ir.graph import Value
from stagec.ir.rules import Check, Rules
from stagec.onnx.importer.errors import DependsOnDataError, InvalidModelError
from stagec.onnx.importer.files import node_name, text_of
from stagec.onnx.importer.precision import rounded
from stagec.onnx.importer.schemas import defaults_of, domain_of

if TYPE_CHECKING:
    from stagec.onnx.importer.tracing import Frame

_LARGE = 2**12


class OnnxNode:
    """`node["axis"]` is an attribute, or its default in the model's opset, or None.

    Strings are `str`, lists are lists, a tensor is a traced tensor, and a graph is a function from
    its inputs to a list of its outputs.
    """

    def __init__(self, proto: Any, frame: Frame, attributes: dict[str, Any]) -> None:
        #: The `NodeProto`.
        self.proto = proto
        self.name: str = text_of(proto.name)
        self.op_type: str = text_of(proto.op_type)
        self.domain = domain_of(proto.domain)
        #: The version of the domain's operator set that the model uses.
        self.opset = frame.opsets.get(self.domain, 0)
        self.output_count = len(proto.output)
        self._frame = frame
        self._attributes = defaults_of(self.domain, self.op_type, self.opset) | attributes

    def __getitem__(self, name: str) -> Any:
        attribute = self._attributes.get(name)
        return (
            None if attribute is None else self._plain(onnx.helper.get_attribute_value(attribute))
        )

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute, or `default` if it has no value."""
        return self[name] if name in self._attributes else default

    @property
    def attributes(self) -> dict[str, Any]:
        return {name: self[name] for name in self._attributes}

    def _plain(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._plain, value))
        if isinstance(value, onnx.GraphProto):
            return lambda *inputs: self._frame.run_graph(value, inputs)
        if isinstance(value, onnx.TensorProto):
            return self._frame.stored_attribute(value, self.proto)
        return text_of(value) if isinstance(value, bytes) else value

    def wants(self, output: int) -> bool:
        """Whether the node has the optional output at this position."""
        return output < self.output_count and bool(self.proto.output[output])

    def expand(self, *inputs: Tensor | None) -> list[Any]:
        """The outputs, by the function body with which ONNX defines the op."""
        return list(map(rounded, self._frame.expand(self.proto, self._attributes, inputs)))

    @dims.by_form
    def known(self, tensor: Tensor) -> Array | None:
        """The numbers in a small tensor, if they follow from constants and fixed sizes alone."""
        known, value = self._frame.known, _value_of(tensor)
        array = known.of(value)
        return None if array is None or array.dtype == object or known.narrowed(value) else array

    def sizes(self, tensor: Tensor, role: str) -> list[Size]:
        """The entries of a tensor that is computed from constants and shapes, as ints and dims."""
        if not tensor.dtype.is_integer:
            raise InvalidModelError(f"its {role} must hold integers, not {tensor.dtype}")
        return list(self._needed(tensor, role).ravel().tolist())

    def numbers(self, tensor: Tensor, role: str) -> list[Any]:
        """The entries of a tensor that is computed from constants and fixed sizes."""
        array = self._needed(tensor, role)
        if array.dtype == object:
            raise UnsupportedError(f"its {role} depends on a dynamic dim; fix that with dims=")
        return list((array.astype(float) if tensor.dtype.is_float else array).ravel().tolist())

    def number(self, tensor: Tensor, role: str) -> Any:
        """Like `numbers`, for a tensor of one element."""
        return _only(self.numbers(tensor, role), role)

    def size(self, tensor: Tensor, role: str) -> Size:
        """Like `sizes`, for a tensor of one element."""
        size: Size = _only(self.sizes(tensor, role), role)
        return size

    @dims.by_form
    def usual_truth(self, condition: Tensor, role: str) -> bool:
        """What a condition on dynamic sizes is when they are large. Each run checks that it is."""
        truth: Size = _only(self._needed(condition, role).ravel().tolist(), role)
        sizes = {
            name: int(min(dims.bounds(dims.from_atom(symbol))[1], _LARGE))
            for name, symbol in dims.symbols(truth).items()
        }
        usual = bool(dims.evaluate(truth, sizes))
        reason = f"the {self.op_type} node {node_name(self.proto)!r} is compiled for large sizes"
        holds = truth if usual else dims.subtract(1, truth)
        emit_all(ops.CheckSizes.of(Check(holds, ">=", 1, f"{reason}; fix these with dims=")))
        return usual

    @dims.by_form
    def _needed(self, tensor: Tensor, role: str) -> Array:
        known, value = self._frame.known, _value_of(tensor)
        array = known.of(value)
        if array is None and known.is_from_sizes(value):
            raise UnsupportedError(
                f"its {role} is no formula of the dynamic dims that stagec can follow; "
                "fix them with dims="
            )
        if array is None:
            error = DependsOnDataError(
                f"its {role} depends on data, but it must follow from constants and shapes; "
                "if it is an input of the model, fix it with values="
            )
            error.parameters = frozenset(known.parameters_behind(value))
            raise error
        for size in known.narrowed(value):
            self._check_fits(size, role)
        return array

    def _check_fits(self, size: Size, role: str) -> None:
        reason = f"the {role} of the {self.op_type} node {node_name(self.proto)!r} overflows int32"
        rules = Rules()
        rules.at_least(size, int(DType.int32.lowest), reason)
        rules.at_least(int(DType.int32.highest), size, reason)
        for check in rules.checks:
            emit_all(ops.CheckSizes.of(check))


def has_sizes(node: OnnxNode, tensor: Tensor) -> bool:
    """Whether `node.sizes` can answer."""
    return not tensor.dtype.is_float and node._frame.known.of(_value_of(tensor)) is not None


def _value_of(tensor: Tensor) -> Value:
    assert tensor._traced_value is not None
    return tensor._traced_value


def _only(entries: Sequence[Any], role: str) -> Any:
    if len(entries) != 1:
        raise InvalidModelError(f"its {role} must be one number, not {len(entries)}")
    return entries[0]
