"""What all the graphs and functions of a model share while it is traced."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from stagec import functional as F
from stagec.errors import Location
from stagec.frontend.tensor import Tensor, traced
from stagec.frontend.tracing.capture import Scope
from stagec.graph.core.names import free_name
from stagec.ir import ops
from stagec.ir.dtypes import Array, DType
from stagec.ir.graph import Node, Value
from stagec.onnx.importer.files import ModelSource, StoredTensor
from stagec.onnx.importer.folding import ConstantFolder, active_scope, traced_value
from stagec.onnx.importer.keys import RandomKeys
from stagec.onnx.importer.packed import Packed
from stagec.onnx.importer.precision import Unrounded
from stagec.onnx.importer.quantized import Quantized
from stagec.onnx.importer.schemas import local_functions
from stagec.onnx.protos import node_name, text_of

#: A stored tensor of up to this many elements is a constant in the code. A larger one is a weight.
_MOST_FLOATS, _MOST_OTHERS = 8, 128


class Literal:
    """A constant or a weight. Each graph that reads it gets a node of its own, to fold or pack."""

    def __init__(self, name: str, op: ops.Constant | ops.Weight) -> None:
        self.name, self.op = name, op


#: What a name stands for. A list or a `Packed` is a sequence, and None an input that is left out.
Entry: TypeAlias = Tensor | Literal | Unrounded[Any] | list[Tensor] | Packed | None


class ModelState:
    """The weights, the constants and the names of nodes that one trace of a model has found."""

    def __init__(self, source: ModelSource) -> None:
        self.functions = local_functions(source.model)
        self.folder, self.keys = ConstantFolder(), RandomKeys()
        #: The data of each weight, by name.
        self.weights: dict[str, StoredTensor] = {}
        #: The zero points among them that are one number throughout, and so are not read.
        self.folded_weights: dict[str, int] = {}
        #: What each result of `DequantizeLinear` was made from.
        self.dequantized: dict[Value, Quantized] = {}
        #: The floats that integer products have given in place of products of such results.
        self.integer_products: set[Value] = set()
        self._source = source
        #: By the `id` of each `TensorProto`. The entry holds the proto, so its id is not reused.
        self._literals: dict[int, tuple[Any, Literal]] = {}
        self._tensors: dict[tuple[Literal, Scope], Tensor] = {}
        #: The name of a node, by the `id` of its location.
        self._names: dict[int, tuple[Location, str]] = {}
        self._is_naming = True

    def literal(self, proto: Any, name: str | None = None) -> Literal:
        """An initializer, or the tensor in an attribute. Each is checked and named once."""
        if id(proto) not in self._literals:
            name = text_of(proto.name) if name is None else name
            op = self._constant_or_weight(StoredTensor(proto, name, self._source))
            self._literals[id(proto)] = proto, Literal(name, op)
        return self._literals[id(proto)][1]

    def _constant_or_weight(self, data: StoredTensor) -> ops.Constant | ops.Weight:
        if int(data.type.size) <= (_MOST_FLOATS if data.dtype.is_float else _MOST_OTHERS):
            return ops.Constant.of(data.read())
        name = free_name(data.name.lstrip(ops.SNAPSHOT_PREFIX[0]) or "weight", self.weights)
        self.weights[name] = data
        return ops.Weight(name, data.type, False)

    def stored_elements(self, value: Value) -> Array | None:
        """The elements that the model gives `value`, if that is one of its weights."""
        name = value.op.weight_name if isinstance(value.op, ops.Weight) else ""
        return self.weights[name].read() if name in self.weights else None

    def tensor(self, entry: Entry) -> Any:
        """An entry as an operand. A `Literal` gets a node in the graph that is being traced."""
        if isinstance(entry, Unrounded):
            return Unrounded(self.tensor(entry.wide))
        if not isinstance(entry, Literal):
            return entry
        scope = active_scope()
        if (entry, scope) not in self._tensors:
            node = scope.graph.add(
                entry.op, (), self._named(Location(self._source.label, 0), entry.name)
            )
            self._tensors[entry, scope] = traced(node.output, scope)
        return self._tensors[entry, scope]

    def entry(self, result: Tensor | Unrounded[Tensor] | list[Tensor] | Packed, name: str) -> Entry:
        """A node's output. Arithmetic on shapes and on single numbers is replaced by its result."""
        if isinstance(result, Unrounded):
            return Unrounded(self.entry(result.wide, name))
        if isinstance(result, list | Packed):
            return result
        value = traced_value(result)
        if isinstance(value.op, ops.Constant | ops.Weight):
            return Literal(name, value.op)
        array = self.folder.fold(value)
        # An int32 that may overflow has to wrap around, which its ops do and a size does not.
        if array is None or self.folder.int32_sizes(value):
            return result
        if array.dtype != object and (array.size == 1 or not result.dtype.is_float):
            return Literal(name, ops.Constant.of(array))
        if array.size == 1 and result.dtype is DType.int64:
            return F.reshape(F.asarray(array.item()), array.shape)
        return result

    @contextmanager
    def naming_nodes(self, proto: Any, position: int) -> Iterator[None]:
        """The nodes that are traced inside get the location of `proto`, and the last its name."""
        nodes = active_scope().graph.nodes
        start = len(nodes)
        yield
        made = [node for node in nodes[start:] if id(node.location) not in self._names]
        if made and self._is_naming:
            place = Location(f"{self._source.label}/{node_name(proto)}", position + 1)
            for node in made:
                node.location = place
            if proto.name:
                made[-1].location = self._named(place, text_of(proto.name))

    @contextmanager
    def without_naming(self) -> Iterator[None]:
        """Turns naming off for ONNX's own function bodies, which count as part of their caller."""
        before, self._is_naming = self._is_naming, False
        try:
            yield
        finally:
            self._is_naming = before

    def _named(self, place: Location, name: str) -> Location:
        """A copy of `place` that stands for a name. Passes keep locations, and so names."""
        own = Location(*place)
        self._names[id(own)] = own, name
        return own

    def name_of(self, node: Node) -> str | None:
        return self._names.get(id(node.location), (None, None))[1]
