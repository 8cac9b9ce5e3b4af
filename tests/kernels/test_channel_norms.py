"""Group and instance norms: their functions, layers, kernels and ONNX forms."""

import numpy as np
import pytest

from stagec import InvalidValueError, ShapeError, TensorType, compilation, nn, vmap
from stagec import functional as F
from stagec.compiler.driver import lower_to
from stagec.runtime.target import VECTOR_LEVELS
from tests.helpers import assert_close, case, check, check_all, sample
from tests.kernels.harness import Compiled
from tests.nn.helpers import run
from tests.onnx.exporting import check_export, op_types


def per_channel(values, x):
    return np.reshape(values, (-1, *[1] * (x.ndim - 2)))


def normalized(x, groups, weight=1, bias=0, eps=1e-5):
    rows = x.astype(np.float64).reshape(len(x), groups, -1)
    y = (rows - rows.mean(-1, keepdims=True)) / np.sqrt(rows.var(-1, keepdims=True) + eps)
    return y.reshape(x.shape) * per_channel(weight, x) + per_channel(bias, x)


def grouped(groups, x, *affine):
    return case(
        lambda F, x, *affine: F.group_norm(x, groups, *affine),
        x,
        *affine,
        oracle=lambda x, *affine: normalized(x, groups, *affine),
    )


def channels_last(groups):
    """A norm between pools that do nothing, on images that come and go channels-last."""

    def model(x):
        y = F.group_norm(F.max_pool2d(F.permute_dims(x, (0, 3, 1, 2)), 1), groups)
        return F.permute_dims(y, (0, 2, 3, 1))

    return model


def test_any_rank_and_dtype():
    weight, bias = sample(6), sample(6, seed=1)
    check_all(
        [
            grouped(2, sample(3, 6), weight),
            grouped(3, sample(2, 6, 3, 2, 5), weight, bias),
            grouped(1, sample(1, 6, 11, dtype="float16")),
            grouped(2, sample(1, 6, 11, dtype="float64")),
            grouped(2, sample(1, 6, 11, dtype="int32") + np.int32(2**30)),
            case(
                lambda F, x, bias: F.instance_norm(x, bias=bias, eps=0.5),
                sample(2, 6, 9),
                bias,
                oracle=lambda x, bias: normalized(x, 6, 1, bias, 0.5),
            ),
        ]
    )


def test_sizes_may_be_dims_and_empty():
    def both(x):
        return F.group_norm(x, 2), F.instance_norm(x)

    compiled = compilation.compile(both)(TensorType("float32", ["n", "c", "length"]))
    for x in (sample(2, 4, 1), sample(1, 6, 16_500)):
        for actual, groups in zip(compiled(x), (2, x.shape[1]), strict=True):
            assert_close(actual, normalized(x, groups), "float32")
    for shape in [(0, 2, 3), (2, 0, 3), (2, 2, 0)]:
        assert [y.shape for y in compiled(sample(*shape))] == [shape] * 2
    with pytest.raises(ShapeError, match="do not split into 2 groups"):
        compiled(sample(1, 3, 4))


@pytest.mark.cpu_only
@pytest.mark.parametrize("level", VECTOR_LEVELS)
def test_both_layouts_are_accurate_far_from_zero(level):
    x = sample(2, 30, 17, 19) + np.float32(3000)
    x[1, 0, 3, 3], x[1, 10:20] = np.inf, 1e30
    with np.errstate(invalid="ignore"):
        expected = normalized(x, 3)

    def both(first, last):
        return F.group_norm(first, 3), channels_last(3)(last)

    last = x.transpose(0, 2, 3, 1)
    results = Compiled(both, x.shape, last.shape, level=level)(x, last)
    for actual in (results[0], results[1].transpose(0, 3, 1, 2)):
        np.testing.assert_allclose(actual[0], expected[0], atol=2e-6)
        assert np.isnan(actual[1, :10]).all()
        assert not actual[1, 10:20].any()


def test_running_statistics():
    def oracle(x, mean, variance, weight):
        return (x - per_channel(mean, x)) * per_channel(weight / np.sqrt(variance + 1e-5), x)

    operands = sample(2, 3, 4), sample(3), abs(sample(3, seed=1)), sample(3, seed=2)
    check(
        lambda F, *given: F.instance_norm(*given, use_input_stats=False), *operands, oracle=oracle
    )


def test_vmap():
    x, weights = sample(3, 2, 4, 9), sample(3, 4)
    own = vmap(lambda x, weight: F.group_norm(x, 2, weight))(x, weights)
    expected = [normalized(image, 2, weight) for image, weight in zip(x, weights, strict=True)]
    assert_close(own, np.stack(expected), "float32")
    assert_close(
        vmap(F.instance_norm)(x), normalized(x.reshape(6, 4, 9), 4).reshape(x.shape), "float32"
    )


def test_layers():
    x = sample(2, 4, 3, 3)
    result, w = run(nn.GroupNorm(2, 4, 0.1), x)
    assert_close(result, normalized(x, 2, w["weight"], w["bias"], 0.1), "float32")
    result, w = run(nn.InstanceNorm3d(2), x)
    assert not w
    assert_close(result, normalized(x[None], 2)[0], "float32")
    result, w = run(nn.InstanceNorm2d(4, affine=True, track_running_stats=True), x)
    w = {name: per_channel(values, x) for name, values in w.items()}
    scale = w["weight"] / np.sqrt(w["running_var"] + 1e-5)
    assert_close(result, (x - w["running_mean"]) * scale + w["bias"], "float32")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: F.group_norm(x, 4), ShapeError, "do not split into 4 groups"),
        (lambda x: F.group_norm(x, 0), InvalidValueError, "groups must be positive"),
        (lambda x: F.group_norm(x[0, 0], 1), ShapeError, "batch, channels"),
        (lambda x: F.group_norm(x, 2, sample(2)), ShapeError, "weight needs one number for each"),
        (lambda x: F.instance_norm(x[0]), ShapeError, "batch, channels, length"),
        (lambda x: F.instance_norm(x, use_input_stats=False), InvalidValueError, "running_mean"),
        (lambda x: nn.GroupNorm(4, 6), InvalidValueError, "4 groups do not divide 6"),
        (lambda x: nn.InstanceNorm3d(6)(x), ShapeError, r"needs \[N, C, D, H, W\]"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        compilation.stage(call)(sample(2, 6, 5))


def test_export():
    def both(x, weight):
        return F.group_norm(x, 2, weight, weight), F.instance_norm(x, weight=weight)

    assert "InstanceNormalization" in op_types(check_export(both, sample(2, 4, 3, 5), sample(4)))


@pytest.mark.cpu_only
def test_an_instance_norm_between_reshapes_runs_as_a_group_norm():
    weight, bias = sample(2), sample(2, seed=1)

    def exported(x):
        rows = F.max_pool2d(x, 1).reshape(2, 2, -1)
        y = F.instance_norm(rows, weight=weight, bias=bias).reshape(x.shape)
        return F.max_pool2d(F.relu(y), 1)

    x = sample(2, 8, 3, 5)
    staged = compilation.stage(exported)(x)
    assert "tensor<2x15x8xf32>" in lower_to(staged._program, "decompose")  # It is channels-last.
    expected = normalized(x, 2, weight.repeat(4), bias.repeat(4))
    assert_close(staged.compile()(x), np.maximum(expected, 0), "float32")


def test_a_hand_written_norm_between_convolutions_is_an_instance_norm():
    def model(x, filters):
        y = F.conv1d(x, filters)
        centered = y - F.mean(y, axis=-1, keepdims=True)
        variance = F.mean(centered * centered, axis=-1, keepdims=True)
        return F.conv1d(centered / F.sqrt(variance + 1e-5), filters)

    x, filters = sample(2, 16, 40), sample(16, 16, 1)
    staged = compilation.stage(model)(x, filters)
    assert "stage.instance_norm" in lower_to(staged._program, "recognize")
    expected = filters[..., 0] @ normalized(filters[..., 0] @ x, 16)
    assert_close(staged.compile()(x, filters), expected.astype(np.float32))
