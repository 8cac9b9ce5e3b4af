"""`OpCode` and `NodeKind`, which say what a node of a `ModelGraph` computes."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING

from stagec.ir import ops

#: The elementwise functions whose op code is not simply their name in CamelCase.
_SPELLINGS = {
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "floor_divide": "FloorDiv",
    "remainder": "Mod",
    "maximum": "Max",
    "minimum": "Min",
    "negative": "Neg",
    "logaddexp": "LogAddExp",
    "copysign": "CopySign",
    "nextafter": "NextAfter",
    "bitwise_invert": "BitwiseNot",
    "bitwise_left_shift": "ShiftLeft",
    "bitwise_right_shift": "ShiftRight",
    "isnan": "IsNaN",
    "isinf": "IsInf",
    "isfinite": "IsFinite",
    "signbit": "SignBit",
}


class NodeKind(enum.Enum):
    """Whether a node is one of the graph's inputs, or computes."""

    #: An input of the graph.
    Input = "input"
    #: Any other node.
    Operator = "operator"


def _operators() -> dict[str, str]:
    """The name and the value of the op code of each op."""
    members = {
        _SPELLINGS.get(function, function.title().replace("_", "")): function
        for function in ops.FUNCTIONS
    }
    for mnemonic, cls in ops.CLASSES.items():
        # In a `ModelGraph`, constants and weights are values and not nodes.
        if cls not in (ops.Elementwise, ops.Constant, ops.Weight):
            members[cls.__name__] = mnemonic
    return members


class _OpCodeType(enum.EnumType):
    if TYPE_CHECKING:  # A type checker cannot see the members that are derived from the ops.

        def __getattr__(cls, name: str) -> OpCode: ...


class OpCode(enum.Enum, metaclass=_OpCodeType):
    """A node's operator. A member's value is the op's name in the `stage` dialect.

    Each op of the dialect has a member that is named after its class, such as `MatMul`, `Relu` or
    `LayerNorm`, and so has each elementwise function, such as `Add`, `Mul` or `Exp`. `Input` is the
    code of a graph's inputs. `Transpose` is another spelling of `Permute`, and `Conv` of `Conv2d`.

    Some ops, such as `Kernel` and `StreamedAttention`, are made only by the compiler's passes, and
    `add_node` does not build them.
    """

    Input = "input"
    vars().update(_operators())
    Transpose = "permute"
    Conv = "conv2d"

    def __repr__(self) -> str:
        return f"OpCode.{self.name}"
