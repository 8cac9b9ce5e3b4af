"""Ops that are defined outside stagec. A family id and a payload name each one."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any, Self

from stagec.errors import InvalidValueError, ShapeError
from stagec.ir import families
from stagec.ir.caching import computed_once
from stagec.ir.dtypes import DType
from stagec.ir.families import Definition, Way
from stagec.ir.graph import Node
from stagec.ir.op import Batching, Op, Pointwise
from stagec.ir.rules import Rules
from stagec.ir.types import TensorType


class Foreign(Op):
    """An op whose meaning is the code of its family."""

    holds_data = True
    family: str
    payload: str

    @classmethod
    def of(cls, definition: Definition, **attributes: Any) -> Self:
        op = cls(family=definition.family, payload=definition.payload, **attributes)
        op.__dict__["definition"] = definition
        return op

    @computed_once
    def definition(self) -> Definition:
        return families.define(self.family, self.payload)

    @computed_once
    def key(self) -> str:
        parts = ascii([*self.attributes.values()])
        return f"{self.name}({hashlib.sha256(parts.encode()).hexdigest()})"

    @property
    def identity(self) -> tuple[str, type, str | None]:
        """The `key`, with the op's class and the digest of its code, as both may be redefined."""
        return self.key, type(self.definition.op), self.definition.digest

    def replace(self, **attributes: Any) -> Self:
        op = super().replace(**attributes)
        if (op.family, op.payload) == (self.family, self.payload):
            op.__dict__["definition"] = self.definition
        return op


class Extension(Foreign):
    """One use of an extension op, which is named by its `family` id and its JSON `payload`.

    It runs in the first way of `using` that it has for the target. An empty `using` allows every
    way, except the host's on a GPU.
    """

    mnemonic = "extension"
    batching = Batching.CUSTOM
    may_fail = True
    using: tuple[Way, ...] = ()

    def infer(self, rules: Rules, *operands: TensorType) -> Sequence[TensorType]:
        return self.definition.infer(rules, operands)

    @property
    def runs_on_host(self) -> bool:
        return self.using == ("host_reference",)

    def maps_for(self, node: Node) -> list[ExtensionMap]:
        """An op for each output of a node of this op, which computes it by the elemental rule."""
        try:
            if not node.inputs:
                raise ShapeError("it has no inputs")
            shape = Rules().broadcast(*(value.shape for value in node.inputs))
            for output in node.outputs:
                Rules().same_shape(output.shape, shape, f"{output.type} is inferred")
        except ShapeError as error:
            raise ShapeError(
                f"{self.family!r} has an elemental rule, so each output must have the shape that "
                f"its inputs broadcast to, but {error.message}"
            ) from None
        dtypes = tuple(output.dtype for output in node.outputs)
        return [
            ExtensionMap.of(self.definition, dtypes=dtypes, output=i) for i in range(len(dtypes))
        ]


class ExtensionMap(Foreign, Pointwise):
    """Output number `output` of an extension op's elemental rule, which gives values of `dtypes`.

    `family` and `payload` are those of `Extension`. The operands broadcast together.
    """

    mnemonic = "extension_map"
    is_internal = True
    dtypes: tuple[DType, ...]
    output: int

    @property
    def cost(self) -> int:
        return int(self.definition.op.elemental_cost)

    def infer(self, rules: Rules, first: TensorType, *others: TensorType) -> TensorType:
        if not self.definition.gives("elemental"):
            raise InvalidValueError(f"{self.family!r} has no elemental rule")
        if not 0 <= self.output < len(self.dtypes):
            raise InvalidValueError(f"{self.family!r} has no output {self.output}")
        shape = rules.broadcast(first.shape, *(other.shape for other in others))
        return TensorType(self.dtypes[self.output], shape)
