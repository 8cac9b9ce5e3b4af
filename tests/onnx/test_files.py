"""External data, damaged files, and the command line."""

import os
import random

import numpy as np
import onnx
import pytest

import stagec.onnx
from stagec import StagecError, UnsupportedError
from stagec.cli import main
from stagec.onnx import InvalidModelError
from tests.helpers import assert_close, sample
from tests.onnx.texts import parsed
from tests.processes import run_python

X, W = sample(2, 40), sample(40, 30)


def linear():
    return parsed("g (float[n, 40] x) => (float[] y) { y = MatMul(x, w) }", w=W)


def with_data(folder, **entries):
    """The path of a model whose weight has these entries for its external data."""
    folder.mkdir(exist_ok=True)
    (folder / "data").write_bytes(b"pad" + W.tobytes())
    model = linear()
    (weight,) = model.graph.initializer
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in ({"location": "data", "offset": 3} | entries).items():
        weight.external_data.add(key=key, value=str(value))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def assert_runs(graph):
    graph.finalize()
    assert_close(graph.run([X])[0], X @ W)


def test_external_data_past_two_gigabytes(tmp_path):
    path = with_data(tmp_path, offset=2**32 + 1)
    with (tmp_path / "data").open("r+b") as sparse:
        sparse.seek(2**32 + 1)
        sparse.write(W.tobytes())
    assert_runs(stagec.onnx.load(path))


def test_a_proto_needs_the_folder_of_its_data(tmp_path):
    proto = onnx.load(with_data(tmp_path), load_external_data=False)
    assert_runs(stagec.onnx.load(proto, data_folder=tmp_path))
    with pytest.raises(InvalidModelError, match="data_folder="):
        stagec.onnx.load(proto)


def test_a_model_and_its_data_may_be_links_into_one_folder(tmp_path):
    with_data(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "data"):
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    assert_runs(stagec.onnx.load(tmp_path / "snapshot/model.onnx"))


@pytest.mark.parametrize("store", ["blobs/1a", "repo/blobs"])
def test_a_model_and_its_data_may_be_links_into_a_hub_cache(tmp_path, store):
    snapshot = tmp_path / "hub/repo/snapshots/main/onnx"
    snapshot.parent.mkdir(parents=True)
    path = with_data(snapshot)
    for name, folder in (("model.onnx", store), ("data", "blobs/2b")):
        (tmp_path / "hub" / folder).mkdir(parents=True)
        (snapshot / name).symlink_to((snapshot / name).rename(tmp_path / "hub" / folder / "hash"))
    assert_runs(stagec.onnx.load(path))
    (tmp_path / "other/blobs").mkdir(parents=True)
    (snapshot / "data").unlink()
    (snapshot / "data").symlink_to(with_data(tmp_path / "other/blobs/2b").with_name("data"))
    with pytest.raises(InvalidModelError, match="leaves the model's folder"):
        stagec.onnx.load(path)


@pytest.mark.parametrize(
    ("entries", "fault"),
    [
        ({"location": "absent"}, "is missing"),
        ({"location": "pipe"}, "no plain file"),
        ({"location": "../outer/data"}, "leaves the model's folder"),
        ({"location": "link"}, "leaves the model's folder"),
        ({"location": "{folder}/data"}, "leaves the model's folder"),
        ({"location": "a\0b"}, "cannot be read"),
        ({"offset": 4}, "may be truncated"),
        ({"offset": -1}, "lie outside"),
        ({"length": 12}, "do not fit float32"),
        ({"offset": "many"}, "no number"),
    ],
)
def test_bad_external_data(tmp_path, entries, fault):
    with_data(tmp_path / "outer")
    folder = tmp_path / "inner"
    path = with_data(folder, **{key: str(x).format(folder=folder) for key, x in entries.items()})
    (folder / "link").symlink_to(tmp_path / "outer/data")
    os.mkfifo(folder / "pipe")
    with pytest.raises(InvalidModelError, match=f"the tensor 'w'.*{fault}"):
        stagec.onnx.load(path)


def test_every_truncation_is_refused():
    data = parsed("g (float[2] x) => (float[] y) { y = Add(x, w) }", w=sample(2))
    del data.opset_import[1]
    data = data.SerializeToString()
    for size in range(len(data)):
        with pytest.raises(InvalidModelError):
            stagec.onnx.load(data[:size])


def test_a_damaged_model_loads_or_is_refused():
    text = """g (float[n, 2, 4] x) => (float[] y) { s = Shape(x)
        c = Conv<pads = [1, 1]>(x, w)  r = Reshape(c, s)  y = Softmax<axis = 1>(r) }"""
    data, choices, refused = (
        parsed(text, w=sample(2, 2, 3)).SerializeToString(),
        random.Random(0),
        0,
    )
    for _ in range(600):
        damaged = bytearray(data)
        damaged[choices.randrange(len(data))] = choices.randrange(256)
        try:
            stagec.onnx.load(damaged)
        except StagecError:
            refused += 1
    assert 300 < refused < 600


_RECURSIVE = '<domain: "my", opset_import: ["": 18, "my": 1]> F (x) => (y) { y = my.F(x) }'


@pytest.mark.parametrize(
    ("nodes", "fault"),
    [
        ("a = Add(x, y)  y = Relu(a)", "a cycle through"),
        ("y = my.F(x)", "'F' calls itself"),
        ("y = Relu(z)", "Relu node 'y': nothing gives the value 'z'"),
        ("y = Relu(x)  y = Neg(x)", "two nodes give the value 'y'"),
        ("y = Add(x)", "it has 1 inputs"),
        ("y = Relu<alpha = 1.0>(x)", "no attribute 'alpha'"),
        ("y = Concat(x, x)", "lacks the attribute 'axis'"),
        ("y = IsNaN(x)", "declared as float32, but is bool"),
    ],
)
def test_a_graph_that_breaks_the_rules(nodes, fault):
    with pytest.raises(InvalidModelError, match=fault):
        stagec.onnx.load(parsed(f"g (float[2] x) => (float[] y) {{ {nodes} }}", 18, _RECURSIVE))


def test_nodes_may_come_in_any_order():
    assert_runs(stagec.onnx.load(parsed(
        "g (float[n, 40] x) => (float[] y) { y = Identity(h)  h = MatMul(x, w) }", w=W
    )))  # fmt: skip


def test_one_error_lists_all_unsupported_ops():
    text = """g (float[2] x, bool c) => (float[] y) {
        [one] a = StringSplit(x)  [two] b = StringSplit(x)
        y = If(c) <then_branch = t () => (float[] u) { [deep] u = my.Odd(x) },
                   else_branch = e () => (float[] x) {}>
    }"""
    with pytest.raises(UnsupportedError) as caught:
        stagec.onnx.load(parsed(text))
    assert "StringSplit (opset 18): 'one', 'two'\n  my.Odd (opset 1): 'deep'" in str(caught.value)


def test_the_command_line_and_an_artifact_without_onnx(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(with_data(tmp_path).parent)
    np.save("x.npy", X)
    for command in ("inspect", "run x.npy -o y.npz", "bench --dim n=2", "compile", "visualize"):
        name, *rest = command.split()
        assert main([name, "model.onnx", *rest]) == 0
    assert "y: float32[n, 30]" in capsys.readouterr().out and (tmp_path / "model.html").exists()
    assert_close(np.load("y.npz")["y"], X @ W)
    run_python(f"""
        import sys
        sys.modules["onnx"] = sys.modules["mlir"] = None
        import numpy as np, stagec
        (y,) = stagec.load({str(tmp_path / "model.stagec")!r})(np.load({str(tmp_path / "x.npy")!r}))
        np.testing.assert_array_equal(y, np.load({str(tmp_path / "y.npz")!r})["y"])
    """)


def test_a_missing_onnx_package_is_blamed_on_the_line_that_needs_it():
    run_python("""
        import sys
        sys.modules["onnx"] = None
        import stagec
        for use in (lambda path: stagec.onnx.load(path), stagec.graph.ModelGraph().export_onnx):
            try:
                use("model.onnx")
            except stagec.MissingPackageError as error:
                assert "install onnx" in error.message and error.location.file == "<string>"
            else:
                sys.exit(1)
    """)
