"""`einsum` contracts many operands in an order that needs little arithmetic."""

import math

import numpy as np
import pytest

from stagec import TensorType, compilation
from stagec import functional as F
from stagec.ir.ops import MatMul
from tests.helpers import case, check_all, sample


@pytest.mark.parametrize(
    ("subscripts", "shapes", "products"),
    [
        ("pi,qj,ijkl,rk,sl->pqrs", [(100, 100)] * 2 + [(100,) * 4] + [(100, 100)] * 2, 4 * 100**5),
        ("ab,bc,cd,de,ef,fg,gh,h->a", [(100, 100)] * 7 + [(100,)], 7 * 100**2),
    ],
)
def test_the_order_is_the_cheapest(subscripts, shapes, products):
    specs = [TensorType("float32", shape) for shape in shapes]
    staged = compilation.stage(lambda xs: F.einsum(subscripts, *xs))(specs)
    matmuls = [node for node in staged._program.entry.nodes if isinstance(node.op, MatMul)]
    assert sum(math.prod(n.output.shape) * n.inputs[0].shape[-1] for n in matmuls) == products


def test_random_networks():
    generator, sizes = (
        np.random.default_rng(0),
        dict(zip("abcdef", [2, 3, 1, 2, 3, 2], strict=True)),
    )
    cases = []
    for count in [3, 4, 5, 6, 7, 9, 12, 16] * 2:
        terms = ["".join(generator.choice([*sizes], generator.integers(4))) for _ in range(count)]
        kept = [label for label in sorted(set("".join(terms))) if generator.random() < 0.3]
        spelling = f"{','.join(terms)}->{''.join(kept)}"
        arrays = [sample(*map(sizes.get, t), dtype="float64", seed=i) for i, t in enumerate(terms)]
        cases.append(case(lambda xp, *xs, s=spelling: xp.einsum(s, *xs), *arrays))
    check_all(cases, compiled=False)
