"""Statistics, searching, sorting and contractions."""

import numpy as np
import pytest

from stagec import StagecError, TensorType, compilation
from stagec import functional as F
from tests.helpers import case, check_all, sample

TIES = np.array([[3, np.nan, 1, 3, -np.inf], [2, 2, 0, np.nan, np.nan]], np.float32)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "uint16", "bool"])
def test_statistics(dtype, symbolic):
    names = ["sum", "prod", "max", "min", "mean", "var", "std", "all", "any", "count_nonzero"]
    x = sample(2, 3, 4, dtype=dtype)
    cases = [
        case(lambda xp, x, n=name, a=axis: getattr(xp, n)(x, axis=a, keepdims=a == 1), x)
        for name in names
        for axis in ([1, (2, 0)] if symbolic else [None, 1, ()])
    ]
    cases += [
        case(lambda xp, x: xp.var(x, axis=-1, correction=1), x),
        case(lambda xp, x: xp.argmax(x, keepdims=True), x),
        case(lambda xp, x: xp.argmin(x, axis=1), x),
        case(lambda xp, x: xp.cumulative_sum(x, axis=1, include_initial=True), x),
        case(lambda xp, x: xp.cumulative_prod(x, axis=-1), x),
        case(lambda xp, x: xp.sort(x, axis=0), x),
    ]
    check_all(cases, symbolic, compiled=(dtype, symbolic) in [("float16", True), ("int8", False)])


def test_orders(symbolic):
    descending = np.array([[1, 0, 3, 2, 4], [3, 4, 0, 1, 2]])
    table = np.sort(TIES.ravel())
    check_all(
        [
            case(lambda xp, x: xp.argsort(x, stable=True), TIES),
            case(lambda xp, x: F.argsort(x, descending=True), TIES, oracle=lambda x: descending),
            case(lambda xp, x: F.top_k(x, 2)[1], TIES, oracle=lambda x: descending[:, :2]),
            case(lambda xp, x: F.top_k(x, 1, axis=0)[0], TIES, oracle=lambda x: x.max(0)[None]),
            case(lambda xp, t, x: xp.searchsorted(t, x), table, TIES),
            case(lambda xp, t, x: xp.searchsorted(t, x, side="right"), table, TIES),
            case(lambda xp, t, x: xp.searchsorted(t, x), table[:0], TIES),
            case(lambda xp, t: xp.searchsorted(t, 2, sorter=xp.argsort(t)), TIES[0]),
        ],
        symbolic,
    )


@pytest.mark.parametrize("dtype", ["float32", "int32", "bool"])
def test_products(dtype, symbolic):
    def operands(*shapes):
        return [sample(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]

    pairs = [((3,), (3,)), ((3,), (2, 3, 4)), ((2, 3), (3,)), ((5, 1, 2, 3), (4, 3, 2))]
    spellings = {
        "ij,jk": [(2, 3), (3, 4)],
        "ba": [(2, 3)],
        "iji->ij": [(3, 2, 3)],
        "ii": [(3, 3)],
        "...qd,...kd->...qk": [(2, 1, 3, 4), (5, 2, 4)],
        "ab,cd,bc->da": [(2, 3), (4, 5), (3, 4)],
        "ij,kj->jki": [(2, 3), (4, 3)],
        "ijk,jkl,->l": [(2, 3, 4), (3, 4, 5), ()],
        "ij,ij->i": [(2, 1), (2, 3)],
    }
    cases = [
        *[case(lambda xp, a, b: a @ b, *operands(*pair)) for pair in [*pairs, ((2, 0), (0, 3))]],
        case(lambda xp, a, b: xp.vecdot(a, b, axis=-2), *operands((2, 3, 4), (3, 1))),
        case(lambda xp, a, b: xp.tensordot(a, b), *operands((2, 3, 4), (3, 4, 5))),
        case(lambda xp, a: xp.tensordot(a, a, axes=([2, 0], [2, 0])), *operands((2, 3, 4))),
        *[
            case(lambda xp, *xs, s=spelling: xp.einsum(s, *xs), *operands(*shapes))
            for spelling, shapes in spellings.items()
        ],
    ]
    check_all(cases, symbolic, compiled=(dtype, symbolic) in [("float32", True), ("int32", False)])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x @ x, "contracted sizes differ"),
        (lambda x: F.einsum("ij,jk", x), "needs 2 operands"),
        (lambda x: F.einsum("ii", x), "differ in size"),
        (lambda x: F.einsum("ij->k", x), "without an operand"),
        (lambda x: F.einsum("i.j", x), "is no einsum"),
        (lambda x: F.tensordot(x, x.T), "contracted sizes differ"),
        (lambda x: F.cumulative_sum(x), "needs an axis"),
        (lambda x: F.max(x[:0]), "empty axis"),
        (lambda x: F.top_k(x, 4), "more elements"),
    ],
)
def test_errors(function, message):
    with pytest.raises(StagecError, match=message):
        compilation.stage(function)(TensorType("float32", [2, 3]))
