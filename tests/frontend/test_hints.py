"""What users of other libraries write by habit gets one of our errors, with the way out."""

import inspect
import pickle
import re

import jax.numpy as jnp
import numpy as np
import pytest

import stagec
from stagec import StagecError, Tensor, TensorType, compilation, nn
from stagec import functional as F
from stagec.frontend import hints

ROWS = TensorType("float32", ["n", 4])
HEADS = np.ones((2, 1, 3, 4), np.float32)
FUNCTIONS = [name for name in F.__all__ if inspect.isfunction(getattr(F, name))]


@pytest.mark.parametrize(
    ("mistake", "builtin", "way_out"),
    [
        (lambda x: F.softmax(x, dim=-1), TypeError, "softmax(x, axis=-1): write axis= for dim="),
        (lambda x: x.sum(dim=1, keepdim=True), TypeError, "write keepdims= for keepdim="),
        (lambda x: F.permute_dims(x, dims=(1, 0)), TypeError, "write axes= for dims="),
        (lambda x: F.attention(x, x, x, is_causal=True), TypeError, "write causal= for"),
        (lambda x: x.mean(1, True), TypeError, "keepdims=False): too many positional"),
        (lambda x: F.where(x > 0), TypeError, "missing a required"),
        (lambda x: F.relu(x, dim=0), TypeError, "there is no argument 'dim'"),
        (lambda x: Tensor(1, requires_grad=False), TypeError, "Tensor(data, dtype=None, device"),
        (lambda x: nn.Linear(4, 4, device="cpu"), TypeError, "Linear(in_features, out_features"),
        (lambda x: stagec.vmap(F.relu, in_dims=0), TypeError, "write in_axes= for in_dims="),
        (lambda x: compilation.compile(F.relu, ROWS), TypeError, "compile(fn)(*specs)"),
        (lambda x: compilation.stage(F.relu, x), TypeError, "stage(fn)(*specs)"),
        (lambda x: x.to(F.float16), TypeError, "x.astype(dtype)"),
        (lambda x: x.to("float16"), TypeError, "x.astype(dtype)"),
        (lambda x: x.to("cpu"), TypeError, "DeviceRef.parse"),
        (lambda x: F.zeros(2, 3), TypeError, "zeros((2, 3))"),
        (lambda x: TensorType([2], "float32"), TypeError, "TensorType('float32', (2, 3))"),
        (lambda x: TensorType("float32", [None]), TypeError, "has a name"),
        (lambda x: TensorType("float32", [-1]), ValueError, "has a name"),
        (lambda x: F.attention(*[HEADS] * 3, np.ones((2, 3), int)), TypeError, "None, :] != 0"),
        (lambda x: stagec.load_weights("owner/model"), ValueError, "snapshot_download"),
        (lambda x: x.view(-1), AttributeError, "x.reshape"),
        (lambda x: x.softmax(-1), AttributeError, "use F.softmax"),
        (lambda x: x.masked_fill(x > 0, 0), AttributeError, "F.where(mask, value, x)"),
        (lambda x: x.add_(1), AttributeError, "keep its result"),
        (lambda x: x.nothing, AttributeError, "no attribute 'nothing'"),
        (lambda x: F.cat([x, x]), AttributeError, "use F.concat"),
        (lambda x: stagec.compile, AttributeError, "stagec.compilation"),
        (lambda x: stagec.float32, AttributeError, "functional as F"),
        (lambda x: nn.Sequential().state_dict(), AttributeError, "named_parameters()"),
        (lambda x: nn.ReLU().load_state_dict({}), AttributeError, "weights=..."),
    ],
)
def test_a_mistake_is_explained_at_its_line(mistake, builtin, way_out):
    for attempt in (lambda: mistake(Tensor.ones((2, 4))), lambda: compilation.stage(mistake)(ROWS)):
        with pytest.raises(builtin, match=re.escape(way_out)) as caught:
            attempt()
        assert caught.value.location == (__file__, mistake.__code__.co_firstlineno)


def test_every_function_refuses_an_unknown_keyword_and_still_pickles():
    for name in FUNCTIONS:
        function = getattr(F, name)
        with pytest.raises(stagec.InvalidTypeError, match="no argument 'out'"):
            function(out=None)
        assert pickle.loads(pickle.dumps(function)) is function


def test_a_type_error_of_the_users_own_passes_through():
    with pytest.raises(TypeError) as caught:
        F.cond(True, lambda: len(1), lambda: 0)
    assert not isinstance(caught.value, StagecError)


def test_the_ways_out_name_what_exists():
    for owner, name in re.findall(r"\b(F|nn|x)\.(\w+)", inspect.getsource(hints)):
        assert hasattr({"F": F, "nn": nn, "x": Tensor}[owner], name)


def test_a_numpy_table_under_a_traced_index():
    with pytest.raises(stagec.CaptureError, match=re.escape("F.asarray(array)[index]")):
        compilation.stage(lambda i: HEADS[i])(TensorType("int64", [2]))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_jax_takes_any_result_without_a_copy(dtype):
    run = compilation.compile(lambda x: x + 1)(TensorType(dtype, ["n"]))
    for size in [*range(1, 20), 40_000, 600_000]:
        ones = np.ones(size, dtype)
        for tensor in (run(ones), Tensor(ones + ones)):
            assert (np.asarray(jnp.from_dlpack(tensor, copy=False)) == 2).all()


def test_read_only_memory_goes_back_to_jax():
    assert jnp.from_dlpack(Tensor.from_dlpack(jnp.arange(3))).tolist() == [0, 1, 2]


def test_a_compiled_function_shows_its_types():
    assert repr(compilation.compile(F.relu)(ROWS)) == "<CompiledFunction relu(float32[n, 4])>"
