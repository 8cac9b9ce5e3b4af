"""Constant folding, and identities that hold exactly: for NaN, infinity and signed zero too."""

from __future__ import annotations

import math

from stagec.compiler.passes.patterns import scalar_of
from stagec.ir import ops
from stagec.ir.graph import Node
from stagec.ir.ops.terms import Emit, Term

#: A fold may make a constant of this many elements out of smaller ones.
_SMALL_CONSTANT = 16
_LARGEST_MULTIPLIED_POWER = 4


def fold(node: Node, emit: Emit) -> Term | None:
    """A simpler equivalent of `node`, if there is one."""
    if len(node.outputs) != 1 or node.op.graphs:
        return None
    constant = _evaluate(node)
    if constant is not None:
        return Term(emit, emit(constant, []))
    operands = [Term(emit, value) for value in node.inputs]
    if not operands:
        return None
    if isinstance(node.op, ops.Elementwise):
        return _fold_arithmetic(node.op.function, *operands) if len(operands) == 2 else None
    return _fold_layout(node, operands[0])


def _evaluate(node: Node) -> ops.Constant | None:
    op, arrays = node.op, []
    for value in node.inputs:
        if not isinstance(value.op, ops.Constant):
            return None
        arrays.append(value.op.evaluate())
    if not (arrays or isinstance(op, ops.DimValue)) or not hasattr(op, "evaluate"):
        return None
    if op.symbolic_sizes or not node.output.type.is_static:
        return None
    if int(node.output.type.size) > max(_SMALL_CONSTANT, sum(array.size for array in arrays)):
        return None
    try:
        return ops.Constant.of(op.evaluate(*arrays))
    except IndexError:  # The run raises it instead, if it reaches this node.
        return None


def _fold_arithmetic(function: str, left: Term, right: Term) -> Term | None:
    if function in ("add", "multiply") and scalar_of(left.value) is not None:
        left, right = right, left
    number = scalar_of(right.value)
    if number is None or right.rank > left.rank:
        return None
    is_float = left.dtype.is_float
    match function:
        case "multiply" | "divide" | "pow" if number == 1:
            return left
        case "add" if number == 0 and (not is_float or math.copysign(1, number) < 0):
            return left
        case "subtract" if number == 0 and math.copysign(1, number) > 0:
            return left
        case "divide" if _has_exact_inverse(number):
            return left * (1 / number)
        case "pow" if number in range(2, _LARGEST_MULTIPLIED_POWER + 1):
            base = left.widen()
            square = base * base
            power = square if number == 2 else square * (base if number == 3 else square)
            return power.cast(left.dtype)
    return None


def _has_exact_inverse(number: float) -> bool:
    """Whether `number` is a power of two whose inverse even a float16 holds as a normal number."""
    significand, _ = math.frexp(number)
    return abs(significand) == 0.5 and 2**-14 <= abs(number) <= 2**14


def _fold_layout(node: Node, x: Term) -> Term | None:
    unchanged = node.output.type == x.value.type
    match node.op, x.value.op:
        case ops.Reshape() | ops.Broadcast() | ops.Cast() | ops.Pad(), _ if unchanged:
            return x
        case ops.Slice(starts, _, steps), _ if unchanged:
            return x if set(starts) <= {0} and set(steps) <= {1} else None
        case ops.Concat(), _ if len(node.inputs) == 1:
            return x
        case ops.Permute(axes), _ if axes == tuple(range(len(axes))):
            return x
        case ops.Permute(axes), ops.Permute(earlier):
            return _source(x).permute(*(earlier[axis] for axis in axes))
        case ops.Reshape(), ops.Reshape():
            return _source(x).apply(node.op)
        case ops.Broadcast(), ops.Broadcast() if not _fixes_a_one(x):
            return _source(x).apply(node.op)
        case ops.Cast(dtype), ops.Cast() if dtype.widened is x.dtype and _source(x).dtype is dtype:
            return _source(x)
    return None


def _fixes_a_one(x: Term) -> bool:
    """Whether a broadcast turns a dim into the number 1, which a later broadcast may stretch."""
    pairs = zip(reversed(x.value.shape), reversed(_source(x).value.shape), strict=False)
    return any(new == 1 and old != 1 for new, old in pairs)


def _source(x: Term) -> Term:
    return Term(x.emit, x.value.operands[0])
