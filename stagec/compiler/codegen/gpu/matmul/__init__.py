"""The generator of matmuls, and so of convolutions, with their epilogues.

`dispatch` chooses between two kernels: `gemm` for large matrices, and `gemv` for a few rows. A GEMM
brings tiles into shared memory with `loaders`, and multiplies them with `warp_mma`. Both kernels
read `operands`, and end in the epilogue and the split-K reduction of `problem`.

As in CUTLASS, m counts the result's rows, n its columns, and k the terms of a sum. Code that serves
both operands says `mn` for the index that is not k, and `side` for `mma.LEFT` or `mma.RIGHT`.
"""
