import os
import signal
from functools import partial

import numpy as np
import pytest

from benchmarks import timing
from benchmarks.harness import check_agreement, measure
from benchmarks.suite import STAGEC, Case, Cost, Described, Sample, Suite, Weights
from benchmarks.worker import BenchmarkError


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    monkeypatch.setenv("STAGEC_NUM_THREADS", "2")


def logging_contender(log, letter, seconds, case):
    def turn():
        with log.open("a") as file:
            file.write(letter)
        return Sample(seconds, np.ones(3))

    return turn


def failing_contender(case):
    raise RuntimeError(f"cannot run {case}")


def dying_contender(case):
    os._exit(1)


def described_contender(case):
    return Described(lambda: Sample(1.0), Weights(5, 1.5))


def crashing_contender(case):
    if case == "first":
        signal.raise_signal(signal.SIGKILL)
    return described_contender(case)


def test_contenders_take_rotating_turns_after_a_checked_one(tmp_path):
    log = tmp_path / "log"
    ours, peer = (partial(logging_contender, log, *entry) for entry in [("s", 1.0), ("p", 2.0)])
    suite = Suite("", [Case("work", 1)], {STAGEC: ours}, {"peer": peer, "idle": failing_contender})
    result = measure(suite, suite.cases, ["peer"], rounds=3)
    assert result.seconds == {"work": {STAGEC: [1, 1, 1], "peer": [2, 2, 2]}}
    assert log.read_text() == "sp" + "sp" + "ps" + "sp"
    assert min(result.peak_bytes.values()) > 10**6


@pytest.mark.parametrize(
    ("contender", "message"), [(failing_contender, "cannot run work"), (dying_contender, "died")]
)
def test_a_failure_in_a_worker_is_reported(contender, message):
    suite = Suite("", [Case("work", 1)], {STAGEC: contender})
    with pytest.raises(BenchmarkError, match=message):
        measure(suite, suite.cases, [], rounds=1)


def test_a_peer_that_crashes_is_listed_and_the_others_go_on():
    cases = [Case("first", 1), Case("second", 1)]
    suite = Suite("", cases, {STAGEC: described_contender}, {"peer": crashing_contender})
    result = measure(suite, cases, ["peer"], rounds=1)
    assert result.failures == {"first": {"peer": f"its process died ({signal.strsignal(9)})"}}
    assert [list(times) for times in result.seconds.values()] == [[STAGEC], [STAGEC, "peer"]]
    assert result.weights["second"] == {STAGEC: (5, 1.5), "peer": (5, 1.5)}


@pytest.mark.parametrize(
    "wrong", [[100.0, 1.2], [100.0, np.nan], [[100.0, 1.0]], np.array([100, 1], np.float32)]
)
def test_outputs_must_agree(wrong):
    outputs = {STAGEC: np.array([100.0, 1.0]), "close": np.array([100.0, 1.05])}
    check_agreement("work", outputs, 1e-3)
    with pytest.raises(BenchmarkError, match="work: peer"):
        check_agreement("work", {**outputs, "peer": np.asarray(wrong)}, 1e-3)


def test_peers_run_only_the_cases_that_have_a_target():
    suite, costs = Suite("", [], {}), [Cost("deep", 1.5, "shallow")]
    assert suite.entrants(Case("", 1, costs), ["peer"]) == [STAGEC, "shallow", "deep", "peer"]
    assert suite.entrants(Case("", costs=costs), ["peer"]) == ["shallow", "deep"]


@pytest.mark.parametrize("duration", [2**-17, 2**-3])
def test_a_turn_gives_the_time_of_one_warm_call(monkeypatch, duration):
    clock = [0.0]

    def run():
        clock[0] += duration if clock[0] else 2**-9 + duration
        return "output"

    monkeypatch.setattr(timing, "perf_counter", lambda: clock[0])
    assert timing.repeated(run, seconds=0.01)() == (duration, "output")
    assert timing.after(run, run)() == (duration, "output")
