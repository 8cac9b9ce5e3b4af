"""ONNX's random ops: their distributions, and what makes their numbers differ or repeat."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import stagec
import stagec.onnx
from stagec.cli import main
from stagec.graph import BenchOptions, FailedPreconditionError
from stagec.onnx import Backend, InferenceSession, InvalidModelError
from tests.onnx.texts import by_onnx_runtime, parsed

sweep = pytest.mark.sweep
ZEROS = np.zeros(8, np.float32)
NOISY = """g (float[n] x) => (float[n] free, float[n] seeded) {
    free = RandomNormalLike(x)
    seeded = RandomNormalLike<seed = 7.5>(x)
}"""


def finalized(model):
    graph = stagec.onnx.load(model)
    graph.finalize()
    return graph


def drawn(graph, *inputs):
    return [y.to_numpy() for y in graph.run(list(inputs))]


def all_differ(*arrays):
    numbers = np.concatenate([np.ravel(x) for x in arrays])
    return len(set(numbers.tolist())) == len(numbers)


def test_each_run_draws_anew_and_a_seed_repeats_the_sequence():
    graphs = [finalized(parsed(NOISY)) for _ in range(2)]
    assert graphs[0].input_names() == ["x"]
    first, second = (np.array([drawn(graph, ZEROS) for _ in range(3)]) for graph in graphs)
    assert all_differ(first, second[:, 0])
    np.testing.assert_array_equal(first[:, 1], second[:, 1])


def test_a_session_counts_the_runs_of_all_its_threads():
    session, backend = InferenceSession(parsed(NOISY)), Backend.prepare(parsed(NOISY))
    assert [x.name for x in session.get_inputs()] == ["x"]
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda _: session.run(["seeded"], {"x": ZEROS})[0], range(40)))
    in_turn = [backend.run([ZEROS])[1] for _ in range(40)]
    assert len({y.tobytes() for y in runs}) == 40
    assert {y.tobytes() for y in runs} == {y.tobytes() for y in in_turn}


@sweep
def test_each_node_site_and_turn_draws_its_own():
    text = """g (float[3, 8] x, int64 n) => (float[8] a, float[8] b, float[8] c, float[8] d,
                                              float[3, 3, 8] looped) {
        a = my.noise()
        b = my.noise()
        c = RandomNormal<shape = [8], seed = 1.0>()
        d = RandomNormal<shape = [8], seed = 1.0>()
        looped = Loop(n, "") <body = turn (int64 i, bool on) => (bool again, float[3, 8] rows) {
            again = Identity(on)
            rows = Scan(x) <num_scan_inputs = 1, body = row (float[8] r) => (float[8] y) {
                y = my.noise()
            }>
        }>
    }"""
    function = """<domain: "my", opset_import: ["": 18]>
        noise () => (y) { y = RandomNormal<shape = [8], seed = 1.0>() }"""
    graph = finalized(parsed(text, functions=function))
    assert all_differ(*drawn(graph, np.zeros((3, 8), np.float32), np.array(3)))
    assert [body.name for body in graph.bodies() if "noise" in body.name] == ["noise"]


@sweep
@pytest.mark.parametrize(
    ("node", "dtype", "mean", "deviation"),
    [
        ("RandomNormal<shape = [100, 400], mean = 2.0, scale = 3.0>()", "float", 2, 3),
        ("RandomNormalLike<dtype = 11>(x)", "double", 0, 1),
        ("RandomUniform<shape = [100, 400], low = -1.0, high = 5.0>()", "float", 2, 3**0.5),
        ("RandomUniformLike<dtype = 10>(x)", "float16", 0.5, 12**-0.5),
        ("Bernoulli<dtype = 6>(x)", "int32", 0.1, 0.3),
        ("Multinomial<sample_size = 400>(logits)", "int32", 1.5, 0.75**0.5),
    ],
)
def test_distributions(node, dtype, mean, deviation):
    logits = np.tile(np.array([1, -np.inf, 1 + np.log(3)], np.float32), (100, 1))
    model = parsed(f"g (float[n, 400] x) => ({dtype}[n, 400] y) {{ y = {node} }}", logits=logits)
    (y,) = drawn(finalized(model), np.full((100, 400), 0.1, np.float32))
    assert y.shape == (100, 400)
    wide = y.astype(np.float64)
    np.testing.assert_allclose([wide.mean(), wide.std()], [mean, deviation], atol=0.05 * deviation)


@sweep
def test_dropout_follows_a_mode_and_a_ratio_that_are_data():
    text = """g (float[n] x, float ratio, bool trains) => (float[n] y, bool[n] mask) {
        y, mask = Dropout<seed = 3>(x, ratio, trains)
    }"""
    graph, x = finalized(parsed(text)), np.arange(10_000, dtype=np.float32)
    for ratio, trains, kept in [(0.75, True, 0.25), (0.75, False, 1), (0, True, 1)]:
        y, mask = drawn(graph, x, np.array(ratio, np.float32), np.array(trains))
        np.testing.assert_array_equal(y, x * mask / kept)
        assert abs(mask.mean() - kept) <= 0.03 * (kept < 1)


def test_a_dropout_that_drops_nothing_needs_no_seed_and_a_bad_ratio_is_refused():
    def load(ratio, trains):
        text = "g (float[n] x) => (float[n] y) { y = Dropout(x, ratio, trains) }"
        return stagec.onnx.load(parsed(text, ratio=np.float32(ratio), trains=np.array(trains)))

    for graph in (load(0.5, False), load(0, True)):
        assert graph.staged().graph.input_names() == ["x"]
    with pytest.raises(InvalidModelError, match="ratio must be"):
        load(1, True)


@sweep
def test_copies_merges_and_timings_feed_the_seeds():
    graph = stagec.onnx.load(parsed(NOISY))
    with pytest.raises(FailedPreconditionError, match="new seed"):
        graph.rename_input("random_seed", "other")
    graph.merge(graph.copy(), {"free": "x"})
    assert graph.input_names() == ["x"]
    graph.finalize()
    assert all_differ(*(drawn(graph, ZEROS)[0] for _ in range(3)))
    assert graph.bench([[8]], BenchOptions(warmup=0, iterations=2)).batch_size


@sweep
def test_what_leaves_the_graph_takes_the_seed_as_an_input(tmp_path):
    graph = finalized(parsed(NOISY))
    runs = [drawn(graph, ZEROS)[1] for _ in range(2)]
    graph.staged().compile().export(tmp_path / "noisy.stagec")
    graph.export_onnx(tmp_path / "noisy.onnx")
    artifact, exported = stagec.load(tmp_path / "noisy.stagec"), onnx.load(tmp_path / "noisy.onnx")
    for number, expected in enumerate(runs):
        feeds = {"x": ZEROS, "random_seed": np.array(number, np.int64)}
        np.testing.assert_array_equal(artifact(**feeds)[1], expected)
        np.testing.assert_allclose(by_onnx_runtime(exported, feeds)[1], expected, atol=1e-5)


@sweep
@pytest.mark.cpu_only
def test_the_command_line_feeds_the_seed_unless_it_compiles(tmp_path):
    model, x = str(tmp_path / "noisy.onnx"), str(tmp_path / "x.npy")
    onnx.save(parsed(NOISY), model)
    np.save(x, ZEROS)
    for name in "ab":
        assert not main(["run", model, x, "-o", str(tmp_path / f"{name}.npz")])
    assert all_differ(*(np.load(tmp_path / f"{name}.npz")["free"] for name in "ab"))
    assert not main(["bench", model, x, "--calls", "1"])
    assert not main(["compile", model, "--c", str(tmp_path)])
    assert "random_seed" in (tmp_path / "model.h").read_text()
