"""The programs in the docs of each release must run with every later one.

`record.py` stores them under `released/`, one script for each page. None is ever edited.
"""

import runpy
import shlex
from contextlib import nullcontext

import numpy as np
import pytest
from safetensors.numpy import save_file

from stagec import TensorType, cli, compilation
from stagec import functional as F
from stagec.runtime.target import host_target, named_target
from tests.compatibility.record import RELEASED
from tests.gpu.harness import simulated_gpus

#: For a script that needs upgrade steps of CHANGELOG.md: each text to replace, and its replacement.
UPGRADES = {"0.1.0/deploying.py": {'(2, ["batch"])': '(4, ["batch"])'}}


def name_of(path):
    return path.relative_to(RELEASED).as_posix()


def each_script(suffix):
    return pytest.mark.parametrize("path", sorted(RELEASED.glob(f"*/*{suffix}")), ids=name_of)


def upgraded(path):
    script = path.read_text(encoding="utf-8")
    for old, new in UPGRADES.get(name_of(path), {}).items():
        assert script.count(old) == 1
        script = script.replace(old, new)
    return script


@each_script(".py")
def test_the_python_of_a_page_runs(path, tmp_path, monkeypatch):
    script = tmp_path / f"{path.stem}_md.py"
    script.write_text(upgraded(path), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    with simulated_gpus() if path.name.startswith("gpu") else nullcontext():
        runpy.run_path(str(script), run_name="__main__")


def write_the_files_that_commands_name():
    def embed(tokens, mask):
        table = F.constant_external("table", TensorType("float32", [10, 4]))
        return F.take(table, tokens, axis=0) * mask[..., None]

    weights = {"table": np.ones((10, 4), np.float32)}
    specs = [TensorType(dtype, ["batch", "length"]) for dtype in ("int64", "float32")]
    staged = compilation.stage(embed)(*specs)
    staged.save("model.mlir")
    staged.save("program.mlir")
    graph = staged.graph
    graph.bind_weights(weights)
    graph.export_onnx("model.onnx")
    save_file(weights, "model.safetensors")
    np.save("tokens.npy", np.int64([[1, 2, 3]]))
    np.save("mask.npy", np.float32([[1, 1, 0]]))


@each_script(".sh")
def test_the_commands_of_a_page_run(path, tmp_path, monkeypatch):
    script = upgraded(path)
    if "--target x86-64-v3" in script and named_target("x86-64-v3").obstacle_on(host_target()):
        pytest.skip("the page runs code for x86-64-v3")
    monkeypatch.chdir(tmp_path)
    write_the_files_that_commands_name()
    for line in script.splitlines():
        _, *arguments = shlex.split(line, comments=True)
        assert cli.main(arguments) == 0, line
