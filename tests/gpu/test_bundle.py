"""The bundle for a machine with a GPU, run on the simulator where MLIR cannot be imported."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.gpu.checking import GPU, check_case
from benchmarks.gpu.data import random_array
from benchmarks.gpu.data_dependent_cases import data_dependent_cases
from benchmarks.gpu.exporting import export_bundle, export_case
from stagec import DType


@pytest.fixture
def run_bundle(tmp_path):
    """Runs the bundle in `tmp_path`, whose own sources must serve."""
    others = tmp_path / "others"
    shutil.copytree(Path(__file__).with_name("simulator"), others / "tests/gpu/simulator")
    for name in ("mlir", "networkx", "onnx", "examples", "jax", "torch"):
        (others / f"{name}.py").write_text("raise ImportError('it is not installed')")

    def run(*options):
        command = [sys.executable, "bundle", "--driver", "tests.gpu.simulator:Simulator", *options]
        environment = os.environ | {"PYTHONPATH": str(others)}
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
        )

    return run


def test_a_bundle_needs_no_mlir(tmp_path, run_bundle):
    assert export_bundle(tmp_path / "bundle", "sm_80", "g*") == 0
    done = run_bundle("--small")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith("3 ok, 4 skipped\n")


def test_a_wrong_result_fails_the_bundle(tmp_path, run_bundle):
    assert export_bundle(tmp_path / "bundle", "sm_90", "transpose") == 0
    path = tmp_path / "bundle/cases/transpose.npz"
    with np.load(path) as stored:
        expected = dict(stored)
    expected["1.0"][0, 5] += 0.01
    np.savez(path, **expected)
    done = run_bundle("--only", "transpose")
    assert done.returncode == 1
    assert "output 0 of call 1 differs in 1 of 13400 elements; element 5" in done.stdout


def test_random_bfloat16_does_not_depend_on_how_float64_is_rounded():
    wide, narrow = (random_array("x", dtype, [10**6]) for dtype in (DType.float32, DType.bfloat16))
    assert narrow.tobytes() == wide.astype(narrow.dtype).tobytes()


@pytest.mark.parametrize("name", ["counted", "recurrence", "updates", "random"])
def test_cases_that_depend_on_data_pass(tmp_path, name):
    (case,) = [case for case in data_dependent_cases() if case.name == name]
    (tmp_path / "cases").mkdir()
    entry = export_case(case, GPU, tmp_path / "cases")
    (tmp_path / "manifest.json").write_text(json.dumps({case.name: entry}))
    assert check_case(tmp_path, case.name) == f"{len(case.calls)} calls"
