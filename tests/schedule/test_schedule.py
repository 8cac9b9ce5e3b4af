"""Speed without a stopwatch: counts of kernels, and bytes of arenas and weights."""

from functools import partial

import numpy as np
import pytest

import stagec
from stagec import BufferType, TensorType, compilation
from stagec import functional as F
from stagec.compiler import driver
from stagec.compiler.lowering.machine import assembly_of

X = TensorType("float32", [32, 64])


def weight(name, *shape):
    return F.constant_external(name, TensorType("float32", shape), is_placeholder=True)


def compiled(fn, *specs):
    return driver.compile_module(compilation.stage(fn)(*specs)._program)


def block(x):
    hidden = F.gelu(F.layer_norm(x) @ weight("up", 64, 256) + weight("bias", 256))
    return x + hidden @ weight("down", 256, 64)


def stack(layers):
    def model(x):
        for layer in range(layers):
            x = compilation.as_subgraph(block, prefix=f"{layer}.")(x)
        return x

    return model


def composed_norm(x):
    centered = x - F.mean(x, axis=-1, keepdims=True)
    return centered / F.sqrt(F.mean(centered**2, axis=-1, keepdims=True) + 1e-5)


@pytest.mark.parametrize(
    ("kernels", "fn"),
    [
        (1, lambda x: F.exp(F.reshape(x.T, (8, -1))[1:] * 2) + 1),
        (1, lambda x: F.take(x, np.array([5, 1, 5]), axis=0)[:, ::2] + 1),
        (1, composed_norm),
        (1, lambda x: F.softmax(x * 2 + x[0])),
        (1, lambda x: F.relu(F.reshape(x @ weight("w", 64, 64), (32, 8, 8))).mT),
        (2, lambda x: F.silu(x @ weight("a", 64, 64)) * (x @ weight("b", 64, 64))),
        (2, lambda x: (y := x @ weight("w", 64, 64), F.relu(y))),
        (2, lambda x: F.exp(x[0]) + x),
        (3, block),
    ],
)
def test_kernel_count(kernels, fn):
    assert compiled(fn, X).stats.kernels == kernels


def test_depth_adds_no_kernels_and_no_memory():
    few, many = compiled(stack(3), X), compiled(stack(48), X)
    assert many.stats.kernels == few.stats.kernels == 3
    assert many.plan({}).arena_bytes == few.plan({}).arena_bytes
    assert assembly_of(many).count("vfmadd") == assembly_of(few).count("vfmadd")


def test_equal_kernels_are_emitted_once_without_shared_bodies():
    run = compilation.compile(stack(6), allow_subgraphs=False)(X)
    assert run.stats.kernels == 3


def test_a_cache_is_updated_in_place():
    def step(cache, x, position):
        cache[:, :, position : position + 1] = x
        return F.attention(x, cache, cache, kv_length=position + 1)

    cache, x = BufferType("float32", [1, 4, 4096, 64]), TensorType("float32", [1, 4, 1, 64])
    assert compiled(step, cache, x, TensorType("int64", [])).plan({}).arena_bytes <= 64


def test_a_read_before_a_write_saves_only_what_it_needs():
    def swap(cache):
        first, second = +cache[0], +cache[1]
        cache[0], cache[1] = second, first

    spec = BufferType("float32", [1000, 16])
    assert compiled(swap, spec).plan({}).arena_bytes == 2 * 64
    cache = np.arange(16000, dtype=np.float32).reshape(1000, 16)
    compilation.compile(swap)(spec)(cache)
    assert cache[:3, 0].tolist() == [16, 0, 32]


def test_weights_passed_as_operands_are_packed_for_each_site():
    @compilation.as_subgraph
    def layer(x, w):
        return x @ w

    @compilation.as_subgraph
    def pair(x, first, second):
        return layer(layer(x, first), second)

    def model(x):
        a, b = weight("a", 64, 64), weight("b", 64, 64)
        return pair(pair(x, a, b), b, b)

    staged = compilation.stage(model)(X)
    assert driver.lower_to(staged._program, "prepare").count("stage.packed_matmul") == 1
    a, b = np.roll(np.eye(64, dtype=np.float32), 1, 1), 2 * np.eye(64, dtype=np.float32)
    x = np.arange(32 * 64, dtype=np.float32).reshape(32, 64)
    np.testing.assert_array_equal(staged.compile({"a": a, "b": b})(x), np.roll(x, 1, 1) * 8)


def test_long_chains_and_wide_concats_need_no_deep_recursion():
    def long(x):
        for _ in range(1500):
            x = x[::-1] + 1
        return F.concat([x[i % 4 :][:1] for i in range(200)])

    x = np.arange(4, dtype=np.float32)
    np.testing.assert_array_equal(compilation.compile(long)(x)(x), np.tile(x + 1500, 50))


def test_a_failed_index_check_stops_later_writes():
    def update(log, table, i):
        log[0] = 1
        log[1] = table[i]
        log[2] = 3

    log, table = np.zeros(3, np.float32), np.float32([7, 8])
    run = compilation.compile(update)(BufferType("float32", [3]), table, np.array(0))
    with pytest.raises(IndexError, match="index 2 is out of range for an axis of size 2"):
        run(log, table, np.array(2))
    assert log.tolist() == [1, 0, 0]
    run(log, table, np.array(-1))
    assert log.tolist() == [1, 8, 3]


def test_a_result_too_large_to_allocate_is_an_error():
    x = np.ones(1, np.float32)
    with pytest.raises(stagec.OutOfMemoryError, match="a result"):
        compilation.compile(lambda x: F.broadcast_to(x, (2**50,)))(x)(x)


def test_every_step_is_timed_and_dumped(tmp_path, monkeypatch):
    monkeypatch.setenv("STAGEC_DUMP_DIR", str(tmp_path))
    run = compilation.compile(block, name="../a name/")(X)
    (folder,) = tmp_path.iterdir()
    dumps = sorted(folder.iterdir())
    assert [path.stem[3:] for path in dumps] == list(run.stats.times) == list(driver.STEP_NAMES)
    assert dumps[-1].read_text() == run.assembly()


def test_a_module_whose_weights_are_laid_out_is_refused():
    staged = compilation.stage(stack(2))(X)
    late = compilation.parse(driver.lower_to(staged._program, "prepare"))
    with pytest.raises(stagec.UnsupportedError, match="compile the module as it was staged"):
        late.compile()


def test_the_pipeline_starts_from_the_text_of_a_decomposed_module():
    staged = compilation.stage(stack(2))(X)
    rng = np.random.default_rng(0)
    weights = {name: rng.random(type.shape, np.float32) for name, type in staged.weights.items()}
    x = rng.random(X.shape, np.float32)
    resumed = compilation.parse(driver.lower_to(staged._program, "decompose")).compile(weights)
    np.testing.assert_array_equal(resumed(x), staged.compile(weights)(x))


@pytest.mark.parametrize(
    "step",
    [
        lambda xp, x: x + xp.pad(x[1:], ((1, 0), (0, 0))),
        lambda xp, x: xp.reshape(x.T, x.shape),
    ],
    ids=["masks", "divisions"],
)
def test_a_chain_whose_fused_code_would_double_at_each_step_is_cut(step):
    def chain(xp, x):
        for _ in range(20):
            x = step(xp, x)
        return x

    x = np.arange(6 * 35).reshape(6, 35)
    run = compilation.compile(lambda x: chain(F, x))(x)
    np.testing.assert_array_equal(run(x), chain(np, x))
    assert len(run.assembly().splitlines()) < 10_000


def test_a_symbolic_size_may_be_halved_many_times():
    def pyramid(xp, x):
        for _ in range(24):
            x = xp.pad(x, 2)[::2]
        return x

    x = np.arange(100, dtype=np.float32)
    run = compilation.compile(lambda x: pyramid(F, x + 1))(TensorType("float32", ["n"]))
    np.testing.assert_array_equal(run(x), pyramid(np, x + 1))


def test_convolution_takes_its_bias_and_activation():
    def layer(x):
        return F.relu(F.conv2d(x, weight("w", 8, 2, 3, 3), weight("b", 8), padding=1, groups=2))

    assert compiled(layer, TensorType("float32", ["n", 4, "h", "w"])).stats.kernels == 1


def test_images_stay_channels_last_across_shared_bodies():
    def residual(x):
        y = F.relu(F.conv2d(x, weight("a", 8, 8, 3, 3), padding=1))
        return F.max_pool2d(F.concat([y, x], axis=1), 1)[:, :8] * 0 + F.relu(y + x)

    def plain(x):
        return F.relu(F.conv2d(x, weight("a", 8, 8, 3, 3), padding=1) + x)

    def model(body, x):
        for layer in range(3):
            x = compilation.as_subgraph(body, prefix=f"{layer}.")(x)
        return x

    x = np.random.default_rng(0).standard_normal((2, 8, 5, 6), np.float32)
    staged = compilation.stage(lambda x: model(plain, x))(x)
    steps = driver.lower_to(staged._program, "schedule")
    assert steps.count("call") == 3
    assert staged.compile().stats.kernels == 3  # Into channels-last, the block, and back.
    weights = {f"{i}.a": np.full((8, 8, 3, 3), 0.01 * i, np.float32) for i in range(3)}
    for body in (plain, residual):
        shared, inlined = (
            compilation.compile(partial(model, body), weights, allow_subgraphs=allow)(x)(x)
            for allow in (True, False)
        )
        np.testing.assert_allclose(shared, inlined, rtol=1e-5)


def test_a_bias_goes_to_its_matmul_and_attention_stores_what_the_next_one_reads():
    def layer(x):
        heads = (x @ weight("in", 64, 64) + weight("bias", 64)).reshape(1, 32, 4, 16)
        q = F.permute_dims(heads, (0, 2, 1, 3))
        mixed = F.permute_dims(F.attention(q, q, q), (0, 2, 1, 3)).reshape(32, 64)
        return F.layer_norm(mixed @ weight("out", 64, 64) + x)

    program = compilation.stage(layer)(X)._program
    assert driver.lower_to(program, "schedule").count("kernel 'matmul+add'") == 2
    assert "1x4x32x16" not in "".join(
        line for line in driver.lower_to(program, "fuse").splitlines() if "func.func" in line
    )
