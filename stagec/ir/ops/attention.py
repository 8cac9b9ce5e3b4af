"""Attention as users write it, and the streamed form that the compiler turns it into."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

from stagec.errors import InvalidTypeError, InvalidValueError, ShapeError
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.op import Batching, Category, Composite
from stagec.ir.ops.dots import DOTS
from stagec.ir.ops.elementwise import Elementwise
from stagec.ir.ops.indexing import Indexed, IndexRange
from stagec.ir.ops.linalg import MatMul
from stagec.ir.ops.terms import Term
from stagec.ir.rules import Rules, check_indices, check_lengths, check_rank, float_dtype
from stagec.ir.types import ShapedType, TensorType


class Attention(Composite):
    """`softmax(q @ k.T * scale + mask) @ v`, over `[batch, heads, seq, head_dim]`.

    With `has_mask`, a bool or float mask follows `v`. With `has_length`, the last operand is the
    number of filled keys in each batch row. A `scale` of None stands for `head_dim ** -0.5`, and
    `causal` hides the keys that come after each query.
    """

    mnemonic = "attention"
    category = Category.CONTRACTION
    batching = Batching.CUSTOM
    may_fail = True
    operand_flags: ClassVar = {"has_mask": 3, "has_length": 4}
    scale: float | None = None
    causal: bool = False
    has_mask: bool = False
    has_length: bool = False

    def infer(
        self, rules: Rules, q: TensorType, k: TensorType, v: TensorType, *optional: TensorType
    ) -> TensorType:
        check_lengths(self.has_mask + self.has_length, further_operands=optional)
        for role, operand in (("q", q), ("k", k), ("v", v)):
            check_rank(operand, 4, f"{role} ([batch, heads, seq, head_dim])")
        dtype = float_dtype(q, k, v)
        rules.same_shape(k.shape[:3], v.shape[:3], "k and v differ in batch, heads or length")
        rules.broadcasts_to(k.shape[:1], q.shape[:1], "q and k differ in batch size")
        rules.equal(q.shape[3], k.shape[3], "q and k differ in head size")
        if q.shape[1] != k.shape[1]:
            rules.at_least(k.shape[1], 1, "k has no heads")
            spare = dims.modulo(q.shape[1], k.shape[1])
            rules.equal(spare, 0, "the heads of q are no multiple of the heads of k")
        if self.has_mask:
            mask = optional[0]
            if mask.dtype.is_integer:
                raise InvalidTypeError(
                    f"the mask must be bool or a float, not {mask.dtype}; for a padding mask of "
                    "[batch, keys], write mask[:, None, None, :] != 0"
                )
            scores = (*q.shape[:3], k.shape[2])
            misfit = "the mask does not fit the scores, which are [batch, heads, queries, keys]"
            rules.broadcasts_to(mask.shape, scores, misfit)
        if self.has_length:
            check_indices(optional[-1])
            rules.broadcasts_to(optional[-1].shape, q.shape[:1], "kv_length does not fit the batch")
        return TensorType(dtype, (*q.shape[:3], v.shape[3]))

    def decompose(self, q: Term, k: Term, v: Term, *optional: Term) -> Term:
        op, operands = self.streamed(q, k, v, *optional)
        return q.make(op, *operands).cast(q.dtype)

    def streamed(
        self, q: Term, k: Term, v: Term, *optional: Term
    ) -> tuple[StreamedAttention, list[Term]]:
        """The op that computes this in 32 bits or more, and its operands."""
        wide = q.widen()
        head_dim = q.shape[3]
        scale = wide.like(head_dim).map("rsqrt") if self.scale is None else wide.like(self.scale)
        steps, extras = [ScoreStep.spell("multiply", 0)], [scale]
        if self.has_mask and optional[0].dtype.is_bool:
            steps.append(ScoreStep.spell("where", 1))
            extras += [optional[0], wide.like(-math.inf)]
        elif self.has_mask:
            steps.append(ScoreStep.spell("add", 0))
            extras.append(optional[0].cast(wide.dtype))
        if self.has_length:
            extras.insert(0, optional[-1].reshape(*optional[-1].shape, 1))
        op = StreamedAttention(tuple(steps), self.causal, self.has_length, empty_rows_are_zero=True)
        k, v = (_repeat_heads(x, q.shape[1]).widen() for x in (k, v))
        return op, [wide, k.transpose(), v, *extras]


def _repeat_heads(x: Term, heads: Size) -> Term:
    batch, own_heads, *rest = x.shape
    if own_heads == heads:
        return x
    group = dims.floor_divide(heads, own_heads)
    grouped = x.reshape(batch, own_heads, 1, *rest).broadcast(batch, own_heads, group, *rest)
    return grouped.reshape(batch, heads, *rest)


class ScoreStep:
    """An elementwise function applied to the scores, spelled "where:1" if they are operand 1."""

    def __init__(self, spelling: str) -> None:
        function, _, position = spelling.partition(":")
        if position not in ("0", "1", "2"):
            raise InvalidValueError(f"{spelling!r} is no step of the form 'function:position'")
        self.op, self.position = Elementwise(function), int(position)

    @staticmethod
    def spell(function: str, position: int) -> str:
        return f"{function}:{position}"


class StreamedAttention(Indexed):
    """`softmax(steps(q @ keys)) @ v`, computed a block of keys at a time.

    `steps` are elementwise functions of the scores, such as "multiply:0". The operands are `q`, the
    transposed `keys` and `v`, then with `has_length` the number of filled keys (shaped like the
    leading axes), then the other operands of each step in turn. `causal` is that of `Attention`.
    With `empty_rows_are_zero`, a query that sees no key gives zeros and not NaN.
    """

    mnemonic = "streamed_attention"
    category = Category.CONTRACTION
    batching = Batching.NONE
    is_internal = True
    steps: tuple[str, ...]
    causal: bool
    has_length: bool
    empty_rows_are_zero: bool

    def infer(
        self, rules: Rules, q: TensorType, keys: TensorType, v: TensorType, *rest: TensorType
    ) -> TensorType:
        if float_dtype(q, keys, v).is_half:
            raise InvalidTypeError("16-bit operands must be widened first")
        scores = MatMul().infer(rules, q, keys)
        extras = list(rest[self.has_length :])
        for step in map(ScoreStep, self.steps):
            others = step.op.facts.arity - 1
            operands, extras = extras[:others], extras[others:]
            operands.insert(step.position, scores)
            adjusted = step.op.infer(rules, *operands)
            rules.same_shape(adjusted.shape, scores.shape, "a step changes the scores' shape")
            float_dtype(adjusted, scores)
        if extras or len(rest) < self.has_length:
            raise ShapeError("the operands do not match the steps")
        if self.has_length:
            check_indices(rest[0])
            rules.broadcasts_to(rest[0].shape, scores.shape[:-2], "the lengths do not fit")
        return MatMul().infer(rules, scores, v)

    def index_ranges(self, *operands: ShapedType) -> Sequence[IndexRange]:
        return [IndexRange(3, operands[1].shape[-1], 0, is_length=True)] if self.has_length else []


class DotAttention(StreamedAttention):
    """A `StreamedAttention` whose products may use the `instruction`, one of `DOTS` for bfloat16.

    Its queries, keys and values are float32, and may be rounded to bfloat16. So may the weights of
    the values, after they have been summed.
    """

    mnemonic = "dot_attention"
    instruction: str

    def infer(
        self, rules: Rules, q: TensorType, keys: TensorType, v: TensorType, *rest: TensorType
    ) -> TensorType:
        if self.instruction not in DOTS or DOTS[self.instruction].left is not DType.bfloat16:
            raise InvalidValueError(f"{self.instruction!r} is no instruction for bfloat16")
        if q.dtype is not DType.float32:
            raise InvalidTypeError(f"it is defined for float32, not {q.dtype}")
        return super().infer(rules, q, keys, v, *rest)
