"""Runs one case of a bundle on the GPU, and compares it with what the CPU gave."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

import stagec
from benchmarks.gpu.data import outcomes, random_weights
from stagec.compilation import CompiledFunction
from stagec.ir.dtypes import Array

GPU = stagec.Accelerator(0)


class Mismatch(Exception):
    """A result is wrong. The GPU itself is still usable."""


class Skipped(Exception):
    """This machine lacks something that a job needs."""


def read_manifest(bundle: Path) -> dict[str, Any]:
    manifest: dict[str, Any] = json.loads((bundle / "manifest.json").read_text())
    return manifest


def load_case(bundle: Path, name: str) -> CompiledFunction:
    if name not in read_manifest(bundle):
        raise Skipped(f"the bundle lacks the case {name}")
    run: CompiledFunction = stagec.load(bundle / "cases" / f"{name}.stagec")
    return run.bind(random_weights(run._program.weights))


def check_case(bundle: Path, name: str) -> str:
    entry = read_manifest(bundle)[name]
    results = outcomes(name, load_case(bundle, name), entry["calls"], GPU)
    with np.load(bundle / "cases" / f"{name}.npz") as expected:
        for number, (outcome, error) in enumerate(zip(results, entry["errors"], strict=True)):
            raised = None if isinstance(outcome, list) else outcome.message
            if raised != error:
                raise Mismatch(f"call {number} raised {raised!r}, and on the CPU {error!r}")
            for position, array in enumerate(outcome if isinstance(outcome, list) else []):
                role = f"output {position} of call {number}"
                compare(role, array, expected[f"{number}.{position}"], entry["tolerance"])
    return f"{len(entry['calls'])} calls"


def compare(role: str, actual: Array, expected: Array, tolerance: float = 0.0) -> None:
    """Floats may differ by `tolerance` times their own size plus the typical size."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        raise Mismatch(
            f"{role} is {actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
        )
    is_right = actual == expected
    if expected.dtype.kind == "f":
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        finite = expected[np.isfinite(expected)]
        typical = np.sqrt(np.mean(finite**2)) if finite.size else 0.0
        is_right = np.isclose(actual, expected, tolerance, tolerance * typical, equal_nan=True)
    if (wrong := np.flatnonzero(~is_right)).size:
        first = wrong[0]
        raise Mismatch(
            f"{role} differs in {wrong.size} of {expected.size} elements; element {first} is "
            f"{actual.flat[first]}, not {expected.flat[first]}"
        )
