"""`x.at[key]`, against NumPy's `ufunc.at`."""

import numpy as np
import pytest

import stagec
from stagec import BufferType, Tensor, TensorType, compilation
from stagec import functional as F
from stagec.compiler.passes.decompose import decompose
from stagec.compiler.passes.fusion import fuse
from stagec.compiler.passes.rewrite import simplify
from stagec.compiler.schedule.in_place import updated_in_place
from tests.helpers import assert_close, case, check_all, sample, spec_of

UFUNCS = {"add": np.add, "multiply": np.multiply, "min": np.minimum, "max": np.maximum}
METHODS = ["set", *UFUNCS]


def updated(x, key, method, values):
    """`x.at[key].method(values)`, for a tensor or for an array."""
    if isinstance(x, Tensor):
        return getattr(x.at[key], method)(values)
    x = np.array(x)
    if method == "set":
        x[key] = values
    else:
        UFUNCS[method].at(x, key, values)
    return x


#: Each takes an index that is known only at the call, and a vector of them that has repeats.
KEYS = [
    lambda i, ids: ids,
    lambda i, ids: (slice(None, None, -2), None, ids),
    lambda i, ids: (i, ..., slice(1, 3)),
    lambda i, ids: ...,
    lambda i, ids: (-1, 0, 2),
    lambda i, ids: (ids[:, None], slice(1, None), ids),
    lambda i, ids: (..., [0, 0, -1]),
    lambda i, ids: (slice(i, i + 2), ids, i),
    lambda i, ids: (slice(None), np.array([True, False, True, True, False])),
    lambda i, ids: (slice(2, 2), ids),
    lambda i, ids: (True, 1),
    lambda i, ids: [],
]


def cases_of(method, key, dtype):
    x, i, ids = sample(4, 5, 6, dtype=dtype), np.int32(1), np.array([3, -4, 0, 3, 3, -1, 0])
    values = sample(*x[key(i, ids)].shape, dtype=dtype, seed=1)

    def update(xp, x, i, ids, values):
        return updated(x, key(i, ids), method, values)

    return [case(update, x, i, ids, v, dtype=dtype) for v in (values, sample(dtype=dtype))]


def test_a_few_subscripts():
    pairs = zip(METHODS, KEYS, strict=False)
    check_all(cases_of(method, key, "float32")[0] for method, key in pairs)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("method", "dtype"),
    [("set", "int64"), ("add", "float16"), ("add", "bool"), ("multiply", "int8"), ("min", "f8")],
)
def test_every_kind_of_subscript(method, dtype):
    check_all(cases_of(method, key, dtype)[0] for key in KEYS)
    for each in METHODS:
        check_all((x for key in KEYS for x in cases_of(each, key, dtype)), compiled=False)
    check_all((cases_of(method, key, dtype)[0] for key in KEYS[:8]), True, compiled=False)


@pytest.mark.parametrize("method", METHODS)
def test_a_traced_mask_and_tensors_of_one_element(method):
    check_all(
        [
            case(lambda xp, x: updated(x, x > 0, method, 0.5), sample(3, 4)),
            case(lambda xp, x, v: updated(x, x[:, 0] > 0, method, v), sample(3, 4), sample(4)),
            case(lambda xp, x, v: updated(x, [0, -1, 0], method, v), sample(1), sample(3)),
            case(lambda xp, x, v: updated(x, (None, [0, 0]), method, v), sample(1), sample(2)),
            case(lambda xp, x: updated(x, (), method, 3), sample()),
        ],
        compiled=False,
    )


@pytest.mark.sweep
@pytest.mark.parametrize("method", METHODS)
def test_a_value_for_each_element_of_a_traced_mask(method):
    check_all(
        [
            case(lambda xp, x: updated(x, x > 0, method, x[x > 0][::-1]), sample(3, 4)),
            case(lambda xp, x: updated(x, (slice(1, 3), x[0] > 0), method, 2), sample(3, 9)),
        ]
    )


def test_the_operand_and_the_result_are_apart():
    x, values = Tensor([1, 2, 3]), Tensor([4, 5, 6])
    some, whole, read = x.at[[0, 0]].add(5), x.at[:].set(values), x.at[1:].get()
    x[1], values[0] = 0, 0
    assert [y.tolist() for y in (some, whole, read)] == [[11, 2, 3], [4, 5, 6], [2, 3]]

    def program(buffer):
        copy = buffer.at[0].set(7)
        buffer[1] = 8
        return copy

    array = np.zeros(2, np.int64)
    assert compilation.compile(program)(BufferType("int64", [2]))(array).tolist() == [7, 0]
    assert array.tolist() == [0, 8]


def test_errors():
    x = Tensor([1, 2, 3])
    for index in (3, [0, -4]):
        with pytest.raises(IndexError):
            x.at[index].add(1).tolist()
    run = compilation.compile(lambda x, i: x.at[i].max(1))(x, TensorType("int64", []))
    with pytest.raises(IndexError, match="index 3 "):
        run(x, np.array(3))
    with pytest.raises(stagec.InvalidTypeError, match="astype"):
        x.at[0].add(0.5)
    with pytest.raises(stagec.InvalidTypeError, match="no argument 'mode'"):
        x.at[0].set(1, mode="drop")
    with pytest.raises(stagec.InvalidTypeError, match=r"\.set\(value\)"):
        x.at[0] = 1


def reads_then_writes(x, i):
    old = x[i] * 2
    new = updated(x, i, "set", x[0] + x[i - 1])
    return new, old + new[i - 1]


def swaps(x, i):
    return updated(updated(x, i, "set", x[-1 - i]), -1 - i, "add", x[i]), x[i]


STEPS = {
    "from its neighbor": (True, lambda x, i: (updated(x, i, "add", x[i - 1]), x[i])),
    "reads, then writes": (True, reads_then_writes),
    "two places": (True, swaps),
    "a stencil": (True, lambda x, i: (updated(x, slice(1, -1), "set", x[2:] - x[:-2]), i * 1)),
    "needs both at once": (False, lambda x, i: (y := updated(x, i, "set", 1), (x - y).sum(0))),
}


@pytest.mark.parametrize("name", STEPS)
def test_an_update_in_a_loop_is_in_place(name):
    is_in_place, step = STEPS[name]
    x = sample(5, 3)
    staged = compilation.stage(lambda x: F.scan(step, x, F.arange(5)))(spec_of(x))
    fused = fuse(decompose(simplify(staged._program.entry)))
    (loop,) = (node.op for node in fused.nodes if node.op.name == "while")
    assert updated_in_place(loop.step) == ({1, 2} if is_in_place else {2})
    carry, ys = staged.compile()(x)
    for i, y in enumerate(ys.to_numpy()):
        x, expected = step(x, i)
        assert_close(y, expected)
    assert_close(carry, x)
