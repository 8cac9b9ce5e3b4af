"""`nn.LSTM`, `nn.GRU`, `nn.RNN` and their cells, against PyTorch's formulas."""

import numpy as np
import pytest

import stagec
from stagec import TensorType, compilation, nn
from stagec.errors import InvalidTypeError, InvalidValueError, ShapeError, StagecError
from stagec.graph import ModelGraph
from tests.helpers import assert_close, sample
from tests.nn.helpers import Holder, bodies, chain
from tests.nn.recurrent_oracle import expected, flat, step, weights_for
from tests.onnx.exporting import check_graph


def assert_all_close(results, wanted, dtype="float32"):
    for result, array in zip(results, wanted, strict=True):
        assert_close(result, array, dtype)


def compiled(function, weights, *types):
    return compilation.stage(function)(*types).compile(weights)


def test_weights_have_pytorchs_names_and_shapes():
    layer = nn.LSTM(3, 5, num_layers=2, bidirectional=True, proj_size=2)
    shapes = {name: parameter.shape for name, parameter in layer.named_parameters()}
    kinds = ["weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"]
    ends = ["_l0", "_l0_reverse", "_l1", "_l1_reverse"]
    assert list(shapes) == [kind + end for end in ends for kind in kinds]
    assert [shapes[f"{kind}_l1"] for kind in kinds] == [(20, 4), (20, 2), (20,), (20,), (2, 5)]


def test_one_program_takes_any_length_and_batch():
    layer = nn.LSTM(3, 5, num_layers=2, bidirectional=True, dropout=0.5)
    weights, state = weights_for(layer), TensorType("float32", [4, "batch", 5])
    x = TensorType("float32", ["time", "batch", 3])
    run = compiled(flat(layer), weights, x, state, state)
    for time, batch in [(4, 3), (1, 1), (0, 2), (3, 0)]:
        arrays = sample(time, batch, 3), sample(4, batch, 5), sample(4, batch, 5, seed=1)
        assert_all_close(run(*arrays), expected(layer, weights, *arrays))


@pytest.mark.parametrize(
    ("layer", "time"),
    [
        (nn.GRU(3, 5, bias=False), 4),
        pytest.param(nn.RNN(3, 5, nonlinearity="relu"), 4, marks=pytest.mark.sweep),
        (nn.LSTM(3, 5, proj_size=2), 4),
        (nn.GRU(3, 5, dtype="float16"), 4),
        pytest.param(nn.LSTM(3, 5, dtype="float64"), 4, marks=pytest.mark.sweep),
        pytest.param(nn.GRU(3, 5), 0, marks=pytest.mark.sweep),
        pytest.param(nn.LSTM(3, 5, 2, bidirectional=True, proj_size=2), 4, marks=pytest.mark.sweep),
        pytest.param(nn.LSTM(3, 5, proj_size=2), 0, marks=pytest.mark.sweep),
        pytest.param(nn.LSTM(3, 5, proj_size=2, dtype="bfloat16"), 4, marks=pytest.mark.sweep),
        pytest.param(nn.RNN(0, 5, 2, bidirectional=True), 4, marks=pytest.mark.sweep),
    ],
)
def test_options(layer, time):
    dtype, weights = layer.weight_ih_l0.dtype, weights_for(layer)
    x = sample(time, 2, layer.input_size, dtype=dtype)
    wanted = expected(layer, weights, x.astype(np.float64))
    assert_all_close(compiled(flat(layer), weights, x)(x), wanted, dtype)


def test_batch_first_and_no_batch():
    layer, x, h = nn.GRU(3, 5, batch_first=True), sample(2, 4, 3), sample(1, 2, 5)
    weights = weights_for(layer)
    y, last = expected(layer, weights, x.swapaxes(0, 1), h)
    both = compiled(lambda x, h: [*layer(x, h), *layer(x[1], h[:, 1])], weights, x, h)
    assert_all_close(both(x, h), [y.swapaxes(0, 1), last, y[:, 1], last[:, 1]])


def test_a_cell_is_one_step():
    cell, x, h, c = nn.LSTMCell(3, 5), sample(2, 3), sample(2, 5), sample(2, 5, seed=1)
    weights = weights_for(cell)
    run = compiled(lambda x, h, c: [*cell(x, (h, c)), *cell(x[0])], weights, x, h, c)
    from_zeros = step(cell, weights, "", x[0], np.zeros((2, 5)))
    assert_all_close(run(x, h, c), [*step(cell, weights, "", x, [h, c]), *from_zeros])


def test_layers_of_a_list_share_a_body():
    layers, x = nn.ModuleList([nn.GRU(5, 5) for _ in range(2)]), sample(4, 2, 5)
    model = Holder(lambda m, x: chain([lambda x, f=f: f(x)[0] for f in m.layers], x), layers=layers)
    own = [weights_for(layers[0]), {name: -w for name, w in weights_for(layers[1]).items()}]
    weights = {f"layers.{i}.{name}": w for i in (0, 1) for name, w in own[i].items()}
    staged = compilation.stage(model)(x)
    assert bodies(staged) == 1
    wanted = expected(layers[1], own[1], expected(layers[0], own[0], x)[0])[0]
    assert_close(staged.compile(weights)(x), wanted, "float32")


@pytest.mark.sweep
def test_vmap_makes_more_rows():
    layer, x, h = nn.GRU(3, 5), sample(3, 4, 2, 3), sample(1, 2, 5)
    weights = weights_for(layer)
    run = compiled(stagec.vmap(flat(layer), in_axes=(0, None)), weights, x, h)
    wanted = zip(*(expected(layer, weights, example, h) for example in x), strict=True)
    assert_all_close(run(x, h), map(np.stack, wanted))


@pytest.mark.sweep
def test_a_layer_under_jit():
    layer, x = nn.GRU(3, 5), sample(4, 2, 3)
    weights = weights_for(layer)
    run = stagec.jit(flat(layer), weights=weights)
    assert_all_close(run(x), expected(layer, weights, x))


def test_export_to_onnx():
    layer, x = nn.LSTM(3, 5, bidirectional=True), sample(4, 2, 3)
    staged = compilation.stage(flat(layer))(TensorType("float32", ["time", "batch", 3]))
    check_graph(ModelGraph.from_staged(staged, weights_for(layer)), [x])


@pytest.mark.sweep
def test_the_call_checks_a_state_of_dynamic_sizes():
    layer, x = nn.GRU(3, 5), sample(4, 2, 3)
    run = compiled(layer, weights_for(layer), x, TensorType("float32", ["layers", "batch", 5]))
    for shape in [(2, 2, 5), (1, 3, 5)]:
        with pytest.raises(ShapeError):
            run(x, sample(*shape))


def test_a_checkpoint_with_biases_does_not_fit_a_layer_without():
    with pytest.raises(StagecError, match="bias_hh_l0"):
        compiled(nn.GRU(3, 5, bias=False), weights_for(nn.GRU(3, 5)), sample(4, 3))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: nn.LSTM(3, 0), InvalidValueError, "hidden_size"),
        (lambda x: nn.LSTM(3, 5, proj_size=5), InvalidValueError, "proj_size"),
        (lambda x: nn.GRU(3, 5, dropout=2), InvalidValueError, "dropout"),
        (lambda x: nn.RNN(3, 5, nonlinearity="gelu"), InvalidValueError, "nonlinearity"),
        (lambda x: nn.GRU(2, 5)(x), ShapeError, r"input of GRU must have the shape \[4, 2, 2\]"),
        (lambda x: nn.GRUCell(3, 5)(x), ShapeError, "2 axes, or 1 without a batch"),
        (lambda x: nn.GRU(3, 5)(x > 0), InvalidTypeError, "needs floats"),
        (lambda x: nn.GRU(3, 3)(x, x), ShapeError, r"state h of GRU must have the shape \[1, 2, 3"),
        (lambda x: nn.LSTM(3, 3)(x, x[:1]), InvalidTypeError, r"a pair of tensors, \(h, c\)"),
    ],
)
def test_mistakes_are_named(function, error, message):
    with pytest.raises(error, match=message):
        compilation.stage(function)(sample(4, 2, 3))
