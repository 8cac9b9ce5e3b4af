"""Runs Python code in a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]

#: Code that begins with this runs as if MLIR were not installed.
WITHOUT_MLIR = "import sys; sys.modules['mlir'] = None\n"


def start(code, *arguments, root=ROOT):
    """`root` is the folder that provides `stagec`."""
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, arguments)],
        cwd=root,
        env=os.environ | {"PYTHONPATH": str(root)},
        stdout=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    printed, _ = process.communicate(timeout=120)
    assert process.returncode == 0
    return printed.strip()


def run_python(*parts, arguments=(), root=ROOT):
    """What the code, given in indented parts, prints."""
    return output_of(start("\n".join(map(textwrap.dedent, parts)), *arguments, root=root))


def run_alone(check):
    """Calls a module-level function in a fresh interpreter, which must exit cleanly."""
    script = f"from {check.__module__} import {check.__name__} as check; check()"
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
