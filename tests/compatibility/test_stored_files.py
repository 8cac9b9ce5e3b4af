"""Every file under `stored/` must open and run in every later release. None is ever rewritten."""

import platform
import re

import numpy as np
import pytest

import stagec
from stagec import compilation
from stagec.cli import main
from stagec.ir.mlir import from_mlir, to_mlir, to_text
from tests.compatibility.model import (
    OTHER_WEIGHTS,
    STORED,
    TOKENS,
    WEIGHTS,
    check,
    check_selecting,
    writers,
)
from tests.gpu.harness import simulated_gpus
from tests.processes import WITHOUT_MLIR, run_python

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86-64 code")


def each_file(pattern):
    return pytest.mark.parametrize("path", sorted(STORED.glob(pattern)), ids=lambda path: path.name)


def test_there_are_files_of_the_versions_that_are_written_today():
    assert [name for name in writers() if not (STORED / name).exists()] == []


@each_file("model.*")
def test_a_module_compiles_and_runs(path):
    staged = compilation.parse(path)
    assert list(staged.weights) == list(WEIGHTS)
    check(staged.compile(WEIGHTS))


@each_file("ops/*")
def test_every_op_is_still_read(path):
    texts = path.read_text(), to_text(to_mlir(from_mlir(path.read_text())))
    stored, read = (re.findall(r'"stage\.\w+"|scf\.\w+|call @', text) for text in texts)
    assert stored == read != []


@on_x86
@each_file("x86-64.*")
def test_an_artifact_runs_beside_todays_code(path):
    check(compilation.parse(STORED / "model.1.mlir").compile(WEIGHTS))  # Starts today's pool.
    old = stagec.load(path)
    check(old)
    check(old.bind(OTHER_WEIGHTS), OTHER_WEIGHTS)
    total = stagec.Tensor.zeros([16])
    assert old.profile({"tokens": TOKENS}, total, scale=0.5).kernels
    with pytest.raises(IndexError, match=r"index 20 is out of range(?s:.*)model\.py"):
        old({"tokens": TOKENS + 20}, total, scale=0.5)


@on_x86
@each_file("x86-64.*")
def test_an_artifact_runs_alone_and_without_mlir(path):
    code = """
        import sys, numpy, stagec, tests.extension.ops
        run = stagec.load(sys.argv[1])
        print(run({"tokens": numpy.arange(20)}, numpy.zeros(16, "float32"), scale=0.5).y.shape)
    """
    assert run_python(WITHOUT_MLIR, code, arguments=[path]) == "(10, 16)"


@on_x86
@each_file("x86-64.*")
def test_an_artifact_is_compiled_for_another_target(path, tmp_path):
    stagec.load(path).export(tmp_path / "new.stagec", target="x86-64-v2")
    check(stagec.load(tmp_path / "new.stagec"))


@on_x86
@each_file("halving.*")
def test_an_artifact_with_a_long_size_and_a_static_object_runs(path, tmp_path):
    x, y = tmp_path / "x.npy", tmp_path / "y.npy"
    np.save(x, np.arange(100, dtype=np.float32))
    assert main(["run", str(path), str(x), "-o", str(y)]) == 0
    assert np.load(y).tolist() == list(range(0, 2 * 38, 2))


@each_file("sm_80.*")
def test_a_gpu_artifact_runs(path):
    with simulated_gpus(1, assemble=False):
        old = stagec.load(path)
        check(old)
        check(old.bind(OTHER_WEIGHTS), OTHER_WEIGHTS)


@on_x86
@each_file("selecting.*")
def test_an_artifact_with_sizes_from_data_runs(path):
    with simulated_gpus(1, assemble=False):
        check_selecting(stagec.load(path))


@on_x86
@each_file("reserved_dim.*")
def test_a_dim_with_the_name_of_a_late_size_stays_a_dim(path):
    """A release without late sizes wrote these for `x[1:] * 2`, on `Dim("#0", min=1)` elements."""
    with simulated_gpus(1, assemble=False):
        run = stagec.load(path) if path.suffix == ".stagec" else compilation.parse(path).compile()
        assert run(np.float32([1, 2, 3])).tolist() == [4, 6]
        with pytest.raises(ValueError, match="dim#0"):
            run(np.float32([]))
