"""Which numbers a key gives: JAX's, and the same on every path."""

import numpy as np
import pytest

import stagec
from stagec import Tensor, TensorType, cache, compilation, random
from stagec import functional as F
from stagec.runtime.target import VECTOR_LEVELS
from tests.helpers import sample
from tests.kernels.harness import Compiled
from tests.reference import interpret

KEY = TensorType("uint32", [2])
SOME_KEY = np.uint32([0x9E3779B9, 0xFFFFFFFF])


def assert_same_bits(results, expected):
    for actual, wanted in zip(map(np.asarray, results), map(np.asarray, expected), strict=True):
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
        assert actual.tobytes() == wanted.tobytes()


def draws(key, rows):
    """The draws that are the same to the last bit on every target."""
    return [
        random.split(key, rows),
        random.bits(key, (rows, 3), "uint64"),
        random.uniform(key, (rows, 7), minval=-3, maxval=0.7),
        random.normal(key, (rows, 7)),
    ]


def test_the_published_vector_of_threefry():
    key, counter = np.uint32([0x13198A2E, 0x03707344]), 0x243F6A88_85A308D3
    assert random.fold_in(key, counter).tolist() == [0xC4923A9C, 0x483DF7A0]


@pytest.mark.sweep
def test_a_key_gives_the_numbers_of_jax():
    import jax

    logits, p = sample(5, 9, 4), np.float32([0, 0.3, 1])

    def program(library, key):
        exact = [library.split(key), library.split(key, (2, 3)), library.fold_in(key, 12)]
        exact += [library.bits(key, (3, 11), f"uint{width}") for width in (8, 16, 32, 64)]
        exact += [library.uniform(key, (37,), f) for f in ("bfloat16", "float16", "float32", "f8")]
        exact += [library.bernoulli(key, p), library.bernoulli(key, p, (20, 3))]
        exact += [library.categorical(key, logits, 1), library.categorical(key, logits[0])]
        exact += [library.categorical(key, logits[:1], -2, (3, 2, 4))]
        close = [library.normal(key, (999,), dtype) for dtype in ("float32", "float64")]
        return exact, [*close, library.uniform(key, (99, 3), "float32", -2, p)]

    exact, close = compilation.compile(lambda key: program(random, key))(KEY)(SOME_KEY)
    with jax.enable_x64():
        their_exact, their_close = jax.jit(lambda key: program(jax.random, key))(SOME_KEY)
        for seed in (0, 42, -1, 2**40 + 5):
            assert_same_bits([random.key(seed)], [jax.random.PRNGKey(seed)])
    assert_same_bits(exact, their_exact)
    for actual, expected, limit in zip(close, their_close, (1e-5, 1e-12, 1e-6), strict=True):
        np.testing.assert_allclose(actual, expected, limit, limit)


def test_the_numbers_of_a_key_never_change():
    key = random.key(7)
    assert random.split(key).tolist() == [[3625411723, 1954958720], [195045567, 4062205631]]
    assert_same_bits([random.normal(key, 3)], [np.float32([0.45123506, 1.9534512, -0.51623935])])


@pytest.mark.parametrize("level", VECTOR_LEVELS)
def test_every_vector_level_and_thread_count_gives_the_same_bits(level):
    def program(key, x):
        return draws(key, x.shape[0])

    specs, x = (KEY, TensorType("float32", ["rows"])), sample(20_001)
    expected = interpret(compilation.stage(program)(*specs)._program, [SOME_KEY, x])
    run, previous = Compiled(program, *specs, level=level).run, stagec.get_num_threads()
    try:
        for threads in (1, 2):
            stagec.set_num_threads(threads)
            assert_same_bits(run(SOME_KEY, x), expected)
    finally:
        stagec.set_num_threads(previous)
    assert [y.shape[0] for y in run(SOME_KEY, x[:0])] == [0] * 4


@pytest.mark.sweep
def test_every_way_to_run_gives_the_same_bits():
    from tests.onnx.exporting import check_export, run_onnx

    def program(key):
        return draws(key, 5)

    expected = program(SOME_KEY)
    assert_same_bits(stagec.jit(program)(SOME_KEY), expected)
    assert_same_bits(compilation.compile(lambda: program(SOME_KEY))()(), expected)
    assert_same_bits(compilation.compile(compilation.as_subgraph(program))(KEY)(SOME_KEY), expected)
    batches = stagec.vmap(program)(np.stack([SOME_KEY + 1, SOME_KEY]))
    assert_same_bits([batch[1] for batch in batches], expected)
    assert_same_bits(run_onnx(check_export(program, SOME_KEY), [SOME_KEY]), expected)


@pytest.mark.sweep
def test_a_seed_may_be_traced():
    run = compilation.compile(random.key)(TensorType("int64", []))
    for seed in (3, -7, 2**40 + 1):
        assert_same_bits([run(np.int64(seed))], [random.key(seed)])
    assert random.key(2**64 - 1).tolist() == random.key(-1).tolist() == [2**32 - 1] * 2


def test_dropout_is_one_kernel():
    def dropout(key, x):
        return F.where(random.bernoulli(key, 0.9, x.shape), x / 0.9, 0)

    run = compilation.compile(dropout)(KEY, TensorType("float32", ["a", "b"]))
    assert run.stats.kernels == 1


def test_lazy_keys_share_their_programs():
    def draw(seed):
        key, other = random.split(random.key(seed))
        return random.uniform(random.fold_in(key, seed), 4, maxval=seed + 2.0).tolist(), other

    first, _ = draw(0)
    misses = cache.info().misses
    assert all(draw(seed)[0] != first for seed in (1, 2, 2**40))
    assert cache.info().misses == misses


@pytest.mark.parametrize(
    ("message", "draw"),
    [
        ("random.key", lambda key: random.uniform(0)),
        ("take one of them", lambda key: random.normal(random.split(key))),
        ("one integer", lambda key: random.key(1.5)),
        ("one integer", lambda key: random.fold_in(key, [1, 2])),
        ("64 bits", lambda key: random.key(2**64)),
        ("float dtype", lambda key: random.normal(key, 3, "int32")),
        ("unsigned", lambda key: random.bits(key, 3, "int32")),
        ("negative", lambda key: random.uniform(key, (2, -1))),
        ("negative", lambda key: random.split(key, -1)),
        ("must broadcast", lambda key: random.uniform(key, 3, maxval=np.ones((2, 3)))),
        ("must broadcast", lambda key: random.bernoulli(key, [0.5, 0.5], 1)),
        ("must broadcast", lambda key: random.categorical(key, Tensor.ones((2, 3)), shape=5)),
        ("axis", lambda key: random.categorical(key, 1.0)),
        ("must be an integer", lambda key: random.randint(key, 3, 0, 2.5)),
        ("does not fit", lambda key: random.randint(key, 3, 0, 257, "uint8")),
        ("write shape= for size=", lambda key: random.normal(key, size=3)),
    ],
)
def test_bad_arguments(message, draw):
    with pytest.raises(stagec.StagecError, match=message):
        draw(random.key(0))
