"""Writes in a capture: to intermediates and arguments, and in bodies, branches, loops and vmap."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import stagec
from stagec import BufferType, CaptureError, Tensor, TensorType, nn
from stagec import functional as F
from stagec.compilation import as_subgraph, compile, stage
from stagec.frontend.tracing import subgraphs

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def run(fn, *arrays):
    return compile(fn)(*arrays)(*arrays)


def bodies_of(staged):
    return len(list(staged._program.entry.reachable())) - 1


def test_an_argument_that_is_a_value_is_written_locally():
    def block(x):
        x += x * x
        return x

    assert_array_equal(run(block, X), X + X * X)
    assert_array_equal(X.ravel(), range(6))


@pytest.mark.parametrize(
    "line",
    ["x += 1", "row = x[0]; row += 1", "x[0] += 1; return x", "as_subgraph(bump)(x.T)", "x += [X]"],
)
def test_a_write_that_only_the_caller_could_see_is_refused(line):
    def bump(x):
        x += 1

    variables = {"as_subgraph": as_subgraph, "bump": bump, "X": X}
    exec(f"def write(x):\n    {line}", variables)
    with pytest.raises(CaptureError, match=r"argument x is written.*BufferType") as caught:
        stage(variables["write"])(X)
    assert caught.value.location.line == 2


def test_an_update_that_does_not_fit_replaces_the_tensor():
    def widen(x, read_alias):
        alias = total = F.zeros(3, "int32")
        total += x
        return alias if read_alias else total

    assert_array_equal(run(widen, X, False), X)
    with pytest.raises(CaptureError, match=r"missed a write: at .*test_captures.*x = x \+ y"):
        stage(widen)(X, True)


def test_a_concrete_tensor_is_written_only_if_the_capture_made_it():
    outside = Tensor.zeros((2, 3))

    def accumulate(x, make):
        alias = total = make()
        total += x
        return alias

    assert_array_equal(run(accumulate, X, lambda: Tensor(X)), 2 * X)
    for make in (lambda: outside, lambda: outside.T.T):
        with pytest.raises(CaptureError, match="BufferType"):
            stage(accumulate)(X, make)
    assert not outside.to_numpy().any()


def test_a_weight_is_not_written():
    class Decaying(nn.Module):
        def __init__(self):
            self.weight = nn.Parameter((2, 3))

        def forward(self, x):
            row = self.weight[0]
            row *= 0.5
            return x * row

    with pytest.raises(CaptureError, match="weight"):
        stage(Decaying())(X)


def test_a_function_that_has_nothing_to_do_gives_a_copy():
    def program(x):
        h = x + 0
        copies = [+h, h.astype("float32"), Tensor(h), F.concat([h]), F.roll(h, 0), F.tile(h, 1)]
        copies += [F.clip(h), F.sum(h, axis=()), F.pad(h, 0), F.buffer_load(h), h.to(h.device)]
        for copy in copies:
            copy += 1
        return h

    assert_array_equal(run(program, X), X)


def test_layers_that_write_their_input_are_traced_once(monkeypatch):
    @as_subgraph
    def layer(x):
        x *= 2
        return x

    def model(x):
        first = h = x + 1
        for _ in range(5):
            h = layer(h)
        return first, h

    traces, trace_body = [], subgraphs.trace_body
    monkeypatch.setattr(subgraphs, "trace_body", lambda *a: traces.append(a) or trace_body(*a))
    assert_array_equal(run(model, X), [32 * (X + 1)] * 2)
    assert len(traces) == 1


def test_layers_share_a_body_that_writes_their_parts_of_one_buffer():
    @as_subgraph
    def layer(x, cache, position):
        cache[position] = x
        return x + cache[0]

    def model(x, caches, position):
        for cache in caches:
            x = layer(x, cache, position)
        return x

    specs = X[0], BufferType("float32", [4, 1000, 3]), np.array(0)
    staged, caches = stage(model)(*specs), np.ones((4, 1000, 3), np.float32)
    profile = staged.compile().profile(X[0], caches, 7)
    assert_array_equal(caches[:, 7], X[0] + np.arange(4)[:, None])
    assert bodies_of(staged) == 1 and sum(kernel.bytes for kernel in profile.kernels) < 1000


def test_a_body_that_closes_over_a_view_sees_later_writes():
    def program(x):
        h = x + 0
        row = h[0]
        shift = as_subgraph(lambda y: y + row, key="shift")
        before = shift(x)
        h += 10
        return before, shift(x)

    assert_array_equal(run(program, X), [X + X[0], X + X[0] + 10])


def step(state):
    count, total = state
    previous = count
    count += 1
    total[0] += previous
    return count, total


def test_a_loop_writes_its_state_as_python_does():
    def program(x):
        start = x + 0
        _, total = F.while_loop(lambda state: state[0] < 4, step, (0, start))
        return start, total

    expected = X + np.float32([[6], [0]])
    assert_array_equal(run(program, X), [expected] * 2)
    assert_array_equal(program(Tensor(X)), [expected] * 2)


def test_a_loop_refuses_the_writes_that_it_cannot_carry():
    def outer(x):
        h = x + 0
        return F.while_loop(lambda i: i < 4, lambda i: step((i, h))[0], 0)

    def aliased(x):
        h = x + 0
        return F.while_loop(lambda s: s[0] < 4, lambda s: (*step(s[:2]), s[2]), (0, h, h.T))

    def replaced(x):
        h = x + 0
        F.while_loop(lambda s: s[0] < 4, lambda s: (step(s)[0], s[1] * 2), (0, h))
        return h

    for fn, message in [(outer, "in the state"), (aliased, "another name"), (replaced, "a copy")]:
        with pytest.raises(CaptureError, match=message):
            stage(fn)(X)


def test_vmap_writes_the_examples_of_its_argument():
    def scale(column, factor):
        column *= factor

    tensor, array, factors = Tensor(X), X.copy(), np.float32([1, 2, 3])
    for x in (tensor, array):
        stagec.vmap(scale, (1, 0))(x, factors)
        assert_array_equal(x, X * factors)
    with pytest.raises(CaptureError, match="not mapped"):
        stagec.vmap(scale, (None, 0))(tensor, factors)


def test_an_example_that_skips_a_branch_writes_no_index():
    def put(row, places):
        F.cond(places[0] < 3, lambda: row.__setitem__(places, 9), lambda: None)

    places, array = np.array([[0, 2], [7, 7]]), X.copy()
    compile(stagec.vmap(put))(BufferType("float32", [2, 3]), places)(array, places)
    assert array.tolist() == [[9, 1, 9], [3, 4, 5]]


def test_an_index_is_checked_against_the_view():
    def put(buffer, position):
        buffer[0, :2][position] = 9

    write = compile(put)(BufferType("float32", [2, 3]), TensorType("int64", []))
    write(array := X.copy(), -1)
    with pytest.raises(IndexError):
        write(array, 2)
    assert array.tolist() == [[0, 9, 2], [3, 4, 5]]


def test_a_view_keeps_the_position_that_it_was_taken_at():
    def program(x, at):
        h, position = x + 0, at + 0
        row = h[position[0, ...]]
        position += 1
        h += 1
        return row

    assert_array_equal(run(program, X, np.array([0])), X[0] + 1)


def test_an_activation_in_place_writes_its_input():
    def program(x):
        h = x - 3
        nn.ReLU(inplace=True)(h[0])
        return h

    for result in (run(program, X), program(Tensor(X))):
        assert result.tolist() == [[0, 0, 0], [0, 1, 2]]


def test_a_loop_refuses_a_view_in_its_state_that_would_miss_a_write():
    def program(buffer, reads_first):
        def body(row):
            before = row + 1
            buffer[0] = before
            return before if reads_first else row + 1

        return F.while_loop(lambda row: row[0] < 3, body, buffer[0])

    spec = BufferType("float32", [2, 3])
    assert compile(program)(spec, True)(X.copy(), True).tolist() == [3, 4, 5]
    with pytest.raises(CaptureError, match="would not see this write"):
        stage(program)(spec, False)


def test_the_examples_of_a_buffer_read_its_contents_from_before_the_vmap():
    def add_total(row, contents):
        row += 1
        return contents.sum()

    def program(buffer):
        return stagec.vmap(add_total, (0, None))(buffer, buffer[...])

    assert compile(program)(BufferType("float32", [2, 3]))(X.copy()).tolist() == [15, 15]
