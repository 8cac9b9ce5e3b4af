"""`F.scan`, against a loop in Python."""

import numpy as np
import pytest

import stagec
from stagec import BufferType, Tensor, TensorType, compilation, random
from stagec import functional as F
from stagec.compiler import driver
from stagec.compiler.passes.fusion import fuse
from stagec.compiler.schedule.in_place import updated_in_place
from stagec.runtime.calling import trees
from tests.helpers import assert_close, sample, spec_of
from tests.kernels.harness import Compiled


def looped(step, init, xs=None, length=None, reverse=False):
    """`scan` on NumPy's arrays, for at least one turn."""
    tree, arrays = trees.flatten(xs, lambda x: isinstance(x, np.ndarray))
    turns, carry, ys = range(length or len(arrays[0])), init, {}
    for turn in reversed(turns) if reverse else turns:
        carry, ys[turn] = step(carry, trees.unflatten(tree, (x[turn] for x in arrays)))
    rows = [leaves(ys[turn]) for turn in turns]
    return carry, [np.stack(column) for column in zip(*rows, strict=True)]


def leaves(results):
    return trees.flatten(results, lambda x: hasattr(x, "shape"))[1]


def assert_all_close(results, expected):
    for actual, wanted in zip(leaves(results), leaves(expected), strict=True):
        assert_close(actual, wanted)


def nested_trees(xp, scan, x, y):
    def step(carry, row):
        state = xp.tanh(carry["state"] + row["x"]) * row["pair"][0]
        return {"count": carry["count"] + 1, "state": state}, (state.sum(), None, [carry["count"]])

    init = {"count": xp.zeros((), dtype="int32"), "state": xp.ones(3, dtype="float32")}
    return scan(step, init, {"x": x, "pair": (y, None)}, reverse=True)


def scan_in_scan(xp, scan, x, y):
    def outer(total, row):
        total, partial = scan(lambda inner, e: (inner * row[1][0] + e, inner), total, row[0])
        return total, leaves(partial)[0]

    return scan(outer, xp.zeros((), dtype="float32"), (x, y))


def without_xs(xp, scan, x, y):
    return scan(lambda pair, _: (pair[::-1], pair[0] * 2), (x, y), length=x.shape[0] + 1)


PROGRAMS = [nested_trees, scan_in_scan, without_xs]


@pytest.mark.parametrize("program", PROGRAMS)
def test_one_program_serves_every_length(program):
    spec = TensorType("float32", ["n", 3])
    run = compilation.compile(lambda x, y: program(F, F.scan, x, y))(spec, spec)
    for count in (1, 2, 40):
        x, y = sample(count, 3), sample(count, 3, seed=1)
        assert_all_close(run(x, y), program(np, looped, x, y))


@pytest.mark.sweep
@pytest.mark.parametrize("program", PROGRAMS)
def test_every_way_to_run(program):
    from tests.onnx.exporting import check_export

    def function(x, y):
        return program(F, F.scan, x, y)

    x, y = sample(2, 5, 3), sample(2, 5, 3, seed=1)
    expected = program(np, looped, x[1], y[1])
    assert_all_close(function(x[1], y[1]), expected)
    assert_all_close(stagec.jit(compilation.as_subgraph(function))(x[1], y[1]), expected)
    assert_all_close([batch[1] for batch in leaves(stagec.vmap(function)(x, y))], expected)
    check_export(lambda x, y: leaves(function(x, y)), x[1], y[1], symbolic=True)


def test_no_turns(symbolic):
    def program(x):
        return F.scan(lambda total, row: (total + row, row > total), F.ones(3), x)

    x = sample(0, 3)
    carry, ys = compilation.compile(program)(spec_of(x, symbolic))(x) if symbolic else program(x)
    assert (carry.tolist(), ys.shape, ys.dtype) == ([1, 1, 1], (0, 3), F.bool)


def test_the_step_is_traced_once_and_its_outputs_are_not_copied():
    turns = []

    def step(carry, x):
        turns.append(x)
        return carry + x, (carry, x * 2)

    staged = compilation.stage(lambda xs: F.scan(step, xs[0], xs))(TensorType("float32", [999, 64]))
    assert len(turns) == 1
    (loop,) = (node.op for node in fuse(staged._program.entry).nodes if node.op.name == "while")
    assert updated_in_place(loop.step) == {2, 3}


def test_a_number_takes_the_dtype_that_the_step_gives_it():
    x = np.float64([0.1, 0.2])
    (total, count), ys = F.scan(lambda c, x: ((c[0] + x, c[1] + 1), c[0]), (0, 0), x)
    assert (total.item(), count.item(), ys.tolist()) == (0.1 + 0.2, 2, [0, 0.1])
    assert F.scan(lambda c, x: (c * x, None), 0.1, x)[0].item() == 0.1 * 0.1 * 0.2


def test_buffers():
    def program(state, log, caches):
        def step(carry, row):
            hidden, log = carry
            position, cache = row
            cache[position] = log[position] = hidden.sum()
            return (hidden * 2, log), None

        (state[...], _), _ = F.scan(step, (state, log), (F.arange(3), caches))

    arrays = np.float32([1, 2]), np.zeros(3, np.float32), np.zeros((3, 3), np.float32)
    compilation.compile(program)(*(BufferType(x.dtype, x.shape) for x in arrays))(*arrays)
    assert_all_close(arrays, [np.float32(x) for x in ([8, 16], [3, 6, 12], np.diag([3, 6, 12]))])


@pytest.mark.sweep
def test_sizes_that_depend_on_data():
    def program(x):
        def step(total, value):
            return total + x[x > value].sum(), random.bits(random.key(0), kept.shape[0]) * 0 + 1

        kept = x[x > 0]
        return F.scan(step, 0, kept)

    run = compilation.compile(program)(TensorType("int64", ["n"]))
    for x, expected in [([3, -1, 1, 2], (8, [[1] * 3] * 3)), ([-1], (0, []))]:
        for total, ys in (run(np.int64(x)), program(Tensor(x))):
            assert (total.item(), ys.tolist()) == expected
    with pytest.raises(stagec.ShapeError, match="from turn to turn"):
        F.scan(lambda carry, row: (carry, row[row > 0]), 0, np.eye(3))


@pytest.mark.sweep
def test_each_turn_can_draw_its_own_numbers():
    def step(key, _):
        key, own = random.split(key)
        return key, random.bits(own)

    key, expected = random.key(1), []
    for _ in range(3):
        key, drawn = step(key, None)
        expected.append(drawn.item())
    assert F.scan(step, random.key(1), length=3)[1].tolist() == expected


def layers(xp, scan, share, x, w, b):
    @share
    def layer(x, w, b):
        return xp.tanh(x @ w[:, :64] + b) + x @ w[:, 64:].T

    return scan(lambda x, row: (layer(x, *row), None), x, (w, b), reverse=True)[0]


def stacked(weights, share=lambda layer: layer):
    def program(x):
        declared = [F.constant_external(name, spec_of(w)) for name, w in weights.items()]
        return layers(F, F.scan, share, x, *declared)

    return program


STACKS = {"w": sample(3, 64, 128) / 8, "b": sample(3, 64)}


@pytest.mark.cpu_only
def test_stacked_weights_are_packed_and_read_where_they_lie():
    program = stacked(STACKS, compilation.as_subgraph)
    staged = compilation.stage(program)(TensorType("float32", [2, "n", 64]))
    x = sample(2, 5, 64)
    assert_close(staged.compile(STACKS)(x), layers(np, looped, lambda f: f, x, *STACKS.values()))
    assert driver.lower_to(staged._program, "fuse").count("stage.packed_matmul") == 2
    assert staged.compile(STACKS).stats.kernels <= 5  # The loop itself takes three.


@pytest.mark.sweep
@pytest.mark.parametrize(
    "quantize",
    [
        "float16",
        "int8",
        "int4",
        *(stagec.Quantization(x, activations=True) for x in ("int8", "int4", "bfloat16")),
    ],
)
def test_stacked_weights_are_quantized_as_if_each_stood_alone(quantize):
    def unrolled(x):
        w, b = (F.constant_external(name, spec_of(w)) for name, w in STACKS.items())
        for i in (2, 1, 0):
            x = F.tanh(x @ w[i][:, :64] + b[i]) + x @ w[i][:, 64:].T
        return x

    x = sample(7, 64)
    scanned, expected = (
        Compiled(program, x.shape, weights=STACKS, quantize=quantize).run(x)[0]
        for program in (stacked(STACKS), unrolled)
    )
    np.testing.assert_allclose(scanned, expected, atol=1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize("rows", [1, 30])
def test_stacked_arguments(rows, symbolic):
    arrays = sample(rows, 64), *STACKS.values()
    program = compilation.compile(lambda *xs: layers(F, F.scan, lambda f: f, *xs))
    specs = [spec_of(x, symbolic and x is not arrays[1]) for x in arrays]
    assert_close(program(*specs)(*arrays), layers(np, looped, lambda f: f, *arrays))


def keep(carry, x):
    return carry, x


ONES = np.ones((4, 3), np.float32)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("must be a function", lambda: F.scan(None, 0, ONES)),
        ("tensor in xs, or a length", lambda: F.scan(keep, 0, None)),
        (r"xs\[0\] and xs\[1\] differ", lambda: F.scan(keep, 0, (ONES, ONES.T))),
        ("length and xs differ", lambda: F.scan(keep, 0, ONES, 3)),
        ("negative", lambda: F.scan(keep, 0, length=-1)),
        ("an axis to go along", lambda: F.scan(keep, 0, 1.0)),
        (r"\(carry, y\)", lambda: F.scan(lambda c, x: x, 0, ONES)),
        ("structures differ", lambda: F.scan(lambda c, x: ((c, c), x), 0, ONES)),
        ("turns carry from", lambda: F.scan(lambda c, x: (c + x, x), 0.0, ONES)),
        ("turns carry from", lambda: F.scan(lambda c, x: (c / 2, x), Tensor(1), ONES)),
        ("can write only buffers", lambda: F.scan(lambda c, x: (c, x.__iadd__(1)), 0, ONES)),
    ],
)
def test_bad_arguments(message, call):
    with pytest.raises(stagec.StagecError, match=message):
        call()


def test_lengths_that_differ_at_the_call():
    specs = TensorType("float32", ["a", 3]), TensorType("float32", ["b", 3])
    run = compilation.compile(lambda *xs: F.scan(keep, 0, xs))(*specs)
    with pytest.raises(stagec.ShapeError, match="lengths"):
        run(ONES[:3], ONES)
