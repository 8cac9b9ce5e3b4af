"""The nodes, values and outputs that a store holds. Only a store changes them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from stagec.errors import Location
from stagec.graph.opcodes import OpCode
from stagec.ir.op import Op
from stagec.ir.ops import SNAPSHOT_PREFIX, Constant, Weight
from stagec.ir.types import BufferType, ShapedType

if TYPE_CHECKING:
    from stagec.graph.core.store import Store


class NodeRecord:
    """An operator, or an input if `op` is None. The graphs in `op` are keys of `Program.bodies`."""

    __slots__ = (
        "code", "input_types", "inputs", "location", "name", "next", "op", "outputs", "previous",
        "rank", "store",
    )  # fmt: skip

    def __init__(self, store: Store, name: str, op: Op | None, location: Location | None) -> None:
        self.store, self.name, self.op, self.location = store, name, op, location
        self.code = OpCode.Input if op is None else OpCode(op.name)
        #: What each port reads. None is an optional operand that was left out.
        self.inputs: tuple[ValueRecord | None, ...] = ()
        #: The type that each port was made for. A run checks a value whose dims are others.
        self.input_types: tuple[ShapedType | None, ...] = ()
        self.outputs: tuple[ValueRecord, ...] = ()
        #: Grows along the execution order, with gaps. Inputs have -1.
        self.rank = -1
        self.previous = self.next = self

    @property
    def is_live(self) -> bool:
        return self.store.nodes.get(self.name) is self and self.store.is_live

    @property
    def is_read(self) -> bool:
        return any(value.is_read for value in self.outputs)

    def reads(self) -> Iterator[tuple[int, ValueRecord]]:
        """Each port that reads a value, with that value."""
        return ((port, value) for port, value in enumerate(self.inputs) if value is not None)

    def buffers(self) -> list[ValueRecord]:
        """The state buffers that this node reads or writes."""
        return [value for _, value in self.reads() if value.is_buffer]

    def writes(self, buffer: ValueRecord) -> bool:
        return self.op is not None and any(
            self.inputs[port] is buffer for port in self.op.written_operands
        )


class ValueRecord:
    """Output `port` of `node`; or, with no node, the constant or weight that `source` makes."""

    __slots__ = ("epoch", "name", "node", "port", "returns", "source", "store", "type", "uses")

    def __init__(
        self,
        store: Store,
        name: str,
        type: ShapedType,
        node: NodeRecord | None = None,
        port: int = 0,
        source: Constant | Weight | None = None,
    ) -> None:
        self.store, self.name, self.type = store, name, type
        self.node, self.port, self.source = node, port, source
        #: The ports that read this value, as a set.
        self.uses: dict[tuple[NodeRecord, int], None] = {}
        #: How many of the graph's outputs return it.
        self.returns = 0
        #: Grows whenever the views of this value end, though the value stays.
        self.epoch = 0

    @property
    def is_live(self) -> bool:
        if self.node is None:
            return self.store.constants.get(self.name) is self and self.store.is_live
        return self.node.is_live and self in self.node.outputs[self.port : self.port + 1]

    @property
    def is_read(self) -> bool:
        return bool(self.uses or self.returns)

    @property
    def is_buffer(self) -> bool:
        return isinstance(self.type, BufferType)

    @property
    def is_input(self) -> bool:
        return self.node is not None and self.node.op is None

    @property
    def is_named_weight(self) -> bool:
        source = self.source
        return isinstance(source, Weight) and not source.weight_name.startswith(SNAPSHOT_PREFIX)

    def ordered_uses(self) -> list[tuple[NodeRecord, int]]:
        """The ports that read this value, in execution order."""
        return sorted(self.uses, key=lambda use: (use[0].rank, use[1]))


class Output(NamedTuple):
    """One of a graph's outputs. Its `type` stays, whichever value it comes to return."""

    name: str
    value: ValueRecord
    type: ShapedType


class CacheLayer(NamedTuple):
    """The parts of a graph that a layer of a KV cache depends on, which edits must leave."""

    name: str
    attention: NodeRecord | None
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
