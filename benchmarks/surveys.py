"""What the surveys share: stagec's profile, and the contenders that run an architecture."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeAlias

from benchmarks.peers import runtimes
from benchmarks.suite import STAGEC, Case, Profiled, Suite, Turn
from benchmarks.timing import repeated
from benchmarks.workloads.random_models import TOLERANCE, Architecture, Shape, exported

_KERNELS_SHOWN = 6

#: The architecture and the shape of its input, by the name of the case.
_Work: TypeAlias = Mapping[str, tuple[Architecture, Shape]]


def slowest_kernels(compiled: Any, *inputs: object) -> str:
    """The first rows of the profile of the fastest of three calls, and the total."""
    profile = min((compiled.profile(*inputs) for _ in range(3)), key=lambda call: call.seconds)
    # The source of each kernel is a line of the benchmark, which would tell nothing.
    kernels = tuple(replace(kernel, location=None) for kernel in profile.kernels)
    heading, *rows, total = str(replace(profile, kernels=kernels)).splitlines()
    return "\n".join([heading.removesuffix("source").rstrip(), *rows[:_KERNELS_SHOWN], total])


@lru_cache(maxsize=1)  # The two cases of an architecture follow each other, and share a compile.
def _finalized(file: Path) -> Any:
    import stagec.onnx

    graph = stagec.onnx.load(file)
    graph.finalize()
    return graph


def _on_stagec(work: _Work, case: str) -> Turn:
    architecture, shape = work[case]
    graph, feeds = _finalized(exported(architecture)), architecture.feeds(shape)
    profile = partial(slowest_kernels, graph.compiled, *feeds.values())
    return Profiled(repeated(lambda: graph.run(feeds)[0]), profile)


def _on_onnx_runtime(work: _Work, case: str) -> Turn:
    architecture, shape = work[case]
    session, feeds = runtimes.onnx_session(exported(architecture)), architecture.feeds(shape)
    return repeated(lambda: session.run(None, feeds)[0])


def _on_openvino(work: _Work, case: str) -> Turn:
    architecture, shape = work[case]
    request, feeds = runtimes.openvino_request(exported(architecture)), architecture.feeds(shape)
    return repeated(lambda: request.infer(feeds, share_inputs=True, share_outputs=True)[0])


def architecture_suite(title: str, architectures: Mapping[str, Architecture]) -> Suite:
    """Each architecture at its two shapes. All runtimes load the same file, with dynamic axes."""
    work = {
        f"{name} ({architecture.family}), {size} {'x'.join(map(str, shape))}": (architecture, shape)
        for name, architecture in architectures.items()
        for size, shape in [("small", architecture.small), ("large", architecture.large)]
    }
    return Suite(
        title,
        [Case(name, 0.95) for name in work],
        {STAGEC: partial(_on_stagec, work)},
        {"ONNX Runtime": partial(_on_onnx_runtime, work), "OpenVINO": partial(_on_openvino, work)},
        rounds=5,
        tolerance=TOLERANCE,
        mean_target=1.25,
        is_survey=True,
    )
