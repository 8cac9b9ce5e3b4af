"""Measurements, with the circumstances that they were taken in, as JSON files."""

from __future__ import annotations

import datetime
import json
import platform
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import TypeAlias

from benchmarks import settings
from stagec.runtime.target import host_target

FOLDER = Path(__file__).parent / "results"
_PACKAGES = (
    "stagec",
    "numpy",
    "torch",
    "transformers",
    "jax",
    "onnxruntime",
    "openvino",
    "llama-cpp-python",
)

#: The seconds of a run in each round, by contender.
Times: TypeAlias = dict[str, list[float]]


def _cpu() -> str:
    name = platform.machine()
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                name = line.partition(":")[2].strip()
    return f"{name} ({host_target().cpu})"


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


@dataclass
class Result:
    """One run of one suite. The two rates are the machine's limits at the time."""

    seconds: dict[str, Times]
    peak_bytes: dict[str, int]
    flops_per_second: float = 0
    bytes_per_second: float = 0
    threads: int = field(default_factory=settings.threads)
    cpu: str = field(default_factory=_cpu)
    date: str = field(default_factory=lambda: datetime.date.today().isoformat())
    versions: dict[str, str] = field(default_factory=_versions)
    #: What went wrong, by case and contender.
    failures: dict[str, dict[str, str]] = field(default_factory=dict)
    #: The table of stagec's slowest kernels, for the cases that have one.
    profiles: dict[str, str] = field(default_factory=dict)
    #: The `Weights` of language models, by case and contender.
    weights: dict[str, dict[str, tuple[int, float | None]]] = field(default_factory=dict)


def save(name: str, result: Result, folder: Path = FOLDER) -> None:
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps(asdict(result), indent=1) + "\n")


def load_all(folder: Path = FOLDER) -> dict[str, Result]:
    """The saved result of each suite that has one."""
    files = sorted(folder.glob("*.json"))
    return {file.stem: Result(**json.loads(file.read_text())) for file in files}
