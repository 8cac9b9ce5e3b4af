"""The generators of sorts, which are merge sorts of integer keys in vector registers.

`entries` says how keys and positions lie in registers, `networks` sorts and merges them there, and
`merge_sort` builds the sort of an array from that. `rows` and `values` lead from elements to
entries and back. The generators in `blocks` sort within one task, or find the first few entries by
`selection`. That in `merging` joins sorted blocks, which `cuts` divides among its tasks.
"""

from stagec.compiler.codegen.cpu.sorting.blocks import emit_argsort, emit_sort_blocks
from stagec.compiler.codegen.cpu.sorting.merging import emit_merge_blocks

__all__ = ["emit_argsort", "emit_merge_blocks", "emit_sort_blocks"]
