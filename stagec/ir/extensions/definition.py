"""One extension op, as the compiler sees it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, get_args

if TYPE_CHECKING:
    from stagec.ir.dims import Size
    from stagec.ir.graph import Graph
    from stagec.ir.rules import Rules
    from stagec.ir.types import ShapedType, TensorType

#: A way to run an op, which is named after the method that gives it.
Way: TypeAlias = Literal["elemental", "cpu_kernel", "gpu_kernel", "expand", "host_reference"]
#: All of them, the preferred ones first.
WAYS: tuple[Way, ...] = get_args(Way)


class Definition(Protocol):
    """An op's identity and rules. `stagec.extension` implements it, since that takes tracing."""

    family: str
    payload: str
    #: The author's object, rebuilt from the payload, so that nothing else can reach a result.
    op: Any
    #: The digest of the op's code when it was applied, if that can be told.
    digest: str | None

    def present_digest(self) -> str:
        """The digest of the code that compiling would run now. Random if it cannot be told.

        It raises if that code would no longer do what it would have when the op was applied.
        """

    def gives(self, method: str) -> bool:
        """Whether the op has this optional method."""

    def infer(self, rules: Rules, operands: Sequence[ShapedType]) -> list[TensorType]:
        """The types of the outputs."""

    def expansion(self, operands: Sequence[ShapedType]) -> Graph:
        """The op as a graph of other ops, with the inferred types."""

    def batched(self, examples: Sequence[ShapedType], mapped: Sequence[bool], size: Size) -> Graph:
        """The op for `size` examples, which lie along axis 0 of the `mapped` operands."""
