"""The command line, with one of its files damaged."""

import contextlib
import io
import re
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import safetensors.numpy

from stagec import TensorType, cli, compilation
from stagec import functional as F
from stagec.graph import ModelGraph
from tests.helpers import assert_close, sample
from tests.stress.damage.mutations import edit_bytes, edit_text

X, W = sample(3, 4), sample(4, 2)


def run_command(*arguments):
    """Whether the command succeeds. If not, it must say why."""
    complaints = io.StringIO()
    output = io.TextIOWrapper(io.BytesIO(), "utf-8")
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(complaints):
        code = cli.main(list(map(str, arguments)))
    assert code == 0 or re.search(r"stagec: error: \S", complaints.getvalue())
    return code == 0


@cache
def _files():
    def model(x):
        return F.relu(x @ F.constant_external("w", TensorType("float32", W.shape)))

    staged = compilation.stage(model)(TensorType("float32", ["n", 4]))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        staged.save(folder / "model.mlir")
        staged.save(folder / "model.mlirbc")
        staged.compile().export(folder / "model.stagec")
        ModelGraph.from_staged(staged, {"w": W}).export_onnx(folder / "model.onnx")
        np.save(folder / "x.npy", X)
        np.savez(folder / "x.npz", x=X)
        np.savez_compressed(folder / "w.npz", w=W)
        safetensors.numpy.save_file({"w": W}, folder / "w.safetensors")
        return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}


def _edit_npy_header(rng, data):
    end = 10 + int.from_bytes(data[8:10], "little")
    header = edit_text(rng, data[10:end].decode()).encode()[: 2**16 - 1]
    return data[:8] + len(header).to_bytes(2, "little") + header + data[end:]


def try_command(rng, folder):
    files = _files()
    name = rng.choice([*files, "x.npy", "x.npz", "w.npz"])
    edit = _edit_npy_header if name == "x.npy" and rng.random() < 0.6 else edit_bytes
    for each, data in files.items():
        (folder / each).write_bytes(edit(rng, data) if each == name else data)
    with contextlib.chdir(folder):
        if name.startswith("model"):
            command = rng.choice(
                [["inspect"], ["visualize", "-o", "graph.svg"], ["opt", "--to", "fuse"]]
            )
            return "read" if run_command(*command, name) else "refused"
        inputs, weights = (name, "w.npz") if name.startswith("x") else ("x.npy", name)
        if not run_command("run", "model.stagec", inputs, "--weights", weights, "-o", "y.npy"):
            return "refused"
        if not name.endswith(".npz"):  # Only an archive has checksums.
            return "read"
        assert_close(np.load("y.npy"), np.maximum(X @ W, 0))
        return "right"
