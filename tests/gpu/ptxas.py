"""NVIDIA's assembler, as the judge of whether a GPU would take our PTX."""

import os
import re
import subprocess
from functools import cache
from importlib import metadata
from typing import NamedTuple

ARCHITECTURES = ("sm_80", "sm_90")

_REPORT = re.compile(
    r"Function properties for (\S+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores.*"
    r"(?:\n.*Used (\d+) registers)?"
)
#: Notes that a `wgmma` lacks its fence or its wait, or cannot run in the background.
_REPAIR = re.compile(r"\bC75\d\d\b")


class Usage(NamedTuple):
    """What each thread needs. The registers of a function count as those of its kernel."""

    stack_bytes: int
    spilled_bytes: int
    registers: int


@cache
def _program():
    return next(
        file for file in metadata.files("nvidia-cuda-nvcc") if file.name == "ptxas"
    ).locate()


def assemble(ptx, arch):
    """The usage of each kernel, by name. The PTX may have been made for another architecture."""
    ptx = re.sub(r"^\.target \w+", f".target {arch}", ptx, flags=re.MULTILINE)
    if arch != "sm_80":  # The first version of PTX that knows sm_90.
        ptx = re.sub(r"^\.version 7\.[0-7]$", ".version 7.8", ptx, flags=re.MULTILINE)
    command = [_program(), "--verbose", "--gpu-name", arch, "--output-file", os.devnull, "-"]
    done = subprocess.run(command, input=ptx, capture_output=True, text=True)
    assert done.returncode == 0, f"ptxas rejects the code for {arch}:\n{done.stderr}"
    assert not _REPAIR.search(done.stderr), f"ptxas has to repair or slow down:\n{done.stderr}"
    reports = _REPORT.findall(done.stderr)
    usages = {name: Usage(*(int(n or 0) for n in numbers)) for name, *numbers in reports}
    assert len(usages) >= ptx.count(".entry "), f"ptxas gave no usage:\n{done.stderr}"
    return usages


@cache
def assert_accepted(ptx):
    """Every kernel assembles for each architecture that can run it, and spills no register."""
    for arch in ("sm_90a",) if ".target sm_90a" in ptx else ARCHITECTURES:
        spilling = {name: use for name, use in assemble(ptx, arch).items() if use.spilled_bytes}
        assert not spilling, f"registers spill on {arch}: {spilling}"
