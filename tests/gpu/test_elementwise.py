"""Every elementwise function and conversion gives the CPU's bits on a simulated GPU."""

import pytest

from stagec import CPU
from stagec import functional as F
from stagec.frontend.tracing.emit import emit
from stagec.ir.dtypes import DType
from stagec.ir.ops import FUNCTIONS, Elementwise
from tests.codegen.math_kernels import assert_identical
from tests.codegen.test_elementwise import operand_pairs
from tests.gpu.harness import GPU, run_on


def every_rule(x, y):
    results = {f"to {dtype}": F.astype(x, dtype) for dtype in DType}
    for name, facts in FUNCTIONS.items():
        if x.dtype in facts.dtypes:
            operands = [x == y, x, y] if name == "where" else [x, y][: facts.arity]
            results[name] = emit(Elementwise(name), *operands)
    return results


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("dtype", DType)
def test_every_rule(dtype, symbolic):
    names, operands = [], operand_pairs(dtype)

    def function(x, y):
        results = every_rule(x, y)
        names[:] = results
        return list(results.values())

    expected = run_on(CPU(), function, *operands)
    actual = run_on(GPU, function, *operands, symbolic=symbolic)
    for name, *pair in zip(names, actual, expected, strict=True):
        assert_identical(*pair, operands, name)
