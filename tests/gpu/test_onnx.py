"""Loaded models of 16-bit floats, whose products belong on the tensor cores."""

import numpy as np
import pytest

import stagec.onnx
from stagec import Accelerator
from tests.helpers import sample
from tests.onnx.texts import by_onnx_runtime, parsed

_ATTENTION = "t = Transpose<perm = [0, 1, 3, 2]>(h)  s = MatMul(h, t)  p = Softmax(s)"
#: The shapes of `x` and `w`, and nodes that make `y` of `h`, which is `x` after an op.
_LAYERS = {
    "MatMul": ([2, 40, 32], [32, 48], "y = MatMul(h, w)"),
    "Gemm": ([40, 32], [48, 32], "y = Gemm<transB = 1>(h, w)"),
    "Einsum": ([40, 32], [48, 32], 'y = Einsum<equation = "ik,jk->ij">(h, w)'),
    "Conv": ([1, 16, 8, 8], [32, 16, 3, 3], "y = Conv<pads = [1, 1, 1, 1]>(h, w)"),
    "Conv of an input": ([1, 16, 8, 8], [32, 16, 3, 3], "y = Conv(x, w)"),
    "ConvTranspose": ([1, 32, 8, 8], [32, 16, 2, 2], "y = ConvTranspose<strides = [2, 2]>(h, w)"),
    "Attention": ([1, 2, 64, 16], [1], "a = Attention(h, h, h)  y = Tanh(a)"),
    "composed attention": ([1, 2, 64, 16], [1], f"{_ATTENTION}  a = MatMul(p, h)  y = Tanh(a)"),
}


def _model(name, dtype="float16"):
    shape, weights, nodes = _LAYERS[name]
    text = f"g ({dtype}{shape} x) => ({dtype}[] y) {{ h = Tanh(x)  {nodes} }}"
    return parsed(text, 23, w=(sample(*weights) / 8).astype(dtype))


def _finalized(model, device):
    graph = stagec.onnx.load(model)
    graph.to(device)
    graph.finalize()
    return graph


def _ptx(model):
    return _finalized(model, Accelerator(0, arch="sm_80")).compiled.assembly()


@pytest.mark.parametrize("name", _LAYERS)
def test_float16_is_multiplied_on_the_tensor_cores(name):
    assert "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32" in _ptx(_model(name))


@pytest.mark.parametrize("name", ["Gemm", "Conv"])
def test_bfloat16_is_too(name):
    assert ".f32.bf16.bf16.f32" in _ptx(_model(name, "bfloat16"))


@pytest.mark.quick
def test_what_the_model_multiplies_in_float32_is_not_rounded():
    text = """g (float16[40, 32] x) => (float[] y) {
        h = Tanh(x)  a = Cast<to = 1>(h)  b = Cast<to = 1>(w)  y = MatMul(a, b) }"""
    assert "mma.sync" not in _ptx(parsed(text, w=sample(32, 48, dtype="float16")))


@pytest.mark.parametrize(
    "name", [pytest.param("Gemm", marks=pytest.mark.quick), "Conv", "composed attention"]
)
def test_the_results_are_those_of_onnx_runtime(name):
    model, x = _model(name), sample(*_LAYERS[name][0], dtype="float16")
    (y,) = _finalized(model, "gpu").run([x])
    np.testing.assert_allclose(y.to_numpy(), by_onnx_runtime(model, {"x": x})[0], atol=4e-3)
