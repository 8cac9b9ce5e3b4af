"""Runs a function in a process of its own, which must end in time, silent, and leave nothing."""

import atexit
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from functools import cache

from tests.processes import ROOT


@cache
def _environment():
    """Children share their bytecode, without which importing takes most of their time."""
    settings = os.environ | {"PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"}
    if settings.pop("PYTHONDONTWRITEBYTECODE", None):
        settings["PYTHONPYCACHEPREFIX"] = folder = tempfile.mkdtemp(prefix="stagec-bytecode-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return settings


def in_child(function, *arguments, seconds=600):
    """What `function(*arguments)` prints. A child that hangs shows the stacks of its threads."""
    code = (
        f"import faulthandler; faulthandler.dump_traceback_later({seconds}, exit=True); "
        # A shell starts its background jobs with Ctrl-C ignored.
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
        # Pools that are larger than this machine stand in for a larger machine.
        "from stagec.support import config; config.threads_for_a_run = config.get_num_threads; "
        f"import {function.__module__} as module; module.{function.__name__}(*{arguments!r})"
    )
    command = [sys.executable, "-X", "faulthandler", "-W", "ignore::DeprecationWarning", "-c", code]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            command,
            cwd=ROOT,
            env=_environment() | {"STAGEC_CACHE_DIR": folder},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as child,
    ):
        try:
            printed, errors = child.communicate(timeout=seconds + 10)
        except BaseException:
            os.killpg(child.pid, signal.SIGKILL)
            raise
    report = f"status {child.returncode}\n{errors}\nRepeat it with: {shlex.join(command)}"
    assert child.returncode == 0, report
    assert not errors, report
    return printed.strip()


def together(count, work):
    """Runs `work(number)` on `count` threads that start at once, and take very short turns."""
    barrier = threading.Barrier(count)

    def begin(number):
        barrier.wait()
        work(number)  # What it raises goes to stderr, which fails the test.

    sys.setswitchinterval(1e-5)
    threads = [threading.Thread(target=begin, args=[number]) for number in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def attempt(job, seed):
    """Runs a job, and names it on stderr if it fails."""
    try:
        job(seed)
    except Exception:
        print(f"{job.__name__}({seed}):", traceback.format_exc(), file=sys.stderr, flush=True)
