"""The generator of attention, which never holds more than a block of the scores.

Many queries share tiles of keys and values (`tiled`). A few, as in decoding, stream them straight
from memory (`decode`). Where the number of queries is symbolic, the one not needed has no blocks.
"""

from __future__ import annotations

from stagec.compiler.codegen.common.sizes import exceeds
from stagec.compiler.codegen.gpu.attention import decode, flash
from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.ir import dims
from stagec.ir.graph import Node

#: With more queries than this, tiles are quicker although most of their rows are idle.
_FEW_QUERIES = 4


def emit_attention(kernel: GpuKernel, node: Node) -> None:
    is_many = exceeds(node.output.shape[-2], _FEW_QUERIES)
    if is_many == 1 or not decode.fits(node):
        flash.emit(kernel, node, 1)
    elif is_many == 0:
        decode.emit(kernel, node, 1)
    else:
        decode.emit(kernel, node, dims.subtract(1, is_many))
        kernel.next_launch()
        flash.emit(kernel, node, is_many)
