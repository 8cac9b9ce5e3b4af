"""Generates the kernels of an NVIDIA GPU, and the host's steps that launch them.

`host` walks the schedule, and `generators` chooses each kernel's generator by its ops: a new one
is a module here and a row of that table. The generators are `elementwise`, `reduction`, `matmul`,
`attention`, `scan`, `sort` and `scatter`, and `checks` has the kernels that can fail a run.

A generator writes the code of one thread into a `kernel.GpuKernel`, which stands on `builder` and
`indexer`. `shared_memory`, `mma` and `wgmma` have the tiles and the instructions of the tensor
cores, which matmul and attention share.

Index arithmetic is done on `Size`s, which simplify as they are built and keep their bounds, so that
alignment and the need for a bounds check can be proved. `kernel.value` turns one into code.
"""
