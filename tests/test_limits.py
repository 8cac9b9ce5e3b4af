"""What lies just beyond a limit is refused. tests/stress/test_sizes.py runs what lies at one."""

import re
from functools import reduce
from pathlib import Path

import numpy as np
import pytest

import stagec
import stagec.graph
from stagec import Dim, StagecError, Tensor, TensorType, nn
from stagec import functional as F
from stagec.compilation import as_subgraph, compile, parse, stage
from stagec.ir import limits
from tests.nesting import NESTS, X, deep_size, in_lists, in_modules

SYMBOLIC = TensorType("float32", ["n"])


def test_the_manual_states_every_limit():
    text = (Path(__file__).parents[1] / "docs" / "limits.md").read_text()
    rows = re.findall(r"\| (?:2\*\*(\d+)|([\d,]+)) \| `(\w+)` \|", text)
    stated = {name: 2 ** int(bits) if bits else int(n.replace(",", "")) for bits, n, name in rows}
    assert stated == {name: n for name, n in vars(limits).items() if name.startswith("MAX_")}


@pytest.mark.parametrize("kind", NESTS)
def test_nesting(kind):
    parse(str(stage(NESTS[kind](limits.MAX_NESTING))(X)))
    for depth in (limits.MAX_NESTING + 1, 10**6):
        with pytest.raises(StagecError, match="nest more than 64 deep"):
            stage(NESTS[kind](depth))(X)


def test_a_body_that_was_traced_elsewhere_counts_with_its_depth():
    def level(x, depth):
        return as_subgraph(level, key="level")(x, depth - 1) if depth else -x

    with pytest.raises(StagecError, match="nest more than 64 deep"):
        stage(lambda x: [level(x, depth) for depth in range(100)])(X)


def test_trees():
    def program(tree):
        return as_subgraph(lambda t: F.cond(True, lambda u: u, lambda u: u, t))(tree)

    stage(stagec.vmap(program))(in_lists(limits.MAX_TREE_DEPTH))
    with pytest.raises(StagecError, match="nests more than 64 deep"):
        stage(lambda tree: X)(in_lists(limits.MAX_TREE_DEPTH + 1))
    with pytest.raises(StagecError, match="nests more than 64 deep"):
        stage(lambda: in_lists(limits.MAX_TREE_DEPTH + 1))()


@pytest.mark.parametrize("make", [Tensor, F.asarray, lambda data: Tensor(X)[data]])
def test_numbers_in_endless_lists(make):
    endless = []
    endless.append(endless)
    for data in (endless, in_lists(5000, 1)):
        with pytest.raises(StagecError):
            make(data)
        with pytest.raises(StagecError):
            stage(lambda data=data: make(data))()


def test_modules():
    assert len(stage(in_modules(limits.MAX_MODULE_DEPTH))(X).weights) == 1
    with pytest.raises(StagecError, match="modules nest more than 150 deep"):
        stage(in_modules(limits.MAX_MODULE_DEPTH + 1))(X)


def test_sites_that_multiply_their_weights():
    def level(x, depth):
        if not depth:
            return x + F.constant_external("w", TensorType("float32", [2]), is_placeholder=True)
        for prefix in "ab":
            x = as_subgraph(level, prefix=prefix, key="level")(x, depth - 1)
        return x

    with pytest.raises(StagecError, match="more than 1,000,000 times"):
        compile(level)(X, 40)


def test_onnx_export(tmp_path):
    graph = stagec.graph.trace(NESTS["branches"](limits.MAX_ONNX_CONTROL_DEPTH + 1), X)
    with pytest.raises(StagecError, match="nest more than 30 deep"):
        graph.export_onnx(tmp_path / "deep.onnx")


SIZES = {
    "more than 64 deep": lambda n: deep_size(n, limits.MAX_SIZE_DEPTH + 1),
    "more than 10,000 terms": lambda n: sum(n // k for k in range(2, 103)) ** 2,
    "more than 1,000,000 factors": lambda n: sum(n // k for k in range(2, 92)) ** 2 * n**250,
    "more than 256 dims": lambda n: n**10**12,
    "does not fit in 64 bits": lambda n: n * 2**70,
}


@pytest.mark.parametrize("message", SIZES)
def test_symbolic_sizes(message):
    with pytest.raises(StagecError, match=message):
        compile(lambda x: x * SIZES[message](x.shape[0]))(SYMBOLIC)


def test_the_sizes_of_a_pool_over_symbolic_images_are_within_the_limits():
    def pooled(x):
        return F.max_pool2d(F.reshape(F.stack([x, -x], axis=2), (-1, 2, *x.shape[2:])), 2, 1, 1)

    x = np.arange(2 * 3 * 4 * 5, dtype=np.float32).reshape(2, 3, 4, 5)
    run = compile(pooled)(TensorType("float32", ["batch", Dim("c", max=5), "h", "w"]))
    np.testing.assert_array_equal(run(x), pooled(Tensor(x)))


def test_bounds_beyond_floats_widen():
    assert (Dim("n", max=2**62) ** 20 + Dim("m")).max is None
    assert compile(F.negative)(TensorType("float32", [Dim("n", max=10**400)]))(X)[0].item() == -1


def test_slices_of_slices_do_not_nest():
    run = compile(lambda x: reduce(lambda y, _: y[1:], range(100), x))(SYMBOLIC)
    for size in (3, 103):
        x = np.arange(size, dtype=np.float32)
        assert run(x).tolist() == x[100:].tolist()


def test_a_long_sum_of_dims_can_be_read_again():
    specs = [TensorType("float32", [f"n{i}"]) for i in range(150)]
    staged = stage(F.concat)(specs)
    assert str(parse(str(staged))) == str(staged)


def test_a_new_model_does_not_search_all_the_earlier_ones():
    searches = []

    class Counted(nn.Linear):
        def _members(self):
            searches.append(self)
            return super()._members()

    sites = [as_subgraph(Counted(2, 2), prefix=f"{i}.") for i in range(100)]
    assert len(stage(lambda x: reduce(lambda y, site: site(y), sites, x))(X).weights) == 200
    assert len(searches) < 15 * len(sites)
