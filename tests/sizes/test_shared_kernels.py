"""Equal kernels on a late size are emitted once, whichever bodies they are in."""

import numpy as np

from stagec import compilation
from stagec import functional as F


def test_a_body_shares_a_kernel_with_its_caller():
    def mixed(x):
        return F.tanh(x) @ x.T

    def program(x):
        rows = x[x[:, 0] > 0]
        body = compilation.as_subgraph(mixed)
        return mixed(rows), body(F.sort(rows)), body(F.sort(-rows))

    x = np.array([[1, 2], [-1, 0], [4, 3]], np.float32)
    run, rows = compilation.compile(program)(x), x[[0, 2]]
    for y, operand in zip(run(x), (rows, np.sort(rows), np.sort(-rows)), strict=True):
        np.testing.assert_allclose(y, np.tanh(operand) @ operand.T, rtol=1e-5)
    assert run.stats.kernels == len({kernel.name for kernel in run.profile(x).kernels})
