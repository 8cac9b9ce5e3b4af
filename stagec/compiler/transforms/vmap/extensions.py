"""Rules for extension ops."""

from __future__ import annotations

from collections.abc import Sequence

from stagec.compiler.transforms.vmap.batch import Batch
from stagec.compiler.transforms.vmap.operands import Operand, batched, select
from stagec.errors import UnsupportedError
from stagec.ir import ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node, Value
from stagec.ir.types import TensorType


def extension(batch: Batch, op: ops.Extension, *operands: Operand) -> Sequence[Operand]:
    """By the op's own rule, or else through its expansion or its elemental rule."""
    definition = op.definition
    examples = [TensorType(x.term.dtype, x.shape) for x in operands]
    example = Node(op, map(Value, examples), batch.location)
    for check in example.checks:
        batch.make(ops.CheckSizes.of(check))
    if definition.gives("batch"):
        graph = definition.batched(examples, [x.is_batched for x in operands], batch.size)
        whole = [Operand(_only_active(batch, x).term, None) for x in operands]
        return [batched(output.term) for output in batch.inline(graph, whole, batch.active)]
    ways = [way for way in op.using or ("expand", "elemental") if definition.gives(way)]
    for way in ways:
        if way == "expand":
            return batch.inline(definition.expansion(examples), operands, batch.active)
        if way == "elemental":
            terms = [x.aligned(example.outputs[0].type.rank) for x in operands]
            return [
                batched(batch.make(each, *terms)[0].reshape(batch.size, *output.shape))
                for each, output in zip(op.maps_for(example), example.outputs, strict=True)
            ]
    advice = "give the op a method batch, expand or elemental"
    if definition.gives("expand") or definition.gives("elemental"):
        advice = f"give the op a method batch, or apply it without using={list(op.using)}"
    raise UnsupportedError(f"vmap has no rule for {op.family!r}; {advice}", batch.location)


def _only_active(batch: Batch, x: Operand) -> Operand:
    """`x` with an example that counts in place of each that does not, since a rule may fail."""
    if batch.active is None or not x.is_batched:
        return x
    first = batch.active.cast(DType.uint8).apply(ops.ArgExtremum("max", 0))
    return select(batch.active, x, batched(x.term.apply(ops.Gather(0), first)))
