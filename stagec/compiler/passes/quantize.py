"""Decides which weights a `Quantization` applies to, and multiplies by their smaller forms."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import ml_dtypes

from stagec.compiler.passes import dots, grouped
from stagec.compiler.passes.activations import (
    Rounded,
    group_size_for,
    rounded_images,
    rounded_in_groups,
    stored_as,
    to_codes,
)
from stagec.compiler.passes.blocks import MOST_JOINED, block_matmul, lanes_for, side_by_side
from stagec.compiler.passes.dots import by_dot_products
from stagec.compiler.passes.mixing_bits import Mix
from stagec.compiler.passes.packing import (
    Asserted,
    PackedWeight,
    known_at_binding,
    pack_panels,
    packed_weight,
)
from stagec.compiler.passes.patterns import SHORTEST_RUN, behind, windows_behind
from stagec.compiler.passes.rewrite import copy_node
from stagec.errors import InvalidValueError
from stagec.ir import dims, ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.ops.int4 import NIBBLES
from stagec.ir.ops.rounding import INT8_MAX
from stagec.ir.ops.terms import Term
from stagec.ir.quantization import SMALLEST_SIDE, Quantization, is_skipped
from stagec.ir.weights import WeightName, visible_weights
from stagec.runtime.target import CpuTarget, GpuTarget, Target

#: A deeper sum of products of two codes might not fit in 32 bits.
_MOST_INTEGER_DEPTH = DType.int32.highest // (INT8_MAX + 1) ** 2
_WORD_BYTES = 4
_USUAL_GROUP = 32
#: Below this, neither the range of a group nor its bfloat16 offset overflows.
_INT4_LIMIT = 2.0**126


def _asserting(stored: Term, holds: Term) -> Term:
    return stored.apply(Asserted(), holds.reduce("min", *range(holds.rank)))


def _within_range(matrices: Term, format: str) -> Term:
    """`matrices`, asserted to fit in `format`. For int8, the scales are asserted instead."""
    if format == "int8" or (format != "int4" and matrices.dtype.is_half):
        return matrices
    # The order does not matter, and that of memory is the fastest to read.
    elements = Term(matrices.emit, behind(matrices.value, ops.Permute, ops.Reshape))
    magnitudes, limit = elements.widen().map("abs"), _INT4_LIMIT
    if format != "int4":
        magnitudes = magnitudes.where(magnitudes.map("isfinite"), 0)
        info = ml_dtypes.finfo(DType[format].dtype)
        limit = (float(info.max) + 2.0**info.maxexp) / 2  # From here on, numbers round to infinity.
    return _asserting(matrices, magnitudes.reduce("max", *range(elements.rank)).map("less", limit))


class Choice(NamedTuple):
    """Which values of the program `entry` depend on weights."""

    entry: Graph
    #: Those that depend on no weight that is to be skipped, and those that do.
    quantized: set[Value]
    exact: set[Value]


def find_quantized(entry: Graph, quantization: Quantization) -> Choice:
    """A copy of `entry`, and what becomes of its values.

    A body whose sites skip different weights is copied once for each such choice. The work on
    weights is moved to the start of each graph, so that a matmul can be joined with later ones.
    """
    visible = visible_weights(entry)
    if not visible[entry] and not quantization._rounds_to_bfloat16:
        _refuse_large_matmuls(entry)
    chosen: set[Value] = set()
    exact: set[Value] = set()

    @cache
    def copy(old: Graph, skipped: frozenset[WeightName]) -> Graph:
        new = old.empty_copy()
        renamed = dict(zip(old.parameters, new.parameters, strict=True))
        known = known_at_binding(old)
        known_first = sorted(old.nodes, key=lambda node: known.isdisjoint(node.outputs))
        for node in known_first:
            callees = {}
            for callee in node.op.graphs:
                names = [name for name, _ in visible[callee] if name.seen_from(node.op) in skipped]
                callees[callee] = copy(callee, frozenset(names))
            added = copy_node(node, new, renamed, node.op.with_graphs(callees))
            if isinstance(node.op, ops.Weight):
                (exact if WeightName.of(node.op) in skipped else chosen).update(added.outputs)
            elif not exact.isdisjoint(added.inputs):
                exact.update(added.outputs)
            elif not chosen.isdisjoint(added.inputs):
                chosen.update(added.outputs)
        new.results = tuple(renamed[value] for value in old.results)
        return new

    names = [name for name, _ in visible[entry] if is_skipped(quantization, name.text)]
    return Choice(copy(entry, frozenset(names)), chosen, exact)


def _refuse_large_matmuls(entry: Graph) -> None:
    """Refuses to quantize a program without weights, which were likely passed as arguments."""
    for node in entry.all_nodes():
        if isinstance(node.op, ops.MatMul) and _is_large(node):
            raise InvalidValueError(
                "quantize= applies to weights and captured arrays, and this program has none; "
                "declare the matrix with nn.Parameter or F.constant_external, or drop quantize=",
                node.location,
            )


def outruns_winograd(quantization: Quantization | None, target: Target) -> bool:
    """Whether convolutions are faster as integers than with Winograd's fewer float32 products."""
    if quantization is None or not quantization.activations or quantization.format != "int8":
        return False
    return dots.instruction_for(target, DType.int8, DType.int8) not in (None, "pmaddwd")


def is_worth_quantizing(matmul: Node) -> bool:
    """Whether a matmul is large, and its right operand is no integer already."""
    return _is_large(matmul) and matmul.inputs[1].dtype.is_float


def _is_large(matmul: Node) -> bool:
    """Whether a matmul sums in float32, and its right operand is large and of fixed sizes."""
    right = matmul.inputs[1]
    is_fit = matmul.output.dtype is DType.float32 and right.type.is_static
    return is_fit and min(map(int, right.shape[-2:])) >= SMALLEST_SIDE


def quantized_matmuls(
    left: Term, rights: Sequence[Term], request: Quantization, target: Target, mix: Mix
) -> list[Term]:
    """`left @ right` for each of `rights`, which are stored as requested.

    A product with 8 or 4 bits takes so little time that the cost of launching it matters. So like
    matrices are joined side by side, and multiplied in one launch.
    """
    alike: dict[tuple[str | None, object], list[int]] = {}
    may_join = request.format in ("int8", "int4") and len(rights) <= MOST_JOINED
    for position, right in enumerate(rights):
        format = mix.formats.get((int(right.shape[-2]), int(right.shape[-1])))
        kind = (right.dtype, right.shape[:-1]) if may_join else position
        alike.setdefault((format, kind), []).append(position)
    products: dict[int, Term] = {}
    for (format, _), positions in alike.items():
        first, *others = parts = [_within_range(rights[i], request.format) for i in positions]
        joined = first.apply(ops.Concat(first.rank - 1), *others)
        product = _multiply(left, joined, request, target, format)
        columns = [int(part.shape[-1]) for part in parts]
        products.update(zip(positions, side_by_side(product, columns), strict=True))
    return [products[position] for position in range(len(rights))]


def quantized_rows(table: Term, indices: Term, format: str, target: Target) -> Term:
    """`table[indices]` in float32. The table is stored as a head that is tied to it would be."""
    count, depth = map(int, table.shape)
    panels = _fitted(_within_range(table.transpose(), "int4"), format, target)
    return indices.apply(ops.BlockLookup(format, depth, count), panels)


def quantized_weight(right: Term, request: Quantization, target: Target) -> PackedWeight:
    """The right operand of a matmul, as `request` stores it."""
    return _stored(_within_range(right, request.format), request, target)


def _fitted(right: Term, format: str, target: Target) -> Term:
    return right.widen().apply(ops.FitBlocks(format, lanes_for(target)))


def _multiply(
    left: Term, right: Term, request: Quantization, target: Target, format: str | None
) -> Term:
    """`format` is the block format of `right`, if it gets one."""

    def product(rows: Term, rounds: bool) -> Term:
        if format is None:
            return (_by_groups if rounds else _in_float32)(rows, right, request, target)
        panels = _fitted(right, format, target)
        return block_matmul(rows, panels, format, int(right.shape[-1]), rounds, target)

    left = left.reshape(*left.shape[:-1], right.shape[-2])
    images = rounded_images(left) if request.activations else None
    if images is None:
        return product(left, request.activations)
    if request.format == "int8" and _suits_dot_products(left):
        codes, scales = _int8_weights(right)
        sums = by_dot_products(stored_as(images.codes, DType.int8), codes, True, target)
        if sums is not None:
            return sums.cast(DType.float32) * scales * images.scales
    return product(stored_as(images.codes, DType.float32), False) * images.scales


def _suits_dot_products(windows: Term) -> bool:
    """Whether the tiles can read each tap where it lies, and 32 bits hold every sum."""
    patches = windows_behind(windows.value)
    assert patches is not None
    channels = patches.operands[0].shape[-1]
    has_runs = channels % _WORD_BYTES == 0 and dims.bounds(channels)[0] >= SHORTEST_RUN
    return has_runs and int(windows.shape[-1]) <= _MOST_INTEGER_DEPTH


def _by_groups(left: Term, right: Term, request: Quantization, target: Target) -> Term:
    """The product with `left` rounded in groups: as integers, if the target has an instruction."""
    depth, columns = map(int, right.shape[-2:])
    size = group_size_for(depth) if request.format == "int8" else _int4_group_size(request)
    instruction = dots.instruction_for(target, DType.int8, DType.int8)
    if instruction is None or request.format != "int8":
        return _in_float32(rounded_in_groups(left, size), right, request, target)
    assert isinstance(target, CpuTarget)
    op = grouped.matmul_for(target, columns, size, instruction)
    words = left.apply(op.rounding)
    codes, scales = _int8_weights(right)
    return words.apply(op, grouped.int8_panels(codes, op, target)) * scales


def _in_float32(left: Term, right: Term, request: Quantization, target: Target) -> Term:
    op, panels, scales = _stored(right, request, target)
    product = left.apply(op, panels)
    return product if scales is None else product * scales


def _int8_weights(right: Term) -> Rounded:
    codes, scales = to_codes(right, abs(right).reduce("max", -2))
    return Rounded(_asserting(codes, scales.map("isfinite")), scales)


def _stored(right: Term, request: Quantization, target: Target) -> PackedWeight:
    if request.format == "int4":
        op = ops.Int4MatMul(int(right.shape[-1]), _int4_group_size(request))
        return PackedWeight(op, _int4_words(right, op.group_size, target))
    if request.format == "int8":
        codes, scales = _int8_weights(right)
        return packed_weight(codes, DType.float32, target)._replace(scales=scales)
    narrow = right if right.dtype.is_half else right.cast(DType[request.format])
    return packed_weight(narrow, DType.float32, target)


def _int4_group_size(request: Quantization) -> int:
    """A recurrent layer has four bits even without a group size."""
    return request.group_size or _USUAL_GROUP


def _int4_words(right: Term, group_size: int, target: Target) -> Term:
    """`right` as 32-bit words, each of which holds the 4-bit codes of eight columns.

    The quantizer runs on the CPU, and puts columns that lie one vector apart into a word. A GPU's
    thread wants eight neighboring columns in its word. So for a GPU the columns of each panel are
    shuffled first, and afterwards each column of words is made a panel of its own.
    """
    if not isinstance(target, GpuTarget):
        return right.widen().apply(ops.QuantizeInt4(group_size, target.lanes(DType.float32)))
    *batch, _, columns = right.shape
    lanes = target.host.lanes(DType.float32)
    panels = pack_panels(right, lanes * NIBBLES)
    reordered = panels.reshape(*panels.shape[:-1], lanes, NIBBLES).transpose()
    matrices = reordered.reshape(*panels.shape).widen()
    words = matrices.apply(ops.QuantizeInt4(group_size, lanes)).transpose()
    words = words.reshape(*batch, int(panels.shape[-3]) * lanes, words.shape[-1], 1)
    shape = (*batch, dims.ceil_divide(columns, NIBBLES), *words.shape[-2:])
    return words.apply(ops.Slice((0,) * words.rank, shape, (1,) * words.rank))
