"""GGUF files: what is read from them, and how their weights reach every kind of program."""

import pickle
import sys

import gguf
import numpy as np
import pytest

import stagec
from stagec import (
    DType,
    MissingPackageError,
    TensorType,
    WeightError,
    compilation,
    load_weights,
    nn,
)
from stagec import functional as F
from stagec.graph import trace
from tests.kernels.gguf_weights import in_blocks, write_gguf
from tests.kernels.harness import assert_close, normal

W, X = in_blocks("Q4_0", 64, 256), normal(2, 256)
EXPECTED = X.astype(np.float64) @ gguf.dequantize(W.blocks, gguf.GGMLQuantizationType.Q4_0).T


def layer():
    return nn.Linear(256, 64, bias=False)


def is_narrow(run):
    return run._function.packed.block.nbytes < 1.1 * W.nbytes


@pytest.fixture
def path(tmp_path):
    def describe(writer):
        writer.add_token_list(["a", "bc"])
        writer.add_array("nested", [[1, 2], [3]])

    return write_gguf(tmp_path / "model.gguf", {"weight": W}, describe)


def test_floats_and_integers_arrive_as_they_are(tmp_path):
    dtypes = "float16", "bfloat16", "float32", "float64", "int8", "int32"
    arrays = {name: (normal(2, 3, 5) * 9).astype(DType[name].dtype) for name in dtypes}
    write_gguf(tmp_path / "any.gguf", arrays)
    weights = load_weights(tmp_path)
    assert list(weights) == list(arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(weights[name], array, strict=True)


def test_a_quantized_tensor_acts_as_its_numbers(path):
    weights = load_weights(path)
    w, numbers = weights["weight"], gguf.dequantize(W.blocks, gguf.GGMLQuantizationType.Q4_0)
    assert (w.shape, w.dtype, w.nbytes, w.block_format) == ((64, 256), np.float32, 9216, "Q4_0")
    assert weights.stored["weight"].dtype is DType.float32
    for use in (np.asarray, lambda x: 2 * x.T, lambda x: x[3:, 5], lambda x: x[[4, 1]], np.sum):
        np.testing.assert_array_equal(np.asarray(use(w)), use(numbers), strict=True)
    np.testing.assert_array_equal(F.asarray(w).to_numpy(), numbers)
    assert w.copy(order="K").block_format == "Q4_0"
    assert w[::2].block_format == pickle.loads(pickle.dumps(w)).block_format == "Q4_0"
    with pytest.raises(ValueError, match="read-only"):
        w += 1


def test_a_rare_format_is_dequantized_and_an_unknown_one_refused(tmp_path):
    rare = in_blocks("IQ4_NL", 64, 256)
    weights = load_weights(write_gguf(tmp_path / "a.gguf", {"weight": rare}))
    assert_close(compilation.compile(layer(), weights)(X)(X).to_numpy(), X @ rare.T)
    weights = load_weights(write_gguf(tmp_path / "b.gguf", {"weight": in_blocks("Q8_K", 64, 256)}))
    with pytest.raises(WeightError, match="Q8_K"):
        compilation.compile(layer(), weights)(X)


def test_any_part_of_a_split_model_opens_all(tmp_path):
    arrays = {name: normal(4, size) for name, size in zip("abc", (1, 2, 3), strict=True)}
    write_gguf(tmp_path / "m.gguf", arrays, split_max_tensors=1)
    first, second, third = sorted(tmp_path.iterdir())
    for path in (first, third, tmp_path):
        np.testing.assert_equal(dict(load_weights(path)), arrays)
    second.rename(tmp_path / "alone.gguf")
    with pytest.raises(WeightError, match=r"00002-of-00003\.gguf' is missing"):
        load_weights(first)
    with pytest.raises(WeightError, match="one of 3 parts"):
        load_weights(tmp_path / "alone.gguf")


def test_a_cut_or_damaged_file_gives_a_weight_error(path):
    data = path.read_bytes()
    header = data.index(b"weight") + 40
    for length in (*range(0, header, 7), len(data) - 1):
        path.write_bytes(data[:length])
        with pytest.raises(WeightError, match=r"model\.gguf"):
            load_weights(path)
    refusals = 0
    for position in range(header):
        path.write_bytes(data[:position] + b"\xff" + data[position + 1 :])
        try:
            [np.asarray(weight) for weight in load_weights(path).values()]
        except WeightError:
            refusals += 1
    assert refusals > header * 3 // 4


def test_a_missing_package_is_named(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "stagec.runtime.weights.gguf_files", None)
    monkeypatch.delattr("stagec.runtime.weights.gguf_files", raising=False)
    with pytest.raises(MissingPackageError, match=r"stagec\[gguf\]"):
        load_weights(path)


@pytest.mark.cpu_only
def test_binding_follows_the_formats_and_an_artifact_keeps_them(path, tmp_path):
    unbound = compilation.compile(layer())(X)
    run = unbound.bind(load_weights(path))
    assert is_narrow(run)
    floats = {"weight": np.asarray(W)}
    run.export(tmp_path / "bare.stagec", weights=False)
    bare = stagec.load(tmp_path / "bare.stagec")
    for each in (run, run.bind(floats), bare.bind({"weight": W}), pickle.loads(pickle.dumps(run))):
        assert_close(each(X).to_numpy(), EXPECTED)
    with pytest.raises(WeightError, match="'weight' in Q4_0, but it is given in no block format"):
        bare.bind(floats)


@pytest.mark.sweep
@pytest.mark.cpu_only
def test_an_export_for_another_cpu_stays_narrow(path, tmp_path):
    weights, file = load_weights(path), tmp_path / "model.stagec"
    run = compilation.compile(layer(), weights)(X)
    for target in ("x86-64-v2", "x86-64"):
        run.export(file, target=target, weights=weights)
        run = stagec.load(file)
        assert is_narrow(run)
        assert_close(run(X).to_numpy(), EXPECTED)


@pytest.mark.sweep
def test_jit_vmap_and_graphs_take_a_checkpoint_or_a_dict(path):
    for weights in (load_weights(path), {"weight": W}):
        assert_close(stagec.jit(layer(), weights=weights)(X).to_numpy(), EXPECTED)
        assert_close(stagec.jit(stagec.vmap(layer()), weights=weights)(X).to_numpy(), EXPECTED)
        inner = stagec.jit(layer(), weights=weights)
        assert_close(compilation.compile(lambda x, f=inner: f(x))(X)(X).to_numpy(), EXPECTED)
        graph = trace(layer(), TensorType("float32", X.shape), weights=weights)
        graph.finalize()
        assert_close(graph.run([X])[0].to_numpy(), EXPECTED)
    assert_close((F.asarray(X) @ W.T).to_numpy(), EXPECTED)
    assert_close(compilation.compile(lambda x: x @ F.asarray(W).T)(X)(X).to_numpy(), EXPECTED)
