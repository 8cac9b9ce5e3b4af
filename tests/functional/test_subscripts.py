"""NumPy subscripts, run-time indices and writes to buffers."""

import itertools

import numpy as np
import pytest

from stagec import BufferType, StagecError, TensorType, compilation
from stagec import functional as F
from tests.helpers import assert_close, case, check_all, sample, spec_of
from tests.reference import interpret

X = sample(3, 4, 5)
KEYS = [
    np.s_[-1],
    np.s_[1, None, ..., ::-2],
    np.s_[:, 1:100, -100:3],
    np.s_[[2, 0]],
    np.s_[:, [[0], [3]], [1, -1]],
    np.s_[[0, 2], :, [1, 4]],
    np.s_[1, :, [0, 2]],
    np.s_[:, 1, ..., [0, 2]],
    np.s_[None, [1, 2], None, 0],
    np.s_[1:, [], 2],
    np.s_[:, X[0] > 0],
    np.s_[..., True, 0],
    np.s_[False],
]


def test_reading(symbolic):
    check_all([case(lambda xp, x, k=key: x[k], X) for key in KEYS], symbolic)


def test_every_slice_is_clamped_as_in_numpy():
    def cuts(x, y):
        ends = [None, -9, -2, 0, 1, 2**63 - 1, y.shape[0] - 2, x.shape[0] - 1]
        return [x[a:b:step] for a, b in itertools.product(ends, ends) for step in (1, 2, -1, -3)]

    staged = compilation.stage(cuts)(TensorType("int64", ["n"]), TensorType("int64", ["m"]))
    for n, m in [(0, 0), (1, 1), (2, 5), (6, 0), (6, 4)]:
        arrays = np.arange(n), np.arange(m)
        for actual, expected in zip(interpret(staged._program, arrays), cuts(*arrays), strict=True):
            assert_close(actual, expected)


def test_run_time_indices(symbolic):
    position, order = np.int32(1), np.argsort(X, axis=1)[:, :2]
    check_all(
        [
            case(lambda xp, x, p: x[p, :, -p], X, position),
            case(lambda xp, x, p: x[p, :, [0, 1]], X, position),
            case(lambda xp, x, p: x[::2, :, p : p + x.shape[0]], X, position),
            case(lambda xp, x, p: x[:, p * 2 : (p + 1) * 2], X, position),
            case(lambda xp, x, p: x[:, p[0] - 2 : p[0]], X, [3]),
            case(lambda xp, x, i: xp.take(x, i, axis=-1), X, order),
            case(lambda xp, x, i: xp.take_along_axis(x, i, axis=1), X, order),
            case(
                lambda xp, x, p: F.dynamic_slice(x, (p, -2, 0), (2, 1, 5)),
                *(X, position),
                oracle=lambda x, p: x[1:, 2:3],
            ),
        ],
        symbolic,
    )


def test_a_slice_of_a_start_from_an_enclosing_function():
    def program(x, start):
        return compilation.as_subgraph(lambda x: x[start : start + 2])(x)

    assert_close(compilation.compile(program)(X, np.array(0))(X, np.array(1)), X[1:])


def test_a_mask_must_fit_symbolic_axes_one_by_one():
    run = compilation.compile(lambda x: x[np.eye(2, 3, dtype=bool)])(
        TensorType("int64", ["a", "b"])
    )
    assert run(np.arange(6).reshape(2, 3)).tolist() == [0, 4]
    with pytest.raises(ValueError, match="b == 3 is needed"):
        run(np.arange(6).reshape(3, 2))


def test_scatter():
    x, indices, updates = np.int32([[1, 2, 3]]), [[2, 0, -1]], np.int32([[4, 0, 2]])
    expected = {None: [0, 2, 2], "add": [1, 2, 9], "multiply": [0, 2, 24], "max": [1, 2, 4]}
    check_all(
        case(
            lambda xp, *operands, r=reduce: F.scatter(*operands, axis=1, reduce=r),
            *(x, indices, updates),
            oracle=lambda *_, row=row: np.int32([row]),
        )
        for reduce, row in expected.items()
    )


def test_writing(symbolic):
    def program(buffers, values, position):
        for buffer, key, value in zip(buffers, KEYS, values, strict=False):
            buffer[key] = value
        masked, windowed = buffers[len(KEYS) :]
        masked[masked > 0] = 0
        masked[:, masked[0, :, 0] < 0] = values[0][0]
        windowed[0, position : position + 2] = 7
        windowed[position] *= 2

    values = [sample(*X[key].shape, seed=1) for key in KEYS]
    actual, expected = ([X.copy() for _ in range(len(KEYS) + 2)] for _ in range(2))
    program(expected, values, 1)
    buffer = BufferType(X.dtype, spec_of(X, symbolic).shape)
    specs = [buffer] * len(actual), [spec_of(value, symbolic) for value in values], np.array(1)
    compilation.compile(program)(*specs)(actual, values, np.array(1))
    assert_close(actual, expected)


def test_windows_take_their_size_from_the_value():
    def program(first, second, x, position):
        before = F.buffer_load(first)
        first[:, position:] = x
        F.buffer_store_slice(second, x, (0, position, 0))
        return before

    first, second, expected, x = X.copy(), X.copy(), X.copy(), sample(3, 2, 5)
    buffer, position = BufferType("float32", X.shape), np.array(1)
    run = compilation.compile(program)(buffer, buffer, spec_of(x, symbolic=True), position)
    expected[:, 1:3] = x
    assert_close(run(first, second, x, position), X)
    assert_close([first, second], [expected, expected])
    with pytest.raises(IndexError):
        run(first, second, x, np.array(3))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x, p: x[3], IndexError, "index 3 is out of range"),
        (lambda x, p: x[0, 0, 0], IndexError, "too many"),
        (lambda x, p: x[0.5], IndexError, "a subscript holds"),
        (lambda x, p: x[[True, False]], IndexError, "does not fit"),
        (lambda x, p: x[::0], ValueError, "cannot be zero"),
        (lambda x, p: F.buffer_store(x, x * 0.5), TypeError, "cannot be written into int32"),
    ],
)
def test_errors(function, error, message):
    with pytest.raises(error, match=message) as caught:
        compilation.stage(function)(BufferType("int32", [3, 4]), TensorType("int64", []))
    assert isinstance(caught.value, StagecError)


def test_a_symbolic_axis_may_be_trimmed_many_times():
    def stencil(x):
        for _ in range(20):
            x = x[1:-1] + x[2:]
        return x

    run = compilation.compile(stencil)(TensorType("int64", ["n"]))
    for x in (np.arange(50), np.arange(3)):
        np.testing.assert_array_equal(run(x), stencil(x))
