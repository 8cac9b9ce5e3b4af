"""Shows the versions, the CPU, the threads and the GPUs."""

from __future__ import annotations

import argparse

from stagec import __version__
from stagec.cli.printing import print_facts
from stagec.compiler.cache import fingerprint
from stagec.errors import StagecError
from stagec.runtime.artifacts.container import FORMAT_VERSION
from stagec.runtime.cuda.devices import driver_for
from stagec.runtime.target import TARGET_NAMES, enabled_features, host_target, named_target
from stagec.support import config
from stagec.support.llvm import llvm


def declare(parser: argparse.ArgumentParser) -> None:
    """It has no arguments."""


def run(options: argparse.Namespace) -> None:
    host = host_target()
    met = [name for name in TARGET_NAMES if named_target(name).obstacle_on(host) is None]
    print_facts(
        {
            "stagec": f"{__version__} (sources {fingerprint.digest()[:12]})",
            "artifact format": FORMAT_VERSION,
            **{name: found or "not installed" for name, found in fingerprint.versions().items()},
            "LLVM": ".".join(map(str, llvm.llvm_version_info)),
            "CPU": f"{host.cpu} ({host.triple})",
            "CPU level": config.get_cpu_level() or "not capped",
            "vectors": f"{host.vector_registers} registers of {8 * host.vector_bytes} bits",
            "features": " ".join(sorted(enabled_features(host.features))),
            "runs targets": " ".join(met) or "none",
            "threads": config.get_num_threads(),
            "GPU": _gpus(),
        }
    )


def _gpus() -> list[str]:
    """The GPUs that the driver opens, or why there is none."""
    found: list[str] = []
    while True:
        try:
            gpu = driver_for(len(found)).properties
        except StagecError as error:
            return found or [f"none ({error.message})"]
        found.append(f"{len(found)}: {gpu.name} ({gpu.arch}, {gpu.memory_bytes >> 20} MiB)")
