"""The environment that every contender runs in."""

from __future__ import annotations

import os

_THREAD_COUNTS = (
    "STAGEC_NUM_THREADS",
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
)
_TELEMETRY_OFF = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "MODULAR_TELEMETRY_ENABLED": "false",
    "MODULAR_CRASH_REPORTING_ENABLED": "false",
}
#: These would keep NumPy's BLAS from choosing the kernels and blocks that suit the CPU.
_HANDICAPS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


def apply(threads: int) -> None:
    """Sets up this process so that those it starts use `threads` cores, and report to nobody."""
    os.environ.update(dict.fromkeys(_THREAD_COUNTS, str(threads)))
    os.environ.update(_TELEMETRY_OFF, JAX_PLATFORMS="cpu", HF_HUB_DISABLE_PROGRESS_BARS="1")
    for name in _HANDICAPS:
        os.environ.pop(name, None)
    if hasattr(os, "sched_setaffinity"):  # JAX has no setting for its threads, but obeys this.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])


def threads() -> int:
    """The thread count that `apply` has set, in this process or in its parent."""
    return int(os.environ["STAGEC_NUM_THREADS"])
