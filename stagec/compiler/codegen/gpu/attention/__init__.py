"""The generator of attention, which never holds more than a tile of the scores.

Many queries share tiles of keys and values, as in FlashAttention: `flash`, whose products are in
`warp_mma`. A few queries stream them straight from memory, as in Flash-Decoding: `decode`. Both
read `operands`, and keep an online `softmax`.
"""

from __future__ import annotations

from stagec.compiler.codegen.common.sizes import exceeds
from stagec.compiler.codegen.gpu.attention.decode import emit_decode, suits_decode
from stagec.compiler.codegen.gpu.attention.flash import emit_flash
from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.ir.graph import Node

#: With more queries than this, tiles are quicker although most of their rows are idle.
_FEW_QUERIES = 4


def emit_attention(kernel: GpuKernel, node: Node) -> None:
    is_many = exceeds(node.output.shape[-2], _FEW_QUERIES) if suits_decode(node) else 1
    if is_many != 1:
        emit_decode(kernel, node, 1 - is_many)
    if is_many != 0:
        emit_flash(kernel, node, is_many)
