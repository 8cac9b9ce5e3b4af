"""A single row reads a large weight in another order than several do, with the same result."""

import numpy as np
import pytest

from stagec import Quantization
from stagec import functional as F
from stagec.support import config
from tests.kernels.emulated_dots import emulate
from tests.kernels.harness import Compiled, normal
from tests.kernels.test_small_weights import weight

pytestmark = pytest.mark.cpu_only

INT8, INT4 = Quantization("int8", activations=True), Quantization("int4", 32, activations=True)


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.mark.parametrize(
    ("quantize", "shape", "instruction", "level"),
    [
        (None, (400, 1101), None, None),
        sweep(None, (256, 2304), None, "avx512"),
        sweep("int8", (900, 1101), None, "baseline"),
        sweep(INT8, (900, 1101), None, None),
        sweep(INT8, (256, 2304), "vpdpbusd", "avx512"),
        sweep(INT8, (900, 1101), "i8mm", "neon"),
        sweep(INT4, (900, 1101), None, None),
        sweep(INT4, (256, 2304), "sdot", "neon"),
    ],
)
def test_a_row_has_the_same_bits_alone(quantize, shape, instruction, level, monkeypatch):
    if instruction:
        emulate(monkeypatch, instruction)
    w, x = normal(*shape), normal(2, shape[0])

    def project(x):  # A product of whole groups of panels, with no epilogue, is stored directly.
        product = x @ weight("w", *shape)
        return F.abs(product) if shape[1] % 2 else product

    run = Compiled(project, ["n", shape[0]], weights={"w": w}, quantize=quantize, level=level)
    (expected,) = run(x)
    assert np.linalg.norm(abs(expected) - abs(x @ w)) < 0.1 * np.linalg.norm(x @ w)
    for threads in (1, 2, 64):
        monkeypatch.setattr(config, "threads_for_a_run", lambda count=threads: count)
        np.testing.assert_array_equal(run(x[:1])[0], expected[:1])
