import jax
import numpy as np
import pytest

from stagec import ShapeError, StagecError, TensorType, compilation, nn
from tests.nn.helpers import run


def sample(*shape):
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


def assert_close(actual, expected):
    assert (actual.dtype, actual.shape) == (np.float32, expected.shape)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def standardized(x, axes, eps):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


@pytest.mark.parametrize("shape", [(3,), (2, 4, 3)])
def test_linear(shape):
    x = sample(*shape)
    result, w = run(nn.Linear(3, 5), x)
    assert_close(result, x @ w["weight"].T + w["bias"])


def test_embedding():
    indices = np.array([[4, 0], [1, 4]])
    result, w = run(nn.Embedding(5, 3, padding_idx=0), indices)
    assert_close(result, w["weight"][indices])


@pytest.mark.parametrize(("shape", "axes"), [(5, -1), ((3, 5), (-2, -1))])
def test_layer_norm_and_rms_norm(shape, axes):
    x = sample(2, 3, 5)
    result, w = run(nn.LayerNorm(shape, eps=0.1), x)
    assert_close(result, standardized(x, axes, 0.1) * w["weight"] + w["bias"])
    tiny = x * 1e-4
    result, w = run(nn.RMSNorm(shape), tiny)
    mean_square = np.mean(tiny**2, axes, keepdims=True)
    assert_close(result, tiny / np.sqrt(mean_square + 2.0**-23) * w["weight"])


@pytest.mark.parametrize(
    ("options", "padding"),
    [
        ({"stride": (2, 1), "padding": (1, 2), "groups": 2}, [(1, 1), (2, 2)]),
        ({"padding": "same", "dilation": (1, 2)}, "SAME"),
        ({"padding": "valid"}, "VALID"),
    ],
)
def test_conv2d(options, padding):
    x, layer = sample(2, 4, 7, 6), nn.Conv2d(4, 6, (2, 3), **options)
    result, w = run(layer, x)
    expected = jax.lax.conv_general_dilated(
        x,
        w["weight"].astype(np.float32),
        layer.stride,
        padding,
        rhs_dilation=layer.dilation,
        feature_group_count=layer.groups,
    )
    assert_close(result, np.asarray(expected) + w["bias"][:, None, None])
    unbatched = compilation.stage(layer)(x[0])._program.entry.results[0]
    assert unbatched.shape == expected.shape[1:]


def test_batch_norm():
    x = sample(2, 3, 4, 5)
    result, weights = run(nn.BatchNorm2d(3, eps=0.1), x)
    w = {name: array[:, None, None] for name, array in weights.items()}
    normalized = (x - w["running_mean"]) / np.sqrt(w["running_var"] + 0.1)
    assert_close(result, normalized * w["weight"] + w["bias"])
    result, _ = run(nn.BatchNorm2d(3, affine=False, track_running_stats=False), x)
    assert_close(result, standardized(x, (0, 2, 3), 1e-5))


def test_names_layouts_and_dtypes():
    model = nn.Sequential(
        nn.Conv2d(4, 6, 3, groups=2, bias=False, dtype="bfloat16"),
        nn.LayerNorm(2, bias=False, dtype="bfloat16"),
        nn.RMSNorm(2, elementwise_affine=False),
        nn.Linear(2, 3, dtype="bfloat16"),
    )
    staged = compilation.stage(model)(TensorType("bfloat16", ["batch", 4, 4, 4]))
    assert {name: str(type) for name, type in staged.weights.items()} == {
        "0.weight": "bfloat16[6, 2, 3, 3]",
        "1.weight": "bfloat16[2]",
        "3.weight": "bfloat16[3, 2]",
        "3.bias": "bfloat16[3]",
    }
    assert str(staged._program.entry.results[0].type) == "bfloat16[batch, 6, 2, 3]"


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(3, 2), [2, 4]),
        (nn.LayerNorm(3, elementwise_affine=False), [2, 4]),
        (nn.RMSNorm((2, 3)), [3, 2]),
        (nn.BatchNorm2d(3), [2, 1, 4, 4]),
        (nn.BatchNorm2d(3), [3, 4, 4]),
    ],
)
def test_an_input_of_the_wrong_shape(layer, shape):
    with pytest.raises(ShapeError) as caught:
        compilation.stage(layer)(TensorType("float32", shape))
    assert caught.value.location.file == __file__


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Linear(2.0, 3), "in_features"),
        (lambda: nn.Linear(2, 3, dtype="complex64"), "dtype"),
        (lambda: nn.Conv2d(3, 4, 1, groups=2), "groups"),
        (lambda: nn.Conv2d(3, 4, (1, 2, 3)), "kernel_size"),
        (lambda: nn.Conv2d(3, 4, 3, stride=2, padding="same"), "stride"),
        (lambda: nn.Conv2d(3, 4, 3, padding_mode="mirror"), "padding_mode"),
        (lambda: nn.Parameter(["batch"]), "fixed sizes"),
        (lambda: nn.Parameter(np.zeros(2)), "not data"),
        (lambda: nn.Sequential([nn.Linear(2, 2)]), "module or a function"),
        (lambda: nn.ModuleList([nn.Linear]), "instance"),
        (lambda: nn.ModuleList()[0], "no layer 0"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(StagecError, match=message):
        build()
