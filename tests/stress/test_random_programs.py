"""10,000 random programs, each through every path of `paths.py`."""

import subprocess
import sys

import pytest

from tests.processes import ROOT

PROGRAMS, BATCH = 10_000, 100


@pytest.mark.parametrize("first", range(0, PROGRAMS, BATCH))
def test_a_batch(first, share_of):
    numbers = [str(first), str(min(first + BATCH, share_of(PROGRAMS)))]
    if first >= share_of(PROGRAMS):
        pytest.skip("it is beyond the share")
    command = [sys.executable, "-X", "faulthandler", "-m", "tests.stress.paths", *numbers]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=10 * BATCH)
    lines = done.stdout.splitlines()
    failures = [line for line in lines if not line.startswith("program ")]
    assert done.returncode == 0, "\n".join([*failures, "The last was:", *lines[-1:], done.stderr])
