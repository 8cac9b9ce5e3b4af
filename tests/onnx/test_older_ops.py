"""The ops that ONNX has dropped or taken over give ONNX Runtime's values."""

import pytest

from tests.onnx.nodes import compare_node
from tests.onnx.quantized_models import floats
from tests.onnx.texts import ints

pytestmark = pytest.mark.sweep


@pytest.mark.parametrize(
    ("op", "more", "attributes"),
    [
        ("Affine", {}, {"alpha": 2.0, "beta": 0.5}),
        ("Crop", {}, {"border": [1, 2, 0, 1]}),
        ("Crop", {}, {"border": [1, 2, 0, 0], "scale": [2, 3]}),
        ("ImageScaler", {}, {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
        ("ParametricSoftplus", {}, {"alpha": 2.0, "beta": 0.5}),
        ("Scale", {}, {"scale": 3.0}),
        ("ScaledTanh", {}, {"alpha": 2.0, "beta": 0.5}),
        ("com.microsoft.GridSample", {"grid": floats(2, 3, 4, 2)}, {"padding_mode": "border"}),
        ("com.microsoft.Trilu", {"k": ints(-1)}, {"upper": 0}),
    ],
)
def test_an_older_op(op, more, attributes):
    compare_node(op, {"x": floats(2, 3, 5, 6), **more}, opset=8, **attributes)
