"""From import to the first result, and the compile time of many layers against one."""

from __future__ import annotations

import compileall
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import stagec
from benchmarks.first_result.model import LAYERS, TOKENS, WIDTH
from benchmarks.suite import STAGEC, Case, Cost, Sample, Suite, Turn

_ROOT = Path(__file__).parents[2]
_CACHE_SETTINGS = (
    "STAGEC_CACHE_DIR",
    "JAX_COMPILATION_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "MODULAR_CACHE_DIR",
    "MODULAR_DERIVED_PATH",
    "XDG_CACHE_HOME",
    "TMPDIR",
)

_DEEP, _SHALLOW = f"{LAYERS} layers", "1 layer"
FILLED = Case("import to first result, with stagec's cache filled", 4)
WITH_KEY = Case("compile time with a key", costs=[Cost(_DEEP, 1.25, _SHALLOW)])
WITHOUT_KEY = Case("compile time without a key", costs=[Cost(_DEEP, 1.5, _SHALLOW)])
_FLAT = f"{LAYERS} flat layers"
OUTLINED = Case("compile time without `as_subgraph`", costs=[Cost(_FLAT, 2, _DEEP)])


def _fresh_process(
    program: str, *arguments: str, python: str = sys.executable, runs: int = 1
) -> Sample:
    """The last of some runs of a program here, with every cache in a folder that starts empty."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "sample.npz")
        command = [python, "-m", f"benchmarks.first_result.{program}", *arguments, str(file)]
        environment = {**os.environ, **dict.fromkeys(_CACHE_SETTINGS, folder)}
        for _ in range(runs):
            subprocess.run(command, cwd=_ROOT, env=environment, check=True)
        with np.load(file) as saved:
            return Sample(float(saved["seconds"]), saved.get("output"))


def _stagec(*arguments: str, runs: int = 1) -> Turn:
    compileall.compile_dir(Path(stagec.__file__).parent, quiet=1)  # As installing it would.
    return partial(_fresh_process, "on_stagec", *arguments, runs=runs)


def on_stagec(case: str) -> Turn:
    return _stagec("run", runs=2 if case == FILLED.name else 1)


def compile_only(layers: int, case: str) -> Turn:
    if case == OUTLINED.name:
        return _stagec("key", str(layers), "output")
    return _stagec("key" if case == WITH_KEY.name else "no-key", str(layers))


def compile_flat(case: str) -> Turn:
    return _stagec("flat", str(LAYERS), "output")


def on_jax(form: str, case: str) -> Turn:
    return partial(_fresh_process, "on_jax", form)


def on_pytorch(case: str) -> Turn:
    return partial(_fresh_process, "on_pytorch")


def on_max(case: str) -> Turn:
    python = _ROOT / ".venv-max" / "bin" / "python"
    if not python.exists():
        raise FileNotFoundError("MAX is not installed; run `make .venv-max`")
    return partial(_fresh_process, "on_max", python=str(python))


SUITE = Suite(
    f"The first result of {LAYERS} transformer layers (width {WIDTH}, {TOKENS} tokens)",
    [Case("import to first result", 2), FILLED, WITH_KEY, WITHOUT_KEY, OUTLINED],
    {
        STAGEC: on_stagec,
        _DEEP: partial(compile_only, LAYERS),
        _SHALLOW: partial(compile_only, 1),
        _FLAT: compile_flat,
    },
    {
        "JAX scan": partial(on_jax, "scan"),
        "JAX unrolled": partial(on_jax, "unrolled"),
        "torch.compile per block": on_pytorch,
        "MAX": on_max,
    },
    on_request=["JAX unrolled", "torch.compile per block", "MAX"],
    rounds=5,
)
