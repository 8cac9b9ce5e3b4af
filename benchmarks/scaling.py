"""How time and memory grow with a job of ten times the size: `python -m benchmarks.scaling`.

docs/benchmarks.md describes the method.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from time import process_time
from typing import NamedTuple

import stagec
import stagec.graph
import stagec.onnx
from benchmarks.worker import peak_bytes
from benchmarks.workloads import large
from stagec import Tensor, TensorType, WeightError, compilation

#: A step fails if it grows this many times faster than its job. A quadratic one has 10.
MOST_GROWTH = 2.5
#: Less than this is noise, so a smaller figure counts as this.
_LEAST_SECONDS, _LEAST_MEGABYTES = 0.05, 16


class Trial:
    """The steps that a program can take. A step may need what an earlier one has made."""

    def __init__(self, workload: large.Workload, folder: Path) -> None:
        self.workload, self.folder = workload, folder

    def stage(self) -> None:
        self.staged = self.workload.stage()

    def compile(self) -> None:
        self.run = self.staged.compile(self.workload.weights)

    def call(self) -> None:
        self.run(*self.workload.arguments)

    def misname(self) -> None:
        """Has every weight refused, each with a suggestion."""
        with suppress(WeightError):
            self.run.bind({f"{name}s": array for name, array in self.workload.weights.items()})

    def export(self) -> None:
        self.run.export(self.folder / "large.stagec")
        stagec.load(self.folder / "large.stagec")

    def parse(self) -> None:
        compilation.parse(str(self.staged))

    def graph(self) -> None:
        self.model = self.staged.graph
        self.model.bind_weights(self.workload.weights)

    def draw(self) -> None:
        self.model.visualize(self.folder / "large.html")

    def optimize(self) -> None:
        self.model.optimize()

    def onnx(self) -> None:
        self.model.export_onnx(self.folder / "large.onnx")
        stagec.onnx.load(self.folder / "large.onnx")

    def vmap(self) -> None:
        specs = [TensorType(x.dtype, ["batch", *x.shape]) for x in self.workload.arguments]
        compilation.stage(stagec.vmap(self.workload.function))(*specs)

    def lazy(self) -> None:
        stagec.realize(self.workload.function(*map(Tensor, self.workload.arguments)))


class Job(NamedTuple):
    make: Callable[[int], large.Workload]
    size: int
    unit: str
    #: Names of methods of `Trial`.
    steps: str = "stage compile call"
    #: How many times the work of a call grows with ten times the size.
    call_growth: int = 10


JOBS = [
    Job(large.keyed, 1000, "layers", "stage compile call misname export parse graph onnx vmap"),
    Job(large.retraced, 1000, "layers"),
    Job(large.modules, 1000, "layers"),
    Job(large.separate_modules, 1000, "layers", "stage"),
    Job(large.flat, 1000, "layers"),
    Job(large.inlined, 1000, "layers"),
    Job(large.all_different, 1000, "layers"),
    Job(large.caches, 1000, "layers"),
    Job(large.chain, 100_000, "nodes", "stage compile call parse lazy"),
    Job(large.diamonds, 100_000, "nodes", "stage graph optimize"),
    Job(large.irregular, 10_000, "nodes", "stage compile call graph draw onnx vmap"),
    Job(large.many_arguments, 10_000, "nodes"),
    Job(large.many_results, 10_000, "nodes"),
    Job(large.fan, 10_000, "nodes"),
    Job(large.causal, 8192, "tokens", call_growth=100),
    Job(large.composed, 8192, "tokens", call_growth=100),
    Job(large.cached, 8192, "tokens"),
    Job(large.generation, 8192, "tokens"),
    Job(large.sorting, 8192, "tokens", call_growth=13),
]


def take_steps(job: Job, size: int) -> dict[str, float]:
    """The CPU seconds of each step."""
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(job.make(size), Path(folder))
        for step in job.steps.split():
            started = process_time()
            getattr(trial, step)()
            seconds[step] = process_time() - started
    return seconds


def measure(job: Job) -> list[dict[str, float]]:
    """The figures for a tenth of the job and for all of it, in a process that has done nothing."""
    take_steps(job, 10)  # Imports and starts what is needed once.
    before, figures = peak_bytes(), []
    for size in (job.size // 10, job.size):
        stagec.cache.clear()
        figures.append(take_steps(job, size) | {"memory": (peak_bytes() - before) / 1e6})
    return figures


def growth(job: Job, step: str, small: float, big: float) -> float:
    """How many times faster than the job a figure has grown."""
    least = _LEAST_MEGABYTES if step == "memory" else _LEAST_SECONDS
    return big / max(small, least) / (job.call_growth if step == "call" else 10)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", type=re.compile, default="", help="a regular expression")
    parser.add_argument("--size", type=int, help="in place of each job's own, from 100")
    options = parser.parse_args(arguments)
    if options.size is not None and options.size < 100:
        parser.error("the size must be at least 100")

    failed = []
    print("| Program | Step | A tenth | All | Growth over the job's |\n|---|---|---:|---:|---:|")
    for job in (job for job in JOBS if options.only.search(job.make.__name__)):
        job = job._replace(size=options.size or job.size)
        with (
            tempfile.TemporaryDirectory() as cache,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            # Threads that spin would count as CPU time.
            os.environ.update(STAGEC_CACHE_DIR=cache, STAGEC_NUM_THREADS="1")
            small, big = pool.submit(measure, job).result()
        program = f"`{job.make.__name__}`, {job.size:,} {job.unit}"
        for step in big:
            form = "{:.0f} MB" if step == "memory" else "{:.2f} s"
            ratio = growth(job, step, small[step], big[step])
            cells = program, step, form.format(small[step]), form.format(big[step]), f"{ratio:.1f}"
            print(f"| {' | '.join(cells)} |", flush=True)
            if ratio > MOST_GROWTH:
                failed.append(f"{step} of {job.make.__name__}")
    if failed:
        sys.exit(f"grew over {MOST_GROWTH} times faster than the job: {', '.join(failed)}")


if __name__ == "__main__":
    main()
