"""ONNX Runtime's `DynamicQuantizeLSTM` gives its values."""

import numpy as np
import pytest

import stagec.onnx
from stagec.onnx import InvalidModelError
from tests.onnx.quantized_models import model_of, run
from tests.onnx.texts import by_onnx_runtime

sweep = pytest.mark.sweep
UNITS, FEATURES = 24, 10


def lstm(attributes, dtype=np.int8, per_column=False, optional="b, , , , ", batch=1):
    """A model of one node, and its inputs. With 7 bits, ONNX Runtime's sums cannot saturate."""
    rng, directions = np.random.default_rng(0), 1 + ("bidirectional" in attributes)
    middle = 128 if dtype is np.uint8 else 0

    def floats(*shape):
        return rng.normal(size=shape).astype(np.float32)

    weights = {"b": floats(directions, 8 * UNITS), "p": floats(directions, 3 * UNITS)}
    weights |= {name: floats(directions, batch, UNITS) for name in "hc"}
    weights["lengths"] = np.array([4, 0, 5][:batch], np.int32)
    shape = (directions, 4 * UNITS) if per_column else (directions,)
    for name, rows in (("w", FEATURES), ("r", UNITS)):
        codes = rng.integers(-63, 64, (directions, rows, 4 * UNITS))
        weights[name] = (codes + middle).astype(dtype)
        weights[f"{name}s"] = rng.uniform(0.004, 0.008, shape).astype(np.float32)
        weights[f"{name}z"] = np.full(shape, middle and middle - 3, dtype)
    inputs = {"x": floats(6, batch, FEATURES)}
    listed = ", ".join(name.strip() or '""' for name in optional.split(","))
    node = f"DynamicQuantizeLSTM<hidden_size = {UNITS}, {attributes}>"
    text = f"y, last, memory = com.microsoft.{node}(x, w, r, {listed}, ws, wz, rs, rz)"
    return model_of(text, inputs, ["y", "last", "memory"], **weights), inputs


@pytest.mark.parametrize(
    "options",
    [
        {"attributes": "input_forget = 0"},
        *(
            pytest.param(options, marks=sweep)
            for options in [
                {"attributes": 'direction = "bidirectional"'},
                {"attributes": "input_forget = 1", "dtype": np.uint8, "optional": ", , h, c, "},
                {"attributes": 'direction = "reverse"', "per_column": True, "batch": 2},
                {
                    "attributes": 'direction = "bidirectional", activations = ["Sigmoid", "Tanh", '
                    '"Tanh", "HardSigmoid", "Softsign", "Tanh"], activation_alpha = [0.2], '
                    "activation_beta = [0.5]",
                    "optional": "b, lengths, h, c, p",
                    "batch": 3,
                },
            ]
        ),
    ],
)
def test_it_gives_the_values_of_onnx_runtime(options):
    model, inputs = lstm(**options)
    for ours, theirs in zip(run(model, inputs)[1], by_onnx_runtime(model, inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)


def test_weights_must_fit_the_attributes():
    model, _ = lstm('direction = "forward"')
    next(x for x in model.graph.node[0].attribute if x.name == "hidden_size").i += 1
    with pytest.raises(InvalidModelError, match="do not fit"):
        stagec.onnx.load(model)
