"""Writes a bundle: an artifact and expected results for each case, and the code that runs them."""

from __future__ import annotations

import json
import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu.case import TOLERANCES, Case
from benchmarks.gpu.data import outcomes, random_weights
from benchmarks.gpu.data_dependent_cases import data_dependent_cases
from benchmarks.gpu.kernel_cases import kernel_cases
from benchmarks.gpu.model_cases import model_cases
from stagec import CPU, Accelerator, StagecError

_ROOT = Path(__file__).parents[2]
_MOST_BYTES = 40_000_000
_MAIN = '''"""Runs this bundle's checks and benchmarks on the GPU."""

import sys
from pathlib import Path

from benchmarks.gpu.runner import main

if __name__ == "__main__":
    sys.exit(main(Path(__file__).parent))
'''


def export_bundle(folder: Path, arch: str | None, pattern: str) -> int:
    """Gives the exit status. A case that does not compile is reported, and left out."""
    if folder.exists() and any(folder.iterdir()) and not (folder / "cases").is_dir():
        raise SystemExit(f"error: {folder} is neither empty nor a bundle")
    (folder / "cases").mkdir(parents=True, exist_ok=True)
    names = [name for name in _cases() if fnmatchcase(name, pattern)]
    export = partial(_try_export, gpu=Accelerator(0, arch), folder=folder / "cases")
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        entries = dict(zip(names, pool.map(export, names), strict=True))
    manifest = {name: entry for name, entry in entries.items() if entry}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    _copy_code(folder)
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    print(f"{len(manifest)} cases in {size / 1e6:.1f} MB under {folder}")
    return int(len(manifest) < len(names) or size > _MOST_BYTES)


def _cases() -> dict[str, Case]:
    return {case.name: case for case in (*kernel_cases(), *data_dependent_cases(), *model_cases())}


def _try_export(name: str, gpu: Accelerator, folder: Path) -> dict[str, Any] | None:
    try:
        return export_case(_cases()[name], gpu, folder)
    except StagecError as error:
        print(f"FAILED    {name}: {error}", flush=True)
        return None


def export_case(case: Case, gpu: Accelerator, folder: Path) -> dict[str, Any]:
    """Writes the case's files, and gives its entry of the manifest."""
    staged = case.stage()
    on_gpu = staged.to(gpu).compile(quantize=case.quantize, tf32=case.precision == "tf32")
    on_gpu.export(folder / f"{case.name}.stagec", weights=False)
    if case.is_timed:
        return {"timed": True}
    on_cpu = staged.compile(random_weights(staged.weights), quantize=case.quantize)
    arrays: dict[str, Any] = {}
    errors: list[str | None] = []
    for number, outcome in enumerate(outcomes(case.name, on_cpu, case.calls, CPU())):
        errors.append(outcome.message if isinstance(outcome, StagecError) else None)
        if isinstance(outcome, list):
            arrays |= {f"{number}.{position}": array for position, array in enumerate(outcome)}
    np.savez_compressed(folder / f"{case.name}.npz", **arrays)
    tolerance = TOLERANCES[case.precision]
    return {"calls": case.calls, "errors": errors, "tolerance": tolerance, "timed": False}


def _copy_code(folder: Path) -> None:
    """With the sources in it, the bundle needs no installation."""
    skipped = shutil.ignore_patterns("__pycache__")
    for name in ("stagec", "lowering", "dialects", "benchmarks/gpu"):
        shutil.copytree(_ROOT / name, folder / name, ignore=skipped, dirs_exist_ok=True)
    (folder / "benchmarks" / "__init__.py").touch()
    (folder / "__main__.py").write_text(_MAIN)
