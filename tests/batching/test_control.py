"""Branches, loops and buffers under `vmap`."""

import numpy as np
import pytest

from stagec import InvalidValueError, ShapeError, TensorType, compilation, vmap
from stagec import functional as F
from tests.batching.helpers import check, every_mix, op_names, specs_of
from tests.helpers import sample

FLAGS = np.array([True, False, False, True])
X = sample(4, 5)


def test_cond_for_every_mix():
    def example(flag, x, y):
        return F.cond(flag, lambda: (x * 2, y, 1.0), lambda: (y + 1, y, F.sum(x)))

    for arrays, axes in every_mix([FLAGS, X, sample(4, 5, seed=1)]):
        staged = check(example, *arrays, axes=axes, symbolic=True, compiled=axes[2] is None)
        assert op_names(staged).count("cond") == (1 if axes[0] is None else 2)


def test_an_untaken_branch_does_not_fail():
    @compilation.as_subgraph
    def lookup(x, i):
        attended = F.attention(*[x.reshape(1, 1, 5, 1)] * 3, kv_length=i).reshape(5)
        return F.scatter(x, i[None], x[i]) + F.take(x, i[None]) + attended

    def example(x, i):
        return F.cond(i < 5, lambda: F.cond(i >= 0, lambda: lookup(x, i), lambda: -x), lambda: x)

    for positions in ([1, 99, -99, 4], [7, 7, 7, 7]):
        check(example, X, positions)


def test_a_branch_fails_only_if_an_example_takes_it():
    def example(flag, x, i):
        return F.cond(flag, lambda: x[i] + x.reshape(2)[0], lambda: 0.0)

    specs = FLAGS, TensorType("float32", [4, "n"]), np.array(0)
    run = compilation.compile(vmap(example, (0, 0, None)))(*specs)
    assert run(FLAGS & False, X, 9).tolist() == [0] * 4
    with pytest.raises(IndexError):
        run(FLAGS, X[:, :2], 9)
    with pytest.raises(ShapeError):
        run(FLAGS, X, 0)


def collatz_steps(n):
    def step(state):
        n, count = state
        return F.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

    return F.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]


def test_each_example_loops_as_long_as_it_needs():
    run = compilation.compile(vmap(vmap(collatz_steps)))(TensorType("int64", ["a", "b"]))
    assert run(np.array([[1, 27], [6, 7]])).tolist() == [[0, 111], [8, 16]]
    assert run(np.zeros((0, 2), np.int64)).shape == (0, 2)


def test_state_becomes_batched_over_several_steps_and_the_rest_stays_shared():
    def example(x):
        def step(state):
            count, first, second, _ = state
            return count + 1, first + x, first, second

        return F.while_loop(lambda state: state[0] < 4, step, (0, *[F.zeros(5)] * 3))

    check(example, X)
    assert vmap(example, out_axes=(None, 0, 0, 0))(X)[0].item() == 4


def test_a_condition_that_becomes_batched_and_state_that_is_reset():
    def example(x):
        def step(state):
            return state[0] + 1 + abs(x[0]), F.zeros(5)

        return F.while_loop(lambda state: state[0] < 4, step, (0.0, x))

    check(example, X)


def test_finished_examples_do_not_fail():
    def example(x, start):
        def step(state):
            i, total = state
            return i + 1, total + x[i]

        def goes_on(state):
            return F.cond(state[0] < 5, lambda: x[state[0]] < 9, lambda: False)

        return F.while_loop(goes_on, step, (start, 0.0))

    check(example, X, [0, 4, 5, 77])


def test_an_endless_loop_in_an_untaken_branch_does_not_run():
    check(lambda n: F.cond(n > 0, collatz_steps, lambda n: n, n), [6, 0, -1, 3])


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_writes_for_every_mix(axis):
    def example(buffer, x, i, j):
        before = buffer[i]
        buffer[i, j : j + 5] = x
        buffer[::-2, j] += x[0]
        buffer[0, F.stack([j, j + 2])] = x[:2]
        return before, F.sum(buffer)

    buffer = np.moveaxis(sample(4, 3, 20), 0, axis)
    for arrays, axes in every_mix([X, np.array([0, -1, 2, 1]), np.array([15, 0, -8, 3])]):
        options = {"symbolic": axis == 1, "compiled": axes[0] == axes[2]}
        check(example, buffer, *arrays, axes=(axis, *axes), buffers=[0], **options)


@pytest.mark.parametrize("axis", [0, 1])
def test_only_the_examples_that_get_there_write(axis):
    @compilation.as_subgraph
    def put(buffer, i, value):
        buffer[i] = value

    def example(buffer, tests, start):
        def goes_on(i):
            tests[...] += 1
            return i < 5

        def step(i):
            F.cond(i % 2 == 0, lambda: put(buffer, i, 7.0), lambda: put(buffer, 0, buffer[0] + 1))
            return i + 1

        return F.while_loop(goes_on, step, start)

    arrays = np.moveaxis(X, 0, axis), np.zeros(4, np.int32), [0, 3, 5, 99]
    check(example, *arrays, axes=(axis, 0, 0), buffers=[0, 1], symbolic=True)


@pytest.mark.parametrize(("axis", "dtype"), [(0, "float16"), (1, "float32"), (1, "int8")])
def test_windows_of_many_examples_fuse_with_other_ops(axis, dtype):
    """With more examples than lanes, one vector holds several starts."""
    weight = sample(6, 6, dtype=dtype)

    def example(buffer, x, i):
        buffer[i : i + 6] = x @ weight
        padded = F.pad(buffer[i : i + 3], (2, 1))
        buffer[i + 1] = F.max(x)
        buffer[i : i + 6] = buffer[i + 1 : i + 7]
        return padded, buffer[i], F.max(buffer[i : i + 5]), buffer[i : i + 6] @ weight

    buffer = np.moveaxis(sample(37, 30, dtype=dtype), 0, axis)
    arrays = buffer, sample(37, 6, dtype=dtype), np.arange(37) % 24
    check(example, *arrays, axes=(axis, 0, 0), buffers=[0], symbolic=bool(axis))


@pytest.mark.parametrize("axis", [0, 1])
def test_only_the_examples_that_get_there_scatter(axis):
    def example(buffer, flag, places, x):
        def scatter():
            buffer[places] = x

        F.cond(flag, scatter, lambda: None)

    places = np.array([[0, 3], [99, 1], [2, 4], [-1, 1]])
    arrays = np.moveaxis(X, 0, axis), FLAGS, places, sample(4, 2, seed=1)
    staged = check(example, *arrays, axes=(axis, 0, 0, 0), buffers=[0])
    assert "buffer_scatter" in op_names(staged)


def test_nested_maps_write_at_their_own_places():
    def example(buffer, i):
        F.cond(i < 5, lambda: F.buffer_store_slice(buffer, F.ones(1), [i]), lambda: None)

    buffer, places = np.zeros((3, 5, 2), np.float32), np.array([[0, 4, 9], [-1, 5, 2]])
    specs = specs_of([buffer, places], buffers=[0])
    compilation.compile(vmap(vmap(example), (2, 0)))(*specs)(buffer, places)
    assert np.argwhere(buffer).tolist() == [[0, 0, 0], [0, 4, 1], [1, 4, 0], [2, 2, 1]]


def test_a_cache_for_each_example():
    def decode(keys, values, x, position):
        keys[:, :, position : position + 1] = x
        values[:, :, position : position + 1] = x * 2
        return F.attention(x, keys, values, causal=True, kv_length=position + 1)

    cache = sample(4, 1, 2, 9, 16)
    arrays = cache, -cache, sample(4, 1, 2, 1, 16), np.array([0, 8, 3, 3])
    staged = check(decode, *arrays, buffers=[0, 1], symbolic=True)
    single = compilation.compile(decode)(*specs_of([x[0, ...] for x in arrays], buffers=[0, 1]))
    run = compilation.parse(str(staged)).compile()
    assert run.stats.kernels == single.stats.kernels
    assert not {"scatter", "while"} & set(op_names(staged))
    untouched = cache.copy()
    with pytest.raises(IndexError):
        run(untouched, -cache, arrays[2], np.array([0, 9, 0, 0]))
    np.testing.assert_array_equal(untouched, cache)


@pytest.mark.parametrize(
    "write",
    [
        lambda buffer, i: F.buffer_store(buffer, i),
        lambda buffer, i: F.buffer_store_slice(buffer, F.ones(1), [i]),
        lambda buffer, i: F.cond(i > 0, lambda: F.buffer_store(buffer, 1.0), lambda: None),
    ],
    ids=["value", "place", "branch"],
)
def test_examples_cannot_write_differently_to_a_shared_buffer(write):
    with pytest.raises(InvalidValueError, match="buffer that is not mapped") as caught:
        compilation.stage(vmap(write, (None, 0)))(*specs_of([X[0], np.arange(3)], buffers=[0]))
    assert caught.value.location.file == __file__


def test_a_shared_buffer_is_written_once():
    def example(count, x):
        count[...] += 1
        return x * count

    count = np.ones((), np.float32)
    run = compilation.compile(vmap(example, (None, 0)))(*specs_of([count, X], buffers=[0]))
    np.testing.assert_array_equal(run(count, X), X * 2)
    assert count == 2


def test_a_buffer_has_one_view():
    (spec,) = specs_of([sample(3, 3)], buffers=[0])
    compilation.stage(lambda b: vmap(F.buffer_store)(b, b))(spec)
    for axes in [(0, 1), (0, None)]:
        with pytest.raises(InvalidValueError, match="also used whole or along another axis"):
            compilation.stage(lambda b, axes=axes: vmap(F.add, axes)(b, b))(spec)
