"""A node of a model, as its converter sees it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import onnx

from stagec.errors import UnsupportedError
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit_all
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import Array, DType
from stagec.ir.rules import Rules
from stagec.onnx.importer.errors import DependsOnDataError, InvalidModelError
from stagec.onnx.importer.folding import ConstantFolder, traced_value
from stagec.onnx.importer.precision import as_outputs, rounded
from stagec.onnx.importer.schemas import Opsets, defaults_of, domain_of
from stagec.onnx.importer.state import ModelState
from stagec.onnx.protos import node_name, text_of

T = TypeVar("T")

#: What `usual_truth` takes a dynamic size to be, unless its bounds are lower.
_LARGE_SIZE = 2**12


class Tracer(Protocol):
    """What a node needs of the tracer of its graph."""

    opsets: Opsets
    folder: ConstantFolder
    state: ModelState

    def to_python(self, value: Any, node: Any) -> Any: ...
    def apply(self, node: Any, inputs: list[Any], is_returned: bool) -> Any: ...
    def expand(self, node: Any, attributes: Any, inputs: Sequence[Any]) -> list[Any]: ...


class OnnxNode:
    """A node of a model, which a converter gets as its first argument.

    It gives the node's attributes, as in `node["axis"]`. It also gives the values of those inputs
    that ONNX passes as tensors but that have to be known while tracing, such as shapes and axes.
    The methods for these take a `role`, which is what an error calls the input.
    """

    def __init__(self, proto: Any, tracer: Tracer, attributes: dict[str, Any]) -> None:
        #: The `NodeProto`.
        self.proto = proto
        #: The name of the node, which may be empty.
        self.name: str = text_of(proto.name)
        #: The name of its op, such as `"Conv"`.
        self.op_type: str = text_of(proto.op_type)
        #: The domain of its op, which is empty for ONNX's standard ops.
        self.domain = domain_of(proto.domain)
        #: The version of that domain's operator set that the model uses.
        self.opset = tracer.opsets.get(self.domain, 0)
        #: How many outputs the node lists, with any optional ones that it leaves unnamed.
        self.output_count = len(proto.output)
        self._tracer, self._folder = tracer, tracer.folder
        self._attributes = defaults_of(self.domain, self.op_type, self.opset) | attributes

    def __getitem__(self, name: str) -> Any:
        """Gives an attribute, or else its default in the model's opset, or else None.

        A string is a `str`, a list is a list, and a tensor is a traced tensor. A graph is a
        function from its inputs to a list of its outputs.
        """
        return self.get(name)

    def get(self, name: str, default: Any = None) -> Any:
        """Like `node[name]`, but gives `default` for an attribute that has no value."""
        if name not in self._attributes:
            return default
        value = onnx.helper.get_attribute_value(self._attributes[name])
        return self._tracer.to_python(value, self.proto)

    @property
    def attributes(self) -> dict[str, Any]:
        """All the attributes that have a value or a default, by name."""
        return {name: self[name] for name in self._attributes}

    def wants(self, output: int) -> bool:
        """Tells whether the node has the optional output at this position."""
        return output < self.output_count and bool(self.proto.output[output])

    def expand(self, *inputs: Tensor | None) -> list[Any]:
        """Gives the outputs that ONNX's function body for the op computes from `inputs`."""
        return list(map(rounded, self._tracer.expand(self.proto, self._attributes, inputs)))

    @dims.by_form
    def known(self, tensor: Tensor) -> Array | None:
        """Gives a small tensor that follows from constants and fixed sizes as an array, or None."""
        value = traced_value(tensor)
        array = self._folder.fold(value)
        if array is None or array.dtype == object or self._folder.int32_sizes(value):
            return None
        return array

    def sizes(self, tensor: Tensor, role: str) -> list[Size]:
        """Gives the elements of an integer tensor as a flat list of ints and dims.

        Raises `UnsupportedError` unless the tensor follows from constants and shapes.
        """
        if not tensor.dtype.is_integer:
            raise InvalidModelError(f"its {role} must hold integers, not {tensor.dtype}")
        return list(self._folded(tensor, role).ravel().tolist())

    def size(self, tensor: Tensor, role: str) -> Size:
        """Like `sizes`, but gives the only element of the tensor."""
        return _only(self.sizes(tensor, role), role)

    def numbers(self, tensor: Tensor, role: str) -> list[Any]:
        """Gives the elements of a tensor as a flat list of Python numbers.

        Raises `UnsupportedError` unless the tensor follows from constants and fixed sizes.
        """
        array = self._folded(tensor, role)
        if array.dtype == object:
            raise UnsupportedError(f"its {role} depends on a dynamic dim; fix that with dims=")
        return list((array.astype(float) if tensor.dtype.is_float else array).ravel().tolist())

    def number(self, tensor: Tensor, role: str) -> Any:
        """Like `numbers`, but gives the only element of the tensor."""
        return _only(self.numbers(tensor, role), role)

    @dims.by_form
    def usual_truth(self, condition: Tensor, role: str) -> bool:
        """Gives the value that a condition on dynamic sizes has when those sizes are large.

        Each run checks that the condition has this value, and raises `ShapeError` if it has not.
        """
        truth: Size = _only(self._folded(condition, role).ravel().tolist(), role)
        large_sizes = {
            name: int(min(symbol.bounds[1], _LARGE_SIZE))
            for name, symbol in dims.symbols(truth).items()
        }
        usual = bool(dims.evaluate(truth, large_sizes))
        reason = f"{describe(self.proto)} is compiled for large sizes; fix these with dims="
        demand_at_least(truth if usual else dims.subtract(1, truth), 1, reason)
        return usual

    @dims.by_form
    def _folded(self, tensor: Tensor, role: str) -> Array:
        value = traced_value(tensor)
        array = self._folder.fold(value)
        if array is None and self._folder.is_from_sizes(value):
            raise UnsupportedError(
                f"its {role} is no formula of the dynamic dims that stagec can follow; "
                "fix them with dims="
            )
        if array is None:
            error = DependsOnDataError(
                f"its {role} depends on data, but it must follow from constants and shapes; "
                "if it is an input of the model, fix it with values="
            )
            error.parameters = frozenset(self._folder.parameters_behind(value))
            raise error
        for size in self._folder.int32_sizes(value):
            reason = f"the {role} of {describe(self.proto)} overflows int32"
            demand_at_least(size, int(DType.int32.lowest), reason)
            demand_at_least(int(DType.int32.highest), size, reason)
        return array


def can_fold_sizes(node: OnnxNode, tensor: Tensor) -> bool:
    """Whether `node.sizes` can give the elements of `tensor`."""
    return not tensor.dtype.is_float and node._folder.fold(traced_value(tensor)) is not None


def standard_op(node: OnnxNode, op_type: str, *inputs: Tensor | None, **attributes: Any) -> Tensor:
    """The result of one of ONNX's standard ops, in the opset of the model of `node`."""
    names = ["" if x is None else f"input{position}" for position, x in enumerate(inputs)]
    given = {name: value for name, value in attributes.items() if value != []}
    proto = onnx.helper.make_node(op_type, names, ["output"], node.name, **given)
    output: Tensor = rounded(as_outputs(node._tracer.apply(proto, list(inputs), False))[0])
    return output


def state_of(node: OnnxNode) -> ModelState:
    return node._tracer.state


def describe(node: onnx.NodeProto) -> str:
    """What errors call a node."""
    return f"the {text_of(node.op_type)} node {node_name(node)!r}"


def demand_at_least(size: Size, least: Size, reason: str) -> None:
    """Raises `ShapeError` unless `size >= least`. For dynamic sizes, each run checks that."""
    rules = Rules()
    rules.at_least(size, least, reason)
    for check in rules.checks:
        emit_all(ops.CheckSizes.of(check))


def _only(elements: Sequence[T], role: str) -> T:
    if len(elements) != 1:
        raise InvalidModelError(f"its {role} must be one number, not {len(elements)}")
    return elements[0]
