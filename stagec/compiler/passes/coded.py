"""Multiplies by the codes of a `DecodeBlocks` as they are, in the panels of a block format."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from stagec.compiler.passes.blocks import MOST_JOINED, block_matmul, side_by_side
from stagec.compiler.passes.patterns import behind, nodes_behind
from stagec.compiler.passes.rewrite import Rewriter, rewrite_if_any
from stagec.ir import ops
from stagec.ir.block_formats import CODED_GROUP_SIZES, coded_format
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import View
from stagec.ir.ops.terms import Emit, Term
from stagec.runtime.target import CpuTarget, Target

_FROM_WEIGHTS = ops.Weight | ops.Constant | View | ops.Pointwise | ops.Cast | ops.Concat | ops.Pad


def keep_codes(entry: Graph, target: Target) -> Graph:
    """On a CPU, rewrites each product with decoded weights. Like ones take one launch."""
    if not isinstance(target, CpuTarget):
        return entry
    readers = cache(Graph.readers)
    products: dict[Node, Term] = {}

    def rule(rewriter: Rewriter, node: Node) -> Term | None:
        if node not in products and (own := _decoding(node)):
            left = node.inputs[0]
            alike = {
                reader: decoding
                for reader in (node, *readers(rewriter.old)[left])
                if reader not in products and reader.inputs[0] is left
                if (decoding := _decoding(reader)) and _kind(decoding) == _kind(own)
            }
            joined = list(alike)[:MOST_JOINED]
            made = _multiply(rewriter.term(left), [alike[x] for x in joined], target)
            products.update(zip(joined, made, strict=True))
        return products.get(node)

    return rewrite_if_any(entry, ops.DecodeBlocks, rule)


def _decoding(node: Node) -> Node | None:
    """The `DecodeBlocks` whose rows are the columns of this matmul, if binding can pack them."""
    if not isinstance(node.op, ops.MatMul) or node.output.dtype is not DType.float32:
        return None
    right = behind(node.inputs[1], ops.MayRound)
    decoding = right.operands[0].node if right.op == ops.Permute((1, 0)) else None
    if decoding is None or not isinstance(decoding.op, ops.DecodeBlocks):
        return None
    is_fit = decoding.op.block_size % CODED_GROUP_SIZES[0] == 0 and right.type.size != 0
    is_fixed = all(map(_is_fixed, nodes_behind(decoding, lambda _: True)))
    return decoding if is_fit and is_fixed else None


def _is_fixed(node: Node) -> bool:
    """Whether binding can compute the node, once it has computed the nodes before it."""
    if not isinstance(node.op, _FROM_WEIGHTS | ops.DecodeBlocks) or node.op.symbolic_sizes:
        return False
    return node.output.type.is_static and all(value.node for value in node.inputs)


def _kind(decoding: Node) -> object:
    return decoding.op, [value.dtype for value in decoding.inputs]


def _remade(emit: Emit, value: Value) -> Term:
    """A value that follows from weights. The graph may have its nodes only after this one."""
    assert value.op is not None
    return Term(emit, emit(value.op, [_remade(emit, x).value for x in value.operands]))


def _multiply(left: Term, decodings: Sequence[Node], target: CpuTarget) -> list[Term]:
    op = decodings[0].op
    assert isinstance(op, ops.DecodeBlocks)
    parts = [[_remade(left.emit, value) for value in node.inputs] for node in decodings]
    packed, scales, *zeros = (
        x.apply(ops.Concat(0), *rest) for x, *rest in zip(*parts, strict=True)
    )
    size = max(size for size in CODED_GROUP_SIZES if op.block_size % size == 0)
    is_narrow = scales.dtype is DType.float16 and not zeros
    fields = [scales.cast(DType.float16 if is_narrow else DType.float32)]
    name, format = coded_format(op.bits, size, fields[0].dtype, bool(zeros))
    fields += [(format.zero - zero.cast(DType.float32)) * fields[0] for zero in zeros]

    (columns, blocks), groups = scales.shape, -(-op.depth // size)
    first, *rest = (field.reshape(1, columns, blocks, 1) for field in fields)
    repeated = first.apply(ops.Concat(0), *rest).broadcast(
        len(fields), columns, blocks, op.block_size // size
    )
    by_group = repeated.reshape(len(fields), columns, blocks * op.block_size // size)
    operands = packed.part(1, 0, groups * size * op.bits // 8), by_group.part(2, 0, groups)
    packing = ops.PackCodes(name, target.lanes(DType.float32))
    panels = left.make(packing, *(x.apply(ops.Stored()) for x in operands))
    rows = left.reshape(*left.shape[:-1], op.depth)
    product = block_matmul(rows, panels, name, int(columns), op.allows_rounding, target)
    return side_by_side(product, [int(node.output.shape[0]) for node in decodings])
