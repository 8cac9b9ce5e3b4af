"""Runs a bundle's jobs in a worker process, and starts another after each fault.

A fault on the GPU ruins the process's context, and a kernel may hang.
"""

from __future__ import annotations

import argparse
import multiprocessing
import pkgutil
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from fnmatch import fnmatchcase
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.gpu.checking import Mismatch, Skipped, check_case, read_manifest
from benchmarks.gpu.interchange import CHECKS
from benchmarks.gpu.timings import timings_of
from stagec import StagecError
from stagec.runtime.cuda.devices import driver_for, using_drivers

Job = Callable[[Path], str]

#: What one job may take. `torch.compile` is given four times as long.
_JOB_SECONDS = 60


def declare_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", default="*", help="a glob pattern for the jobs")
    parser.add_argument("--small", action="store_true", help="skip the timings")
    parser.add_argument("--seconds", type=float, default=270, help="the limit for the whole run")
    parser.add_argument("--driver", metavar="MODULE:NAME", help="opens a GPU in place of CUDA")


def main(bundle: Path) -> int:
    parser = argparse.ArgumentParser(description="Runs this bundle on the GPU.")
    declare_options(parser)
    return run(bundle, parser.parse_args())


def jobs_of(bundle: Path, is_small: bool) -> dict[str, Job]:
    """Checks come first, and what waits for `torch.compile` last."""
    manifest = read_manifest(bundle)
    timed = [name for name in manifest if manifest[name]["timed"]]
    jobs: dict[str, Job] = {
        name: partial(check_case, name=name) for name in manifest if name not in timed
    }
    jobs |= CHECKS
    for name in () if is_small else timed:
        jobs |= timings_of(name)
    return dict(sorted(jobs.items(), key=lambda job: "compile" in job[0]))


def run(bundle: Path, options: argparse.Namespace) -> int:
    """Prints a line for each job. The exit status is 0 if some ran, and none failed or was cut."""
    deadline, counts = time.monotonic() + options.seconds, Counter[str]()
    worker = _Worker(bundle, options.driver)
    status, gpu = worker.do(_describe_gpu, _JOB_SECONDS)
    print(gpu, flush=True)
    if status != "ok":
        return 1
    for name, job in jobs_of(bundle, options.small).items():
        if not fnmatchcase(name, options.only):
            continue
        started = time.monotonic()
        limit = min(_JOB_SECONDS * (4 if "compile" in name else 1), deadline - started)
        status, report = worker.do(job, limit) if limit > 0 else ("FAILED", "no time was left")
        counts[status] += 1
        print(f"{status:8}{name:34}{time.monotonic() - started:6.1f} s  {report}", flush=True)
    worker.stop()
    print(", ".join(f"{count} {status.lower()}" for status, count in counts.items()) or "no jobs")
    return int(counts["FAILED"] > 0 or not counts["ok"])


def _describe_gpu(bundle: Path) -> str:
    gpu = driver_for(0).properties
    return f"{gpu.name} ({gpu.arch}, {gpu.memory_bytes >> 20} MiB)"


class _Worker:
    def __init__(self, bundle: Path, driver: str | None) -> None:
        self._arguments = bundle, driver
        self._process: multiprocessing.process.BaseProcess | None = None

    def do(self, job: Job, seconds: float) -> tuple[str, str]:
        """The job's status, and its report."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs, *self._arguments))
            self._process.start()
            theirs.close()
        try:
            self._pipe.send(job)
            answer = self._pipe.recv() if self._pipe.poll(seconds) else None
            status, report, is_usable = answer or ("FAILED", f"over {seconds:.0f} s", False)
        except (EOFError, OSError):
            status, report, is_usable = "FAILED", "the process died", False
        if not is_usable:
            self.stop()
        return status, report

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join(10)
            self._pipe.close()
            self._process = None


def _serve(pipe: Connection, bundle: Path, driver: str | None) -> None:
    with using_drivers(pkgutil.resolve_name(driver)) if driver else nullcontext():
        while True:
            job = pipe.recv()
            try:
                pipe.send(("ok", job(bundle), True))
            except Skipped as reason:
                pipe.send(("skipped", str(reason), True))
            except Mismatch as mismatch:
                pipe.send(("FAILED", str(mismatch), True))
            except StagecError as error:
                pipe.send(("FAILED", error.message, False))
            except Exception:
                pipe.send(("FAILED", traceback.format_exc(limit=-3), False))
