"""A chain of derived sizes costs in step with its length: to stage, to store and to call."""

from functools import reduce

import numpy as np
import pytest

import stagec
from stagec import Dim, Tensor, TensorType, compilation
from stagec import functional as F
from stagec.ir import dims

n, m = Dim("n"), Dim("m")
SPECS = TensorType("float32", [n]), TensorType("float32", [m])


def repeated(step, count):
    return lambda x, new: reduce(lambda y, _: step(y, new), range(count), x)


def thinned(x, new):
    """Each size names the one before it twice, and has no closed form."""
    return F.concat([x[::2], x[::3], new])


@pytest.mark.parametrize(
    ("step", "size"),
    [
        (lambda x, new: F.concat([x, new])[-512:], (n + 100 * m).minimum(512)),
        (lambda x, new: F.concat([new, x])[: 3 * m + 1], (n + 100 * m).minimum(3 * m + 1)),
        (lambda x, new: F.repeat(x[::2], 2)[: x.shape[0]], n),
        (lambda x, new: F.concat([x[: x.shape[0] // 2], x[x.shape[0] // 2 :]]), n),
    ],
)
def test_common_chains_have_closed_forms(step, size):
    found = []
    compilation.stage(lambda *xs: found.extend(repeated(step, 100)(*xs).shape))(*SPECS)
    assert found == [size]


@pytest.mark.parametrize(
    ("halve", "size"),
    [
        (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), (n + 1022) // 1024 + 1),
        (lambda x: F.avg_pool2d(x, 2, ceil_mode=True), (n + 1023) // 1024),
        (lambda x: F.conv2d(x, F.ones((1, 1, 3, 3)), stride=2, padding="same"), (n + 1023) // 1024),
    ],
)
def test_the_levels_of_a_u_net_have_closed_forms(halve, size):
    def u_net(x, levels):
        if not levels:
            assert dims.always_equal(x.shape[2], size)
            return x
        up = F.repeat(u_net(halve(x), levels - 1), 2, axis=2)[:, :, : x.shape[2], :1]
        assert dims.always_equal(up.shape[2], x.shape[2])
        return up + x

    compilation.stage(lambda x: u_net(x, 10))(TensorType("float32", [1, 1, n, 4]))


@pytest.mark.sweep
def test_a_chain_without_a_closed_form_is_never_written_out(tmp_path):
    model = repeated(thinned, 24)
    text = str(compilation.stage(model)(*SPECS))
    assert len(text) < 1_000_000
    compilation.parse(text).compile().export(tmp_path / "chain.stagec")
    x, new = np.arange(5000, dtype=np.float32), np.ones(3, np.float32)
    result = stagec.load(tmp_path / "chain.stagec")(x, new)
    np.testing.assert_array_equal(result, model(Tensor(x), Tensor(new)))


def test_a_long_size_is_walked_once():
    def chain(start):
        return reduce(lambda size, _: size // 2 + size // 3 + 7, range(60), start)

    assert dims.evaluate(dims.substitute(chain(n), {"n": m + 1}), {"m": 10**9}) == chain(10**9 + 1)
    assert str(chain(n)).startswith("f(n) + f(n) + ")


@pytest.mark.parametrize("pads", [(1, 0), (2, 0), (3, 1), (4, 2), (5, 1)])
@pytest.mark.parametrize("stride", [1, 2, 3])
def test_ceil_mode_counts_the_windows_that_begin_before_the_padding(pads, stride):
    window, pad = pads

    def rows(extent):
        found = []
        spec = TensorType("float32", [1, 1, extent, 5])
        compilation.stage(
            lambda x: found.extend(F.max_pool2d(x, window, stride, pad, ceil_mode=True).shape)
        )(spec)
        return found[2]

    for extent in range(window, 12):
        count = min(-(-(extent + 2 * pad - window) // stride) + 1, -(-(extent + pad) // stride))
        assert rows(extent) == dims.evaluate(rows(n), {"n": extent}) == count


def test_a_module_may_spell_a_size_in_another_way():
    text = str(compilation.stage(lambda x, new: F.concat([x[::2], new]) + 1)(*SPECS))
    size = str((n + 1) // 2 + m)
    assert size in text
    compilation.parse(text.replace(size, "m + n - n // 2"))
    with pytest.raises(stagec.ParseError, match="not the declared"):
        compilation.parse(text.replace(size, "m + n // 2"))
