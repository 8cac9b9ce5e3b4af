"""Arguments that the functions of F refuse, and forms of them that are seldom used."""

import numpy as np
import pytest

from stagec import (
    AxisError,
    InvalidTypeError,
    InvalidValueError,
    ShapeError,
    Tensor,
    TensorType,
    compilation,
    nn,
)
from stagec import functional as F
from tests.helpers import case, check_all, sample

VECTOR, MATRIX = np.ones(3, np.float32), np.ones((2, 3), np.float32)
IMAGE, FILTERS = np.ones((1, 4, 4), np.float32), np.ones((2, 1, 3, 3), np.float32)

WRONG_TYPES = {
    "an axis must be an int": lambda: F.sum(MATRIX, 1.0),
    "eps must be a number": lambda: F.rms_norm(MATRIX, eps="small"),
    "not a ndarray": lambda: F.buffer_store(VECTOR, 0),
    "at least one tensor, dtype or number": lambda: F.result_type(),
    "finfo needs a float": lambda: F.finfo(F.int8),
    "iinfo needs an integer": lambda: F.iinfo(F.float32),
    "subscripts first": lambda: F.einsum(MATRIX, "ab"),
    "a sequence of tensors": lambda: F.concat(3),
    "at most one ellipsis": lambda: Tensor(MATRIX)[..., ...],
    "chosen by a Python int": lambda: nn.ModuleList([nn.ReLU()])["first"],
    "takes a list of modules": lambda: nn.ModuleList(nn.ReLU()),
}
WRONG_VALUES = {
    "an int or a pair": lambda: F.max_pool2d(IMAGE, (1, 2, 3)),
    "stride must be positive": lambda: F.conv2d(IMAGE, FILTERS, stride=0),
    "half the window": lambda: F.max_pool2d(IMAGE, 2, padding=2),
    "divisor_override cannot be zero": lambda: F.avg_pool2d(IMAGE, 2, divisor_override=0),
    "cannot become int8 without a copy": lambda: F.asarray(VECTOR, F.int8, copy=False),
    "arange cannot be zero": lambda: F.arange(0, 3, 0),
    "no finite length": lambda: F.arange(0.5, F.inf),
    "needs an ellipsis too": lambda: F.einsum("...a->a", MATRIX),
    "destination 0 differ in length": lambda: F.moveaxis(MATRIX, (0, 1), 0),
    "shift .* differ in length": lambda: F.roll(MATRIX, (1, 2, 3), (0, 1)),
    "repeats cannot be negative": lambda: F.repeat(VECTOR, [1, -1, 1]),
    "n cannot be negative": lambda: F.diff(VECTOR, n=-1),
    "not '2021.12'": lambda: Tensor(0).__array_namespace__(api_version="2021.12"),
}
WRONG_SHAPES = {
    "images are": lambda: F.max_pool2d(MATRIX, 2),
    "the weight is": lambda: F.conv2d(IMAGE, MATRIX),
    "one number for each filter": lambda: F.conv2d(IMAGE, FILTERS, MATRIX),
    "of a range are scalars": lambda: F.arange(VECTOR),
    "a triangle needs": lambda: F.tril(VECTOR),
    "need the rank": lambda: F.take_along_axis(MATRIX, [0]),
    "needs 2 starts and sizes": lambda: F.dynamic_slice(MATRIX, [0], [1, 1]),
    "takes no scalars": lambda: F.matmul(VECTOR, 2),
    "a transpose needs": lambda: F.matrix_transpose(VECTOR),
    "do not fit the axes": lambda: F.einsum("abc", MATRIX),
    "cannot extend it": lambda: F.pad(VECTOR[:0], 1, "edge"),
    "looks in a vector": lambda: F.searchsorted(MATRIX, 1),
    "at least one axis": lambda: nn.LayerNorm(()),
    "AdaptiveAvgPool2d needs": lambda: nn.AdaptiveAvgPool2d(1)(Tensor(MATRIX)),
}
WRONG_AXES = {
    "only a vector does not": lambda: F.cumulative_sum(MATRIX),
    "3 axes to contract": lambda: F.tensordot(MATRIX, MATRIX, 3),
    "do not pair up": lambda: F.tensordot(MATRIX, MATRIX, ([0], [0, 1])),
}
REFUSALS = {
    InvalidTypeError: WRONG_TYPES,
    InvalidValueError: WRONG_VALUES,
    ShapeError: WRONG_SHAPES,
    AxisError: WRONG_AXES,
}


@pytest.mark.parametrize(
    ("error", "words"), [(error, words) for error, calls in REFUSALS.items() for words in calls]
)
def test_a_wrong_argument_is_refused(error, words):
    with pytest.raises(error, match=words):
        REFUSALS[error][words]()


@pytest.mark.parametrize(
    ("read", "error", "words"),
    [
        (lambda x, at: x[::at], TypeError, "has no value until"),
        (lambda x, at: x[at * 0.5 : at], InvalidTypeError, "an integer scalar"),
    ],
)
def test_a_slice_needs_whole_ends_and_a_fixed_step(read, error, words):
    with pytest.raises(error, match=words):
        compilation.stage(read)(VECTOR, TensorType("int64", []))


def test_seldom_used_forms():
    x = sample(2, 3)
    cases = [
        case(
            lambda xp, x: xp.pad(x, {-1: (1, 2)}), x, oracle=lambda x: np.pad(x, [(0, 0), (1, 2)])
        ),
        case(lambda xp, x: xp.roll(x, (1, 1), 1), x),
        case(lambda xp, x: xp.diff(x, n=0), x),
        case(lambda xp, x: xp.meshgrid(x[0], x[:, 0], indexing="ij")[1], x),
        case(lambda xp, x: xp.linspace(0, 3, 3, endpoint=None) * x, x),
        case(lambda xp, x: xp.ones_like(x) - xp.zeros_like(x), x),
    ]
    check_all(cases, compiled=False)


def test_layers_that_differ_only_in_an_elementwise_function_do_not_share_a_body():
    class Layer(nn.Module):
        def __init__(self, function):
            self.function = function

        def forward(self, x):
            return self.function(x)

    layers = nn.ModuleList(Layer(function) for function in (F.sin, F.cos, F.sin, F.floor))
    run = compilation.compile(lambda x: [layer(x + 0.5) for layer in layers])(VECTOR)
    expected = [function(VECTOR + 0.5) for function in (np.sin, np.cos, np.sin, np.floor)]
    np.testing.assert_allclose(np.stack(run(VECTOR)), expected, rtol=1e-6)
