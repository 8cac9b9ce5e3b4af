"""Models that make and detect speech, in the `InferenceSession` of stagec and of ONNX Runtime."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.peers import runtimes
from benchmarks.suite import STAGEC, Case, Suite, Turn
from benchmarks.timing import repeated
from benchmarks.workloads import speech


class _Work(NamedTuple):
    file: Callable[[], Path]
    feeds: Callable[[], speech.Feeds]
    target: float
    #: Kokoro takes the phase of values near zero, so two runtimes agree only on its spectrum.
    is_comparable: bool = True


_WORK = {
    "Piper, one sentence": _Work(speech.piper_file, speech.piper_feeds, 1.25),
    "Kokoro, 21 tokens": _Work(speech.kokoro_file, speech.kokoro_feeds, 1.0, False),
    "Kokoro quantized, 21 tokens": _Work(
        partial(speech.kokoro_file, "model_quantized"), speech.kokoro_feeds, 1.0, False
    ),
    "Silero VAD, 32 ms": _Work(speech.silero_file, speech.silero_feeds, 1.0),
}


def _turn(session_of: Callable[[Path], Any], case: str) -> Turn:
    work = _WORK[case]
    session, feeds = session_of(work.file()), work.feeds()

    def run() -> object:
        outputs = session.run(None, feeds)
        return outputs[0] if work.is_comparable else None

    return repeated(run)


def on_stagec(case: str) -> Turn:
    import stagec.onnx

    return _turn(stagec.onnx.InferenceSession, case)


SUITE = Suite(
    "Speech",
    [Case(name, work.target) for name, work in _WORK.items()],
    {STAGEC: on_stagec},
    {"ONNX Runtime": partial(_turn, runtimes.onnx_session)},
    rounds=5,
    tolerance=2e-3,
)
