"""What the compiler is given for an `ExtensionOp`."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from typing import Any

from stagec.errors import InvalidTypeError, InvalidValueError, user_location
from stagec.extension import identity, inference
from stagec.extension.identity import digest_of, op_state
from stagec.ir import families, payloads
from stagec.ir.dims import Size
from stagec.ir.families import WAYS, blaming
from stagec.ir.graph import Graph
from stagec.ir.rules import Rules
from stagec.ir.types import ShapedType, TensorType
from stagec.runtime.arrays.host import is_array


class OpDefinition:
    """The `Definition` of an op as it is now. Making it checks what the class declares."""

    def __init__(self, op: Any) -> None:
        if not isinstance(getattr(op, "family_id", None), str):
            raise InvalidTypeError(
                f"{type(op).__name__} needs a family_id, a str such as 'package.op.v1'"
            )
        self.family: str = op.family_id
        families.check_id(self.family)
        identity.claim(self.family, type(op))
        self.payload = payloads.encode(op, self.family)
        self.op = payloads.decode(type(op), self.family, self.payload)
        for name, least in (("input_count", 0), ("output_count", 1), ("elemental_cost", 0)):
            count = getattr(self.op, name, None)
            if type(count) is not int or count < least:
                raise InvalidTypeError(
                    f"{name} of {self.family!r} must be an int from {least} up, not {count!r}"
                )
        if not any(map(self.gives, WAYS)):
            raise InvalidTypeError(
                f"{self.family!r} has no way to run; give it one of {', '.join(WAYS)}"
            )
        self._state, self._location = op_state(self.op), user_location()
        self.digest = digest_of(self._state)

    @property
    def reads_containers(self) -> bool:
        """Whether the op's code reads outer data that can change in place."""
        found = self._state.key.found if self._state else ()
        return any(path and _is_container(value) for path, value in found)

    def present_digest(self) -> str:
        identity.claim(self.family, type(self.op))
        now = op_state(self.op)
        if now and self._state and (path := now.key.replaced_since(self._state.key)) is not None:
            raise InvalidValueError(
                f"the code of {self.family!r} reads {path.lstrip('.') or 'a value'}, which has "
                "changed since the op was applied; make it a field of the op, or apply it again",
                self._location,
            )
        return digest_of(now) or secrets.token_hex(32)

    def gives(self, method: str) -> bool:
        return callable(getattr(self.op, method, None))

    def infer(self, rules: Rules, operands: Sequence[ShapedType]) -> list[TensorType]:
        return inference.infer(self.op, self.family, rules, operands)

    def expansion(self, operands: Sequence[ShapedType]) -> Graph:
        results = self.infer(Rules(), operands)
        with blaming(self.family, "expand"):
            return inference.trace(self.op.expand, operands, results)

    def batched(self, examples: Sequence[ShapedType], mapped: Sequence[bool], size: Size) -> Graph:
        def stacked(example: ShapedType) -> TensorType:
            return TensorType(example.dtype, (size, *example.shape))

        pairs = zip(examples, mapped, strict=True)
        operands = [stacked(example) if is_mapped else example for example, is_mapped in pairs]
        results = [*map(stacked, self.infer(Rules(), examples))]
        with blaming(self.family, "batch"):
            return inference.trace(lambda *xs: self.op.batch([*xs], [*mapped]), operands, results)


def _is_container(value: object) -> bool:
    """An empty set does not count, since the `__repr__` of each dataclass holds one."""
    return isinstance(value, list | dict) or is_array(value) or bool(type(value) is set and value)
