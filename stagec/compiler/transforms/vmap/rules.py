"""Finds the batching rule of an op, and holds those that need no indices or control flow.

Most ops state a kind of `Batching` in their class, and one rule serves each kind. An op whose
operands are all shared needs no rule: it runs once, as it is. No rule repeats a shared weight.
"""

from __future__ import annotations

from collections.abc import Sequence

from stagec.compiler.transforms.vmap import control, indexing
from stagec.compiler.transforms.vmap.batch import Batch, Operand, Rule, batched, move_axis, select
from stagec.errors import UnsupportedError
from stagec.ir import ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import Batching, Composite, Op
from stagec.ir.ops.terms import Term


def elementwise(batch: Batch, op: Op, *operands: Operand) -> Term:
    rank = max(x.rank for x in operands)
    (output,) = batch.make(op, *(x.aligned(rank) for x in operands))
    return output


def on_last_axes(batch: Batch, op: Op, x: Operand, *others: Operand) -> Term:
    """For an op that counts its axes from the end, and whose other operands broadcast to `x`."""
    return x.stacked(batch.size).apply(op, *(other.aligned(x.rank) for other in others))


def on_named_axes(batch: Batch, op: Op, *operands: Operand) -> Term:
    if isinstance(op, Composite) and len({x.rank for x in operands}) > 1:
        return decomposed(batch, op, *operands)  # Only the op knows how their axes pair up.
    moved = op.map_axes(lambda axis: axis + 1 if axis >= 0 else axis)
    (output,) = batch.make(moved, *(x.stacked(batch.size) for x in operands))
    return output


def decomposed(batch: Batch, op: Composite, *operands: Operand) -> Term:
    """Batches the ops that define a composite."""
    definition = Graph(op.name, [x.example_type for x in operands])
    terms = map(batch.building(definition).term, definition.parameters)
    definition.results = (op.decompose(*terms).value,)
    (output,) = batch.inline(definition, operands, batch.active)
    return output.stacked(batch.size)


def on_images(batch: Batch, op: Composite, x: Operand, *filters: Operand) -> Term:
    """The examples become more images, unless each has its own filters."""
    if any(operand.is_batched for operand in filters):
        return decomposed(batch, op, x, *filters)
    images = _merged(batch, x, x.shape[0], x.rank)
    return _split(batch, images.apply(op, *(operand.term for operand in filters)), x.shape[0])


def reshape(batch: Batch, op: ops.Reshape, x: Operand) -> Term:
    return x.term.reshape(batch.size, *op.shape)


def permute(batch: Batch, op: ops.Permute, x: Operand) -> Term:
    return x.term.permute(0, *(axis + 1 for axis in op.axes))


def broadcast(batch: Batch, op: ops.Broadcast, x: Operand) -> Term:
    return x.aligned(len(op.shape)).broadcast(batch.size, *op.shape)


def slice_(batch: Batch, op: ops.Slice, x: Operand) -> Term:
    return x.term.apply(ops.Slice((0, *op.starts), (batch.size, *op.shape), (1, *op.steps)))


def pad(batch: Batch, op: ops.Pad, x: Operand, fill: Operand) -> Term:
    """`Pad` takes one scalar, so a fill for each example is put in afterwards."""
    wider, whole = ops.Pad((0, *op.before), (0, *op.after)), x.stacked(batch.size)
    if not fill.is_batched:
        return whole.apply(wider, fill.term)
    true = whole.make(ops.Constant.scalar(True, DType.bool))
    inside = true.broadcast(*x.shape).apply(op, true.like(False))
    return whole.apply(wider, whole.like(0)).where(inside, fill.aligned(x.rank))


def matmul(batch: Batch, op: ops.MatMul, left: Operand, right: Operand) -> Term:
    """A shared matrix times each example's column is transposed, so the examples become rows."""
    rank = max(left.rank, right.rank)
    if not left.is_batched and right.shape[-1] == 1:
        rows = right.aligned(rank).transpose()
        return rows.apply(op, left.term.transpose()).transpose()
    return left.aligned(rank).apply(op, right.aligned(rank))


def attention(
    batch: Batch, op: ops.Attention, q: Operand, k: Operand, v: Operand, *optional: Operand
) -> Term:
    """The examples become more batch rows of one attention."""
    rows = q.shape[0]

    def merged(x: Operand, rank: int) -> Term:
        return x.term if _fits_all_rows(x, rank) else _merged(batch, x, rows, rank)

    if _fits_all_rows(k, 4) and _fits_all_rows(v, 4):
        operands = [k.term, v.term]
    else:
        operands = [_merged(batch, x, rows, 4) for x in (k, v)]
    if op.has_mask:
        operands.append(merged(optional[0], 4))
    if op.has_length:
        operands.append(merged(batch.masked_indices(optional[-1]), 1))
    return _split(batch, _merged(batch, q, rows, 4).apply(op, *operands), rows)


def recurrence(batch: Batch, op: ops.Recurrence, *operands: Operand) -> Term:
    """The examples become more batch rows, unless each has its own weights."""
    given = op.named(operands)
    weights = given.weights, given.matrices, given.biases, given.peepholes, given.projection
    if any(x is not None and x.is_batched for x in weights):
        return decomposed(batch, op, *operands)
    rows = given.x.shape[1]

    def merged(role: str, x: Operand) -> Term:
        if role == "lengths":
            return _merged(batch, x, rows, 1)
        if role not in ("x", "hidden", "memory"):
            return x.term
        examples = move_axis(x.stacked(batch.size), 0, 1)
        return examples.reshape(x.shape[0], batch.size * rows, x.shape[2])

    (joined,) = batch.make(op, *(merged(role, x) for role, x in given._asdict().items() if x))
    return move_axis(joined.reshape(joined.shape[0], batch.size, rows, *joined.shape[2:]), 1, 0)


def _fits_all_rows(x: Operand, rank: int) -> bool:
    """Whether `x` is shared, and broadcasts along the first of `rank` axes."""
    return not x.is_batched and (x.rank < rank or x.shape[0] == 1)


def _merged(batch: Batch, x: Operand, rows: Size, rank: int) -> Term:
    """`x` with `rank` axes, the first of which holds `rows` rows for each example in turn."""
    _, *rest = (1,) * (rank - x.rank) + x.shape
    every_row = x.aligned(rank).broadcast(batch.size, rows, *rest)
    return every_row.reshape(batch.size * rows, *rest)


def _split(batch: Batch, merged: Term, rows: Size) -> Term:
    return merged.reshape(batch.size, rows, *merged.shape[1:])


def extension(batch: Batch, op: ops.Extension, *operands: Operand) -> Sequence[Operand]:
    """Uses the op's own `batch` method, or else its expansion or its elemental rule."""
    definition = op.definition
    examples = [x.example_type for x in operands]
    example = Node(op, map(Value, examples), batch.location)
    for check in example.checks:
        batch.make(ops.CheckSizes.of(check))
    if definition.gives("batch"):
        graph = definition.batched(examples, [x.is_batched for x in operands], batch.size)
        graph = batch.opened(graph, ())
        whole = [Operand(_only_active(batch, x).term, None) for x in operands]
        return [batched(output.term) for output in batch.inline(graph, whole, batch.active)]
    ways = [way for way in op.using or ("expand", "elemental") if definition.gives(way)]
    for way in ways:
        if way == "expand":
            expansion = batch.opened(definition.expansion(examples), ())
            return batch.inline(expansion, operands, batch.active)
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
    """`x` with each inactive example replaced by an active one, on which the op cannot fail."""
    if batch.active is None or not x.is_batched:
        return x
    first = batch.active.cast(DType.uint8).apply(ops.ArgExtremum("max", 0))
    return select(batch.active, x, batched(x.term.apply(ops.Gather(0), first)))


_RULES_BY_KIND: dict[Batching, Rule] = {
    Batching.ELEMENTWISE: elementwise,
    Batching.LAST_AXES: on_last_axes,
    Batching.NAMED_AXES: on_named_axes,
    Batching.IMAGES: on_images,
    Batching.DECOMPOSED: decomposed,
}

#: The rule of each op whose batching is `Batching.CUSTOM`.
CUSTOM_RULES: dict[type[Op], Rule] = {
    ops.Reshape: reshape,
    ops.Permute: permute,
    ops.Broadcast: broadcast,
    ops.Slice: slice_,
    ops.Pad: pad,
    ops.MatMul: matmul,
    ops.Attention: attention,
    ops.Recurrence: recurrence,
    ops.Extension: extension,
    ops.Gather: indexing.gather,
    ops.Scatter: indexing.scatter,
    ops.DynamicSlice: indexing.dynamic_slice,
    ops.BufferLoad: indexing.buffer_load,
    ops.BufferScatter: indexing.buffer_scatter,
    ops.BufferStore: indexing.buffer_store,
    ops.Call: control.call,
    ops.Cond: control.cond,
    ops.While: control.while_loop,
    ops.ReadSize: control.read_size,
}


def rule_for(op: Op) -> Rule:
    """The function that batches `op`."""
    rule = _RULES_BY_KIND.get(op.batching) or CUSTOM_RULES.get(type(op))
    if rule is None:
        raise UnsupportedError(f"vmap has no rule for the op {op.name!r}")
    return rule
