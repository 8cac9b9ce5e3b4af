"""The real code for the dot products of AArch64, under QEMU."""

import ml_dtypes
import numpy as np
import pytest

from stagec import DType, TensorType, compilation
from stagec import functional as F
from stagec.compiler.cache import exporting
from stagec.runtime.target import describe_cpu, named_target
from tests.c_library.harness import DTYPES, build, tool
from tests.kernels.gguf_weights import in_blocks
from tests.kernels.harness import assert_close, normal
from tests.kernels.test_contractions import weight
from tests.kernels.test_dots import extremes, summed_in
from tests.kernels.test_narrow_activations import INT4, INT8

pytestmark = [pytest.mark.sweep, pytest.mark.cpu_only]
I8MM = "+dotprod,+i8mm"


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Compares the products of `x` and each of `weights`, on AArch64 and on this CPU."""

    def compare(features, mnemonic, x, weights, multiply, quantize=None):
        base = named_target("aarch64")
        target = describe_cpu(base.triple, base.cpu, features)
        monkeypatch.setattr(exporting, "named_target", lambda _: target)
        named = {f"w{number}": w for number, w in enumerate(weights)}
        staged = compilation.stage(lambda x: [multiply(x, name, w) for name, w in named.items()])
        run = staged(TensorType(x.dtype, ["n", x.shape[1]])).compile(named, quantize=quantize)
        run.export_c(tmp_path, target="aarch64")
        assert f"\t{mnemonic}\t" in tool("aarch64-linux-gnu-objdump", "-d", tmp_path / "model.o")
        program = build(tmp_path, "multiply.c", "-static", compiler="aarch64-linux-gnu-gcc")
        files = tmp_path / "input", tmp_path / "output"
        x.tofile(files[0])
        for rows in (1, 2, 7, len(x)):
            arguments = tmp_path / "model.weights", DTYPES.index(x.dtype), rows, x.shape[1], *files
            tool("qemu-aarch64", "-cpu", "max", program, *arguments)
            expected = np.concatenate([np.ravel(product) for product in run(x[:rows])])
            tolerance = 0 if expected.dtype == np.int32 else 2e-6
            assert_close(np.fromfile(files[1], expected.dtype), expected, tolerance)

    return compare


def _in(dtype):
    return lambda x, name, w: summed_in(dtype)(x, weight(name, w))


@pytest.mark.parametrize(
    ("features", "mnemonic", "left", "right", "columns"),
    [
        ("+dotprod", "sdot", "uint8", "int8", [21]),
        (I8MM, "smmla", "int8", "uint8", [3, 11, 45]),
        (I8MM, "usmmla", "uint8", "int8", [21]),
        (I8MM, "ummla", "uint8", "uint8", [21]),
    ],
)
def test_integer_products_are_exact(check, features, mnemonic, left, right, columns):
    weights = [extremes(right, 3099, count) for count in columns]
    check(features, mnemonic, extremes(left, 29, 3099), weights, _in(DType.int32))


def test_bfloat16_is_summed_in_float32(check):
    x, w = (normal(*shape, dtype=ml_dtypes.bfloat16) for shape in [(29, 75), (75, 21)])
    check("+bf16", "bfdot", x, [w], _in(DType.float32))


@pytest.mark.parametrize(
    ("features", "mnemonic", "request_", "formats"),
    [
        ("+dotprod", "sdot", INT8, [None, "Q8_0"]),
        (I8MM, "smmla", INT8, [None]),
        (I8MM, "smmla", INT4, [None, "Q8_0", "Q6_K"]),
    ],
)
def test_rounded_activations(check, features, mnemonic, request_, formats):
    weights = [in_blocks(x, 37, 1024) if x else normal(37, 1024) / 32 for x in formats]

    def multiply(x, name, w):
        return x @ F.constant_external(name, TensorType("float32", w.shape)).mT

    check(features, mnemonic, normal(29, 1024), weights, multiply, request_)
