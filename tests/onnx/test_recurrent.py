"""The options of RNN, GRU and LSTM, against ONNX Runtime."""

import numpy as np
import pytest

import stagec.onnx
from tests.helpers import sample
from tests.onnx.texts import assert_agrees, parsed

SWEEP = pytest.mark.sweep
BOTH = 'direction = "bidirectional"'


def model_of(op, attributes):
    directions, rows = 1 + (BOTH in attributes), 5 * {"RNN": 1, "GRU": 3, "LSTM": 4}[op]
    states = ["h", "c"][: 1 + (op == "LSTM")]
    inputs = ", ".join(f"float[{directions}, n, 5] {name}" for name in states)
    results = ["y", *(f"last_{name}" for name in states)]
    text = f"""g (float[t, n, 3] x, int32[n] lengths, {inputs})
        => ({", ".join(f"float[] {name}" for name in results)}) {{
        {", ".join(results)} = {op}<hidden_size = 5, {attributes}>(
            x, w, r, b, lengths, {"h, c, p" if op == "LSTM" else "h"}) }}"""
    shapes = {"w": (rows, 3), "r": (rows, 5), "b": (2 * rows,), "p": (15,)}
    model = parsed(text, **{name: sample(directions, *x) / 2 for name, x in shapes.items()})
    return model, [sample(directions, 3, 5, seed=i) for i in range(len(states))]


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("LSTM", f"{BOTH}, clip = 1.5, input_forget = 1"),
        pytest.param("GRU", 'direction = "reverse", linear_before_reset = 1', marks=SWEEP),
        ("RNN", f'{BOTH}, activations = ["LeakyRelu", "Elu"], activation_alpha = [0.3, 0.6]'),
        pytest.param("GRU", BOTH, marks=SWEEP),
        pytest.param(
            "LSTM",
            'activations = ["HardSigmoid", "ScaledTanh", "Softsign"], '
            "activation_alpha = [0.3, 0.6], activation_beta = [0.4, 0.7]",
            marks=SWEEP,
        ),
        pytest.param(
            "RNN",
            f'{BOTH}, activations = ["Affine", "ThresholdedRelu"], '
            "activation_alpha = [0.3, 0.6], activation_beta = [0.4]",
            marks=SWEEP,
        ),
        pytest.param("RNN", f'{BOTH}, activations = ["Softplus", "Relu"]', marks=SWEEP),
    ],
)
def test_options(op, attributes):
    model, state = model_of(op, attributes)
    assert_agrees(model, [sample(4, 3, 3), np.int32([4, 0, 2]), *state])


def test_a_length_outside_the_sequence_is_refused():
    model, state = model_of("RNN", "clip = 2.0")
    graph = stagec.onnx.load(model)
    graph.finalize()
    for length in (5, -1):
        with pytest.raises(IndexError):
            graph.run([sample(4, 3, 3), np.int32([4, length, 2]), *state])
