"""What the commands do with files of the wrong kind or name, and that they spare their inputs."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from stagec import compilation, nn
from stagec.cli import main
from stagec.graph import ModelGraph
from tests.runtime.test_weight_formats import LFS_POINTER, save_npz

X = np.ones((1, 2), np.float32)
WEIGHTS = {"weight": np.float32([[1, 2]]), "bias": np.float32([4])}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    staged = compilation.stage(nn.Linear(2, 1))(X)
    staged.save(folder / "m.mlir")
    staged.compile(WEIGHTS).export(folder / "m.stagec")
    graph = ModelGraph.from_staged(staged, WEIGHTS)
    graph.export_onnx(folder / "m.onnx", save_as_external_data=True)
    graph.export_onnx(folder / "m.pb")
    (folder / "shards").mkdir()
    save_file(WEIGHTS, folder / "w.safetensors")
    save_npz(folder / "shards" / "W.NPZ", **WEIGHTS, config={"layers": 1})
    save_npz(folder / "X.NPZ", x=X, note=None)
    np.save(folder / "x.npy", X)
    (folder / "pointer.onnx").write_bytes(LFS_POINTER)
    (folder / "frozen_graph.pb").write_bytes(b"\n\x05input")
    return folder


@pytest.fixture(autouse=True)
def files(originals, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(originals, tmp_path / "copies"))
    os.symlink("m.mlir", "link")
    os.link("m.onnx", "twin")
    os.symlink("gone", "dangling.onnx")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile m.onnx -o m.onnx", "would replace the input"),
        ("compile m.onnx -o twin", "would replace the input"),
        ("compile m.onnx -o m.onnx.data", "would replace the input"),
        ("compile m.mlir -o link", "would replace the input"),
        ("compile m.stagec -o shards/../m.stagec", "would replace the input"),
        ("compile m.mlir --weights w.safetensors -o w.safetensors", "would replace the input"),
        ("run m.stagec x.npy -o x.npy", "would replace the input"),
        ("run m.mlir x.npy --weights shards -o shards/W.NPZ", "would replace the input"),
        ("opt m.mlir --to fuse -o m.mlir", "would replace the input"),
        ("compile m.mlir -o libm.so", "can write only a stagec artifact (.stagec)"),
        ("compile m.mlir -o m.onnx", "can write only a stagec artifact"),
        ("opt m.mlir --to stage -o m.mlirbc", "can write only MLIR text"),
        ("opt m.mlir --to assembly -o m.o", "can write only assembly"),
        ("compile m.mlir --device gpu:0:sm_80 --target x86-64", "does not run on --device"),
        ("opt m.onnx --to stage", "but an ONNX model"),
        ("inspect w.safetensors", "but a safetensors file of weights"),
        ("visualize w.safetensors", "but a safetensors file of weights"),
        ("inspect pointer.onnx", "Git LFS pointer"),
        ("visualize pointer.onnx", "Git LFS pointer"),
        ("inspect dangling.onnx", "dangling link"),
        ("inspect frozen_graph.pb", "ONNX model"),
        ("inspect shards", "Is a directory"),
        ("run m.mlir x.npy --weights m.onnx", "but an ONNX model"),
        ("run m.stagec pointer.onnx", "Git LFS pointer"),
    ],
)
def test_a_refusal_names_the_cause_and_changes_nothing(capsys, line, message):
    before = contents()
    assert main(line.split()) == 1
    assert message in capsys.readouterr().err
    assert contents() == before


@pytest.mark.parametrize("program", ["m.pb", "m.mlir --weights shards/W.NPZ"])
def test_names_in_capitals_notes_in_archives_and_onnx_by_another_name(program):
    assert main(f"run {program} X.NPZ -o Y.NPY".split()) == 0
    assert np.load("Y.NPY").tolist() == [[7]]


@pytest.mark.parametrize(
    "line", ["opt m.mlir --to fuse -o out", "compile m.mlir -o out", "run m.stagec x.npy -o o.npy"]
)
def test_an_output_keeps_its_mode(line):
    (output := Path(line.split()[-1])).touch(0o600)
    assert main(line.split()) == 0
    assert (output.stat().st_mode & 0o777, output.stat().st_size > 0) == (0o600, True)
