"""Runs checks that need a process to themselves."""

import subprocess
import sys
from pathlib import Path

import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def run_alone(check):
    """Calls a module-level function in a fresh interpreter, which must exit cleanly."""
    script = f"from {check.__module__} import {check.__name__} as check; check()"
    root = Path(__file__).parents[2]
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
