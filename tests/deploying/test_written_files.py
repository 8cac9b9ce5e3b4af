"""What every writer owes the file that it replaces, and the author whose lines it names."""

import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import stagec
from stagec import InvalidValueError, ParseError, compilation
from stagec.graph import ModelGraph
from stagec.runtime.artifacts import container
from stagec.runtime.artifacts.files import read_file
from stagec.runtime.artifacts.functions import Artifact, write_artifact
from tests.deploying import model
from tests.processes import ROOT


@pytest.fixture(scope="module")
def writers(run):
    staged = model.stage()
    graph = ModelGraph.from_staged(staged, model.WEIGHTS)
    return {
        "a.stagec": run.export,
        "a.mlir": staged.save,
        "a.onnx": graph.export_onnx,
        "a.dot": graph.visualize,
        "a.json": run.profile({"tokens": model.TOKENS}, scale=0.5).save_chrome_trace,
    }


each_writer = pytest.mark.parametrize("name", ["a.stagec", "a.mlir", "a.onnx", "a.dot", "a.json"])


@each_writer
@pytest.mark.parametrize("mode", [0o600, 0o444, 0o775])
def test_a_link_is_followed_and_the_mode_is_kept(tmp_path, writers, name, mode):
    file, link = tmp_path / "blob", tmp_path / name
    file.write_text("old")
    file.chmod(mode)
    link.symlink_to("blob")
    writers[name](link)
    assert link.is_symlink()
    assert (stat.S_IMODE(file.stat().st_mode), file.stat().st_size > 100) == (mode, True)


def test_a_new_file_has_the_usual_mode(path):
    (other := path.with_name("other")).touch()
    assert path.stat().st_mode == other.stat().st_mode


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_the_owner_is_kept(run, path):
    os.chown(path, 1234, 5678)
    run.export(path)
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


def test_a_pipe_is_written_to_and_not_replaced(run, path):
    os.mkfifo(pipe := path.with_name("pipe"))
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(pipe.read_bytes)
        run.export(pipe)
        assert received.result() == path.read_bytes()
    assert pipe.is_fifo()


@each_writer
@pytest.mark.parametrize("other", ["libm.so", "libm.so.6", "M.O", "w.safetensors", "script.py"])
def test_a_name_that_promises_another_format_is_refused(tmp_path, writers, name, other):
    with pytest.raises(InvalidValueError, match=Path(name).suffix):
        writers[name](tmp_path / other)
    assert not list(tmp_path.iterdir())


def test_an_export_spares_the_checkpoint_that_it_reads(run, tmp_path):
    save_file(model.WEIGHTS, file := tmp_path / "weights.bin")
    weights = stagec.load_weights(file)
    with pytest.raises(InvalidValueError, match="would replace the input"):
        run.bind(weights).export(file)
    with pytest.raises(InvalidValueError, match="would replace the input"):
        run.export(file, weights=weights)
    np.testing.assert_array_equal(stagec.load_weights(file)["w"], model.WEIGHTS["w"])


def test_bytecode_is_written_for_its_suffix_in_capitals(tmp_path):
    model.stage().save(tmp_path / "M.MLIRBC")
    assert (tmp_path / "M.MLIRBC").read_bytes().startswith(b"ML\xefR")


def test_a_file_in_place_of_another_is_named_for_what_it_is(path):
    model.stage().save(module := path.with_name("m.mlir"))
    with pytest.raises(ParseError, match=r"a stagec artifact; give it to stagec\.load"):
        compilation.parse(path)
    with pytest.raises(stagec.ArtifactError, match="MLIR text"):
        stagec.load(module)
    for name in (str(module), "absent.MLIRBC"):
        with pytest.raises(ParseError, match=r"the name of a file.*pathlib\.Path"):
            compilation.parse(name)


def test_an_artifact_that_holds_folders_is_exported_without_them(run, path):
    staged = model.stage()
    artifact = Artifact(replace(run._program, source=str(staged)), None)
    path.write_bytes(b"".join(container.pack(write_artifact(artifact))))
    assert model.__file__.encode() in path.read_bytes()
    stagec.load(path).export(path)
    assert b'loc("model.py":' in path.read_bytes()
    assert str(ROOT).encode() not in path.read_bytes()


def test_tf32_holds_for_a_gpu_that_only_the_export_names(path):
    model.stage().compile(tf32=True).export(path, target="sm_80")
    assert read_file(path).function.executable.target.tf32


SCRIPT = """
import pickle, sys
from pathlib import Path
sys.path.append(str(Path(__file__).parents[1] / "library"))
import numpy as np, stagec
from stagec import compilation
from stagec.graph import BenchOptions
from outside import scaled
from parts.inside import picked

x, at = np.ones(4, np.float32), np.array([1])
staged = compilation.stage(lambda x, at: scaled(picked(x, at)) + 1)(x, at)
staged.save("m.mlir")
staged.save("m.mlirbc")
graph = staged.graph
graph.visualize("m.html")
graph.visualize("m.dot")
graph.export_onnx("m.onnx")
graph.finalize()
graph.bench([x, at], BenchOptions(iterations=1, profile_dir="."))
graph.compiled.export("m.stagec")
Path("m.pickle").write_bytes(pickle.dumps(graph.compiled))
try:
    stagec.load("m.stagec")(x, at + 9)
except IndexError as error:
    print(error.location)
"""


@pytest.mark.sweep
def test_no_file_names_a_folder_above_the_script(tmp_path):
    home, out = tmp_path / "private-home", tmp_path / "out"
    sources = {
        "project/script.py": SCRIPT,
        "project/parts/inside.py": "def picked(x, at):\n    return x[at]",
        "library/outside.py": "def scaled(x):\n    return x * 3",
    }
    for name, text in sources.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    out.mkdir()
    printed = subprocess.check_output(
        [sys.executable, "../private-home/project/script.py"],
        cwd=out,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        text=True,
    )
    assert printed == "parts/inside.py:2\n"
    assert all(f'"{name}"' in (out / "m.mlir").read_text() for name in ("outside.py", "script.py"))
    assert len(list(out.iterdir())) == 9
    for file in out.iterdir():
        for folder in ("private-home", "project/", "library/", str(ROOT)):
            assert folder.encode() not in file.read_bytes(), file.name
