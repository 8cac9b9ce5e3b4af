import copy
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stagec
from stagec import BufferType, OutOfRangeError, ShapeError, Tensor, TensorType, compilation
from stagec import functional as F
from stagec.frontend.lazy import evaluation, pending

DATA = np.arange(24, dtype=np.float32).reshape(6, 4)


def next_line():
    return sys._getframe(1).f_lineno + 1


def test_a_read_is_one_program(programs, runs):
    y = F.relu(Tensor(DATA) * 2 - 9).sum(1) + 1
    assert (y.is_pending, y.shape, y.dtype, runs()) == (True, (6,), "float32", 0)
    for _ in range(2):
        assert_array_equal(y, np.maximum(DATA * 2 - 9, 0).sum(1) + 1)
    assert (y.is_pending, len(programs), runs()) == (False, 1, 1)


def test_realize_mixes_computed_and_pending_tensors(runs):
    x = Tensor(DATA)
    first = x + 1
    memory = first._memory()
    second, third = first * 2, x - first
    stagec.realize(first, {"a": [second, second]}, third, x, None, DATA)
    stagec.realize(), stagec.realize(first, second)
    assert not second.is_pending and not third.is_pending and first._memory() is memory
    assert_array_equal(second, 2 * DATA + 2)
    assert_array_equal(third, np.full((6, 4), -1))
    assert runs() == 2


def test_a_shape_error_comes_at_its_line():
    pending = Tensor(DATA) + 1
    with pytest.raises(ShapeError) as caught:
        line = next_line()
        pending @ pending
    assert caught.value.location.line == line


def test_computed_indices_are_checked_at_their_line():
    for index in (6, -7):
        with pytest.raises(OutOfRangeError, match=f"index {index} "):
            (Tensor(DATA) + 1)[Tensor([0, index])]


def test_pending_indices_name_their_line_and_spoil_nothing_else():
    base, indices = Tensor(DATA) + 1, Tensor([0, 3])
    good = base[indices + 1]
    line = next_line()
    bad = base[indices * 3]
    for read in (lambda: stagec.realize(good, bad), (bad + good).to_numpy, bad.to_numpy):
        with pytest.raises(OutOfRangeError, match="index 9 ") as caught:
            read()
        assert caught.value.location == (__file__, line)
    assert_array_equal(good, DATA[[1, 4]] + 1)
    assert_array_equal(base, DATA + 1)


def test_changing_scalars_and_positions_compile_once(programs):
    x, total = Tensor(DATA), Tensor(np.zeros(4, np.float32))
    expected = np.zeros(4)
    for i in range(4):
        total = total * (i / 2) + x[i] - x[i : i + 2].sum(0) + x[i + 2 : i : -1][0] + i
        expected = expected * (i / 2) + DATA[i] - DATA[i : i + 2].sum(0) + DATA[i + 2] + i
        assert total.sum().item() == expected.sum()
    assert len(programs) == 1


def test_writes_at_changing_positions_compile_once(programs):
    x = Tensor(DATA)
    for i in range(6):
        x[i, 1:3] = DATA[i : i + 1, :2]
    assert_array_equal(x, DATA[:, [0, 0, 1, 3]])
    assert len(programs) == 2  # The value as a window, and the store.


def test_a_square_is_a_product(programs):
    assert_array_equal(Tensor(DATA) ** 2, DATA**2)
    assert [node.op.name for node in programs[0].nodes] == ["multiply"]


def test_a_value_that_only_pending_tensors_hold_is_not_computed_again(programs):
    x, outputs = Tensor(DATA), []
    for _ in range(8):
        x = x + 1
        outputs.append(x * 2)
    del x
    assert [output.to_numpy()[0, 0] for output in outputs] == list(range(2, 18, 2))
    assert {len(graph.nodes) for graph in programs} == {2}


def test_held_intermediates_are_stored_within_a_budget_or_the_second_time(monkeypatch):
    monkeypatch.setattr(evaluation, "_SPARE_BYTES", DATA.nbytes)
    held = [Tensor(DATA)]
    for _ in range(6):
        held.append(held[-1] + 1)
    stagec.realize(held[6])
    assert [x.is_pending for x in held[1:]] == [True, True, True, False, False, False]
    assert_array_equal(held[3], DATA + 3)
    assert not any(x.is_pending for x in held)


def test_a_held_broadcast_is_never_stored():
    huge = Tensor.ones((1 << 20, 1 << 20))
    for i in range(3):
        assert huge[i, :4].sum().item() == 4
    assert huge.is_pending


def test_a_long_chain_is_computed_in_segments_that_repeat(programs):
    x = Tensor(np.zeros(4, np.int32))
    first = weakref.ref(x._as_lazy())
    for i in range(20_000):
        x = -(((x + i) * 1) ^ 0) * -1
        assert x._as_lazy().array is not None or x._as_lazy().depth <= 2 * pending._LONG_CHAIN
    assert x.tolist() == [sum(range(20_000))] * 4
    assert len(programs) <= 3 and first() is None


def test_a_wide_graph_is_split(monkeypatch, programs):
    monkeypatch.setattr(evaluation, "_MOST_OPS", 8)
    level = [Tensor(DATA) + i for i in range(16)]
    while len(level) > 1:
        level = [a + b for a, b in zip(level[::2], level[1::2], strict=True)]
    assert_array_equal(level[0], 16 * DATA + 120)
    assert max(len(graph.nodes) for graph in programs) == 8


def test_a_chain_keeps_a_bounded_number_of_snapshots(monkeypatch):
    monkeypatch.setattr(pending, "_MANY_BYTES", 0)
    total = Tensor(DATA)
    for _ in range(20):
        total = total + DATA
        assert not total.is_pending or total._as_lazy().depth < 8
    assert_array_equal(total, 21 * DATA)


def _by_subscript(x):
    x[...] = 0


def _as_buffer(x):
    compilation.compile(lambda buffer: F.buffer_store(buffer, 0))(BufferType("float32", x.shape))(x)


def _through_dlpack(x):
    np.from_dlpack(x)[...] = 0


@pytest.mark.parametrize("write", [_by_subscript, _as_buffer, _through_dlpack])
@pytest.mark.parametrize("make", [Tensor, lambda data: Tensor(data) * 1])
def test_a_write_changes_no_earlier_result(write, make):
    x = make(DATA)
    doubled, same = x * 2, +x
    write(x)
    assert_array_equal(x, 0 * DATA)
    assert_array_equal(same, DATA)
    write(same)
    assert_array_equal(doubled, 2 * DATA)


def test_small_readers_are_computed_so_that_a_large_tensor_is_written_in_place():
    x = Tensor(np.ones((512, 512), np.float32))
    memory, row = x._memory(), +x[3]
    x[3] = x[4] * 5
    assert x._memory() is memory and memory[3, 0] == 5
    assert_array_equal(row, np.ones(512))


def test_a_failing_reader_does_not_stop_a_write():
    x = Tensor(np.ones((512, 512), np.float32))
    bad = x[Tensor([512]) + 1]
    x[0] = 2
    assert x[0, 0].item() == 2
    with pytest.raises(OutOfRangeError):
        bad.to_numpy()


def test_arrays_are_snapshots_and_shared_memory_does_not_wait():
    source = DATA.copy()
    shared = Tensor.from_dlpack(source[::-1])
    results = Tensor(DATA) + source, (Tensor(DATA) + 0) + shared, shared[1:3] * 1, +shared
    assert [result.is_pending for result in results] == [True, False, False, False]
    source[...] = -1
    expected = 2 * DATA, DATA + DATA[::-1], DATA[::-1][1:3], DATA[::-1]
    for result, values in zip(results, expected, strict=True):
        assert_array_equal(result, values)


def test_a_pending_tensor_serves_wherever_a_tensor_does():
    def pending():
        return Tensor(DATA) + 1

    captured, spec = pending(), pending()
    declared = TensorType("float32", DATA.shape)
    run = compilation.compile(
        lambda x: x + captured + F.constant_external("w", declared), weights={"w": pending()}
    )(spec)
    assert spec.is_pending
    assert_array_equal(run(pending()), 3 * DATA + 3)
    assert_array_equal(pickle.loads(pickle.dumps(pending())), DATA + 1)
    assert_array_equal(copy.deepcopy(pending()), DATA + 1)
    assert repr(pending()) == repr(Tensor(DATA + 1))


def test_threads_share_pending_tensors():
    common = F.exp(Tensor(DATA) / 24)

    def work(i):
        return [(common * i + j).to_numpy() for j in range(30)]

    with ThreadPoolExecutor(4) as pool:
        for i, results in enumerate(pool.map(work, range(8))):
            assert_allclose(results, [np.exp(DATA / 24) * i + j for j in range(30)], rtol=1e-6)


STARTS = {
    "ones": lambda xp: xp.ones(6, dtype="float32"),
    "zeros": lambda xp: xp.zeros((2, 3), dtype="float32"),
    "full": lambda xp: xp.full((2, 3), 2.5, dtype="float32"),
    "arange": lambda xp: xp.arange(9, -3, -2, dtype="float32"),
}


@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
def test_a_loop_from_a_filled_tensor_compiles_once(start, programs):
    x, expected = start(Tensor), start(np)
    for i in range(3):
        x, expected = x * 0.5 + i, expected * 0.5 + i
        assert_array_equal(x, expected)
    assert len(programs) == 1
