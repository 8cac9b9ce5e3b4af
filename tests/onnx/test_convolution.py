"""Convolutions of any rank, their transposes and `leaky_relu`, on their way in and out."""

import numpy as np
import pytest

from stagec import functional as F
from stagec.frontend.tracing.emit import emit
from stagec.ir import ops
from tests.helpers import sample
from tests.onnx.exporting import check_export, op_types
from tests.onnx.texts import assert_agrees, parsed


def test_each_is_exported_as_one_operator():
    def function(x, w):
        y = F.leaky_relu(F.conv_transpose1d(x, w, stride=3, padding=1, output_padding=2), 0.2)
        return F.conv1d(y, w, dilation=2)

    model = check_export(function, sample(2, 4, 5), sample(4, 4, 3))
    assert op_types(model) == ["ConvTranspose", "LeakyRelu", "Conv"]


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_what_the_attributes_of_onnx_cannot_say(dtype):
    def function(x):
        w, length = F.asarray(sample(4, 2, 3, dtype=dtype)), x.shape[2]
        cuts = [((-2,), (1,)), ((0,), (-3,)), ((length // 2,), (0,))]
        uses = [emit(ops.ConvTranspose1d((2,), (2,), *cut, 2), x, w) for cut in cuts]
        return [*uses, F.leaky_relu(x, 0.1)]

    check_export(function, sample(2, 4, 5, dtype=dtype), symbolic=True)


def test_a_transposed_convolution_of_four_axes():
    text = """g (float[1, 2, n, 2, 3, 2] x) => (float[] y) {
        y = ConvTranspose<strides = [2, 1, 1, 2], pads = [1, 0, 0, 0, 0, 0, 1, 0]>(x, w) }"""
    x = np.arange(72, dtype=np.float32).reshape(1, 2, 3, 2, 3, 2)
    assert_agrees(parsed(text, w=sample(2, 3, 3, 1, 2, 2).round()), [x])
