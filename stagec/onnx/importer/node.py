"""A node of a model, as its converter sees it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import onnx

from stagec import functional as F
from stagec.errors import UnsupportedError
from stagec.frontend.functions import views
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import read_size
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import Array, DType
from stagec.ir.types import TensorType
from stagec.onnx.importer import questions, size_arithmetic
from stagec.onnx.importer.cases import Site, current_case
from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.importer.folding import MOST_ELEMENTS, ConstantFolder, traced_value
from stagec.onnx.importer.partial_folding import partly_folded
from stagec.onnx.importer.precision import as_outputs, rounded
from stagec.onnx.importer.questions import demand_at_least
from stagec.onnx.importer.schemas import Opsets, defaults_of, domain_of, dtype_of
from stagec.onnx.importer.state import ModelState
from stagec.onnx.protos import node_name, text_of

T = TypeVar("T")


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
        self._questions = Counter[str]()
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

    @dims.by_form
    def sizes(self, tensor: Tensor, role: str) -> list[Size]:
        """Gives the elements of an integer tensor as a flat list of ints and dims.

        An element that does not follow from constants and shapes is read when the model runs. If
        it is negative then, the run raises `ShapeError`.
        """
        return [size_of(self, element, role) for element in elements_of(self, tensor, role)]

    def size(self, tensor: Tensor, role: str) -> Size:
        """Like `sizes`, but gives the only element of the tensor."""
        return _only(self.sizes(tensor, role), role)

    @dims.by_form
    def numbers(self, tensor: Tensor, role: str) -> list[Any]:
        """Gives the elements of a tensor as a flat list of Python numbers.

        If they do not follow from constants and fixed sizes, the model is compiled for each value
        that they have in a run. So this suits axes, and `sizes` suits lengths.
        """
        array = self._folded(tensor, role)
        if array is not None and array.dtype == object:
            is_formula = not tensor.dtype.is_float and not size_arithmetic.is_late(array)
            if is_formula:
                return [fixed_size(self, size, role) for size in array.flat]
        if array is None or array.dtype == object:
            array = questions.answer(tensor, self._site(role), self._subject(role))
        return list((array.astype(float) if tensor.dtype.is_float else array).ravel().tolist())

    def number(self, tensor: Tensor, role: str) -> Any:
        """Like `numbers`, but gives the only element of the tensor."""
        return _only(self.numbers(tensor, role), role)

    @dims.by_form
    def usual_truth(self, condition: Tensor, role: str) -> bool:
        """Gives the value that a condition has in the case that the model is compiled for.

        Before any run, that is the value which it has for large sizes, or true if it is data. A run
        in which it has the other value makes the model compile again.
        """
        return truth_of(self, condition, role)

    def _folded(self, tensor: Tensor, role: str) -> Array | None:
        value = traced_value(tensor)
        array = self._folder.fold(value)
        for size in self._folder.int32_sizes(value):
            reason = f"{self._subject(role)} overflows int32"
            demand_at_least(size, int(DType.int32.lowest), reason)
            demand_at_least(int(DType.int32.highest), size, reason)
        return array

    def _subject(self, role: str) -> str:
        return f"the {role} of {describe(self.proto)}"

    def _site(self, role: str) -> Site:
        self._questions[role] += 1
        return current_case().site(role, self._questions[role])


def elements_of(node: OnnxNode, tensor: Tensor, role: str) -> list[Size | Tensor]:
    """The elements of an integer tensor. Each is a size, or an int64 scalar if it is data."""
    if not tensor.dtype.is_integer:
        raise InvalidModelError(f"its {role} must hold integers, not {tensor.dtype}")
    if (array := node._folded(tensor, role)) is not None:
        return list(array.ravel().tolist())
    count = fixed_size(node, tensor.size, f"length of the {role}")
    if count > MOST_ELEMENTS:
        raise UnsupportedError(f"its {role} has {count} elements, and {MOST_ELEMENTS} is the limit")
    return partly_folded(node._folder, views.reshaped(tensor, [count]))


def size_of(node: OnnxNode, element: Size | Tensor, role: str) -> Size:
    """One of `elements_of` as a size. Data must not be negative."""
    if isinstance(element, Tensor):
        return read_size(element, f"{node._subject(role)} is negative")
    return element


def fixed_size(node: OnnxNode, size: Size, role: str) -> int:
    """The value of a size in the case that the model is compiled for."""
    if isinstance(size, int):
        return size
    if dims.is_late(size):
        return int(questions.answer(F.asarray(size), node._site(role), node._subject(role)))
    return questions.value_of(size, node._subject(role))


def truth_of(
    node: OnnxNode,
    condition: Tensor,
    role: str,
    usual: bool | None = None,
    may_guess: bool = True,
    why: str = "",
) -> bool:
    """`node.usual_truth`, where the value before any run may be given as `usual`, or be unknown.

    `why` is added to the error of a run in which the condition has the other value.
    """
    array, site, subject = node._folded(condition, role), node._site(role), node._subject(role)
    formula = None if array is None else _only(array.ravel().tolist(), role)
    if isinstance(formula, int):
        return bool(formula)
    return questions.truth(condition, formula, site, subject, usual, may_guess, why)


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


def declared_rank(node: OnnxNode, attribute: str, position: int) -> int:
    """The rank that a graph declares for one of its inputs, or 0."""
    inputs = node._attributes[attribute].g.input
    return len(inputs[position].type.tensor_type.shape.dim) if position < len(inputs) else 0


def declared_outputs(node: OnnxNode, attribute: str, count: int) -> list[TensorType]:
    """The types that a graph declares for its last outputs, with 0 for each dynamic size."""
    types = (entry.type.tensor_type for entry in node._attributes[attribute].g.output[-count:])
    return [
        TensorType(dtype_of(x.elem_type), [max(dim.dim_value, 0) for dim in x.shape.dim])
        for x in types
    ]


def state_of(node: OnnxNode) -> ModelState:
    return node._tracer.state


def describe(node: onnx.NodeProto) -> str:
    """What errors call a node."""
    return f"the {text_of(node.op_type)} node {node_name(node)!r}"


def _only(elements: Sequence[T], role: str) -> T:
    if len(elements) != 1:
        raise InvalidModelError(f"its {role} must be one number, not {len(elements)}")
    return elements[0]
