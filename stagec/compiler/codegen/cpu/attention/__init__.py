"""The generator of attention, which holds the scores of only a few queries and keys at a time.

For many queries, `softmax.py` has the loops of a task, `products.py` multiplies for it, in
bfloat16 through `pairs.py`, and `masks.py` finds the keys that need no products. For a few,
`decoding.py` has the loops, `streams.py` multiplies, and `caches.py` reads for it.
"""

from stagec.compiler.codegen.common.sizes import exceeds
from stagec.compiler.codegen.cpu.attention.decoding import FEW_QUERIES, Decoding
from stagec.compiler.codegen.cpu.attention.softmax import TiledAttention
from stagec.compiler.codegen.cpu.kernel import Kernel
from stagec.ir.graph import Node


def emit_attention(kernel: Kernel, node: Node) -> None:
    queries = node.output.shape[-2]
    is_few = kernel.indexer.is_negative(queries - FEW_QUERIES)
    if isinstance(is_few, bool):
        (Decoding if is_few else TiledAttention)(kernel, node).emit()
        return
    with kernel.builder.when(~is_few):
        TiledAttention(kernel, node).emit()
    tiled_tasks = kernel.tasks
    with kernel.builder.when(is_few):
        Decoding(kernel, node).emit()
    kernel.tasks = tiled_tasks + (kernel.tasks - tiled_tasks) * exceeds(FEW_QUERIES, queries)
