"""A step that leaves an op which it must not is named in an error."""

import pytest

from stagec import TensorType, compilation
from stagec import functional as F
from stagec.compiler import driver
from stagec.compiler.passes.contracts import check_contract
from stagec.errors import InternalError
from stagec.ir import ops


def program_of(fn, dtype="float32"):
    return compilation.stage(fn)(TensorType(dtype, [4, 4]))._program


@pytest.mark.parametrize(
    ("step", "fn", "dtype", "survivor"),
    [
        ("decompose", F.softmax, "float32", "softmax"),
        ("decompose", lambda x: x @ x, "float16", "matmul"),
        ("decompose", compilation.as_subgraph(F.relu), "float32", "relu"),
        ("fuse", F.exp, "float32", "exp"),
        ("fuse", lambda x: x.T, "float32", "permute"),
    ],
)
def test_a_step_that_does_nothing_is_caught(monkeypatch, step, fn, dtype, survivor):
    module = program_of(fn, dtype)
    driver.lower_to(module, step)
    monkeypatch.setattr(driver, step, lambda graph, *_, **options: graph)
    with pytest.raises(InternalError, match=f"{survivor} has survived the step '{step}'"):
        driver.lower_to(module, step)


def test_a_kernel_holds_no_weight():
    body = program_of(lambda x: x + F.constant_external("w", TensorType("float32", [4]))).entry
    entry = body.empty_copy()
    entry.results = entry.add(ops.Kernel(body), entry.parameters).outputs
    with pytest.raises(InternalError, match="weight has survived"):
        check_contract("fuse", entry)
