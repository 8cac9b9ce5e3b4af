"""Tries numbered mutants in a child process, under a cap on memory and on the time of each.

`python -m tests.stress.damage.trials KIND FIRST END [FOLDER]` is that child. A mutant follows from
its kind and its number alone. Its files stay in FOLDER, if one is given.
"""

import contextlib
import faulthandler
import importlib
import json
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from tests.processes import ROOT

MOST_BYTES = 2 << 30
#: CPU time for a mutant, and a longer time on the clock for one that waits.
CPU_SECONDS, WALL_SECONDS = 10, 300
#: An oracle gets less, and so a mutant that is merely a long computation is left out.
ORACLE_SECONDS = 1

#: The module and the function that make and try a mutant. It gives a word for how that went.
KINDS = {
    "artifact": ("compiled", "try_artifact"),
    "gpu-artifact": ("compiled", "try_gpu_artifact"),
    "cache-entry": ("compiled", "try_cache_entry"),
    "cache-header": ("compiled", "try_cache_header"),
    "mlir-text": ("modules", "try_text"),
    "mlir-bytecode": ("modules", "try_bytecode"),
    "mlir-op": ("modules", "try_op"),
    "safetensors": ("weights", "try_file"),
    "shard-index": ("weights", "try_index"),
    "onnx-node": ("onnx_models", "try_node"),
    "onnx-model": ("onnx_models", "try_model"),
    "command-line": ("commands", "try_command"),
    "too-large": ("sizes", "try_request"),
}

_MARK = "trial "


def run_trials(kind, first, end):
    """How often each outcome came up, and a report for each fault. A dead child is replaced."""
    outcomes, faults = Counter(), []
    while first < end:
        command = [sys.executable, "-m", __spec__.name, kind, str(first), str(end)]
        with tempfile.TemporaryDirectory() as scratch:
            settings = {"PYTHONPATH": str(ROOT), "TMPDIR": scratch, "OPENBLAS_NUM_THREADS": "1"}
            child = subprocess.run(
                command, cwd=ROOT, env=os.environ | settings, capture_output=True, check=False
            )
        lines = child.stdout.decode(errors="replace").splitlines()
        events = [json.loads(line[len(_MARK) :]) for line in lines if line.startswith(_MARK)]
        last_words = child.stderr.decode(errors="replace").partition("Extension modules")[0][-6000:]
        assert events, last_words
        if events[-1] == ["phase", "oracle"]:
            events.append(["outcome", "the oracle gave up"])
        elif child.returncode:
            events.append(["fault", f"the process ended with {child.returncode}\n{last_words}"])
        for event, detail in events:
            if event == "outcome":
                outcomes[detail] += 1
            elif event == "fault":
                faults.append(f"python -m {__spec__.name} {kind} {first} {first + 1}\n{detail}")
            first += event != "phase"
    return outcomes, faults


def _tell(event, detail):
    print(_MARK + json.dumps([event, detail]), file=sys.__stdout__, flush=True)


def _begin(phase, seconds):
    """The signals of both timers end the process, even in native code."""
    _tell("phase", phase)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.alarm(WALL_SECONDS)


@contextlib.contextmanager
def consulting_oracle():
    """A crash or a hang in here is not stagec's."""
    _begin("oracle", ORACLE_SECONDS)
    try:
        yield
    finally:
        _begin("stagec", CPU_SECONDS)


def _try(trial, rng, folder):
    from stagec import InternalError, StagecError

    try:
        return "outcome", trial(rng, folder)
    except Exception as error:
        if isinstance(error, StagecError) and not isinstance(error, InternalError) and str(error):
            return "outcome", "refused"
        report = "".join(traceback.format_tb(error.__traceback__, -8))
        return "fault", f"{report}{type(error).__name__}: {error!s:.1000}"


def cap_memory():
    """Lets this process take `MOST_BYTES` more than it has, and leave no core file."""
    pages = int(Path("/proc/self/statm").read_text().split()[5])
    most = pages * resource.getpagesize() + MOST_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (most, most))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def serve(kind, first, end, kept_folder=None):
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, all_threads=False, chain=True)
    module, function = KINDS[kind]
    trial = getattr(importlib.import_module(f"{__package__}.{module}"), function)
    cap_memory()
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(STAGEC_CACHE_DIR=cache, STAGEC_NUM_THREADS="1", STAGEC_TEST_PTXAS="0")
        for number in range(int(first), int(end)):
            rng = random.Random(f"{kind} {number}")
            rng.number = number
            _begin("stagec", CPU_SECONDS)
            with tempfile.TemporaryDirectory() as folder:
                _tell(*_try(trial, rng, Path(kept_folder or folder)))


if __name__ == "__main__":
    serve(*sys.argv[1:])
