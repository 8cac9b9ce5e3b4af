"""The generator of `PackCodes`. Each lane works on the row of codes that becomes its column."""

from __future__ import annotations

import operator
from functools import partial, reduce

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.blocks.layout import Group
from stagec.compiler.codegen.cpu.kernel import Kernel
from stagec.ir import ops
from stagec.ir.block_formats import STEP
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node

_UNSIGNED = {8: DType.uint8, 16: DType.uint16, 32: DType.uint32}


def emit_pack_codes(kernel: Kernel, node: Node) -> None:
    """A task makes one panel."""
    assert isinstance(node.op, ops.PackCodes)
    op, (packed, fields) = node.op, node.inputs
    (panel,) = kernel.split_into_tasks(node.output.shape[0])
    _, count, groups = map(int, fields.shape)
    columns = kernel.block(count, 2 * op.lanes, panel)
    first_row = kernel.elements.address(packed, (columns.start, 0))
    first_field = kernel.elements.address(fields, (0, columns.start, 0))
    assert first_row is not None
    assert first_field is not None
    kernel.builder.call_routine(
        f"pack_{op.format}x{op.lanes}",
        partial(_pack_panel, op),
        kernel.pointer(*first_row),
        kernel.pointer(*first_field),
        kernel.value(columns.length),
        groups,
        count * groups,
        kernel.address(node.output, (panel, 0, 0)),
    )


def _pack_panel(
    op: ops.PackCodes,
    b: Builder,
    packed: Ptr,
    fields: Ptr,
    count: Val,
    groups: Val,
    field_size: Val,
    panel: Ptr,
) -> None:
    """There are `count` rows of so many `groups`. The last of them also fills up the panel."""
    format, lanes = op.blocks, op.lanes
    steps, bits = format.group_size // STEP, _UNSIGNED[format.dtype.bits]
    words = format.vectors(format.span) * lanes
    with b.loop(0, groups) as number:
        (panel + number * words).fill(0, words, b.constant(0, DType.int32, lanes))
        group = Group(format, lanes, panel, number)
        with b.loop(0, 2) as half:
            rows = ((half * lanes + lane).minimum(count - 1) for lane in range(lanes))
            places = [row * groups + number for row in rows]
            for field in range(format.fields):
                own = fields.cast(bits) + field_size * field
                group.floats(field, half).cast(bits).store(b.join([own[at] for at in places]))
            with b.loop(0, steps) as step:
                source = packed.cast(_UNSIGNED[STEP * format.bits]) + step
                codes = b.join([source[at * steps] for at in places]).to(DType.uint32)
                group.add_codes(step, half, _as_bytes(codes, format.bits))


def _as_bytes(codes: Val, bits: int) -> Val:
    """The four codes at the low end of each word, with a byte for each."""
    masks = (((1 << bits) - 1) << (term * bits) for term in range(STEP))
    return reduce(
        operator.or_, ((codes & mask) << (i * (8 - bits)) for i, mask in enumerate(masks))
    )
