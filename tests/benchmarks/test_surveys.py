import os
from functools import partial

import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks import levels, report, suites
from benchmarks.harness import measure, wrong_outputs
from benchmarks.results import Result
from benchmarks.suite import STAGEC, Case, Profiled, Sample, Suite
from benchmarks.workloads.architectures import HELD_OUT, TUNED
from benchmarks.workloads.functions import FUNCTIONS, NOT_COMPUTING, functions_to_time
from stagec import functional as F


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    monkeypatch.setenv("STAGEC_NUM_THREADS", "2")


def contender(name, case):
    if case == f"{name} refuses":
        raise RuntimeError("no such op")
    if case == f"{name} dies":
        os._exit(1)
    turns = []

    def turn():
        if turns and case == f"{name} fails later":
            raise MemoryError("no room")
        turns.append(case)
        return Sample(1.0, np.full(3, 2.0 if case == f"{name} errs" else 1.0))

    return Profiled(turn, lambda: f"kernels of {case}")


@pytest.mark.sweep
def test_a_survey_lists_each_failure_and_goes_on():
    names = ["stagec refuses", "stagec dies", "stagec errs", "b errs", "b fails later", "sound"]
    peers = {name: partial(contender, name) for name in "ab"}
    cases = [Case(name, 1) for name in names]
    suite = Suite("", cases, {STAGEC: partial(contender, STAGEC)}, peers, is_survey=True)
    result = measure(suite, cases, list(peers), rounds=1)

    timed = {case: "".join(times) for case, times in result.seconds.items()}
    assert timed == {"b errs": "stageca", "b fails later": "stageca", "sound": "stagecab"}
    assert result.profiles == {case: f"kernels of {case}" for case in timed}
    text = " ".join(report.section(suite, result).split())
    assert "| stagec dies | **failed** | | |" in text
    assert "| b errs | 1 s | **1 s** | **failed** |" in text
    assert "- stagec refuses, stagec: RuntimeError: no such op" in text
    assert "- stagec dies, stagec: its process died" in text
    assert "- stagec errs, stagec: differs from a by 1," in text
    assert "- b errs, b: differs from stagec by 1," in text
    assert "- b fails later, b: MemoryError: no room" in text


def test_a_survey_in_which_all_fails_has_a_report():
    suite = Suite("", [Case("work", 1)], {}, mean_target=1)
    result = Result({}, {}, failures={"work": {STAGEC: "refused"}})
    assert "- work, stagec: refused" in report.section(suite, result)


def test_truth_values_are_compared():
    truth = np.array([True, False])
    assert list(wrong_outputs({STAGEC: truth, "same": truth, "other": ~truth}, 1e-4)) == ["other"]


def test_the_worst_gaps_come_first_with_their_kernels():
    ours = {f"case {seconds}": seconds for seconds in range(1, 11)}
    suite = Suite("", [Case(name, 1) for name in ours], {}, {"peer": None})
    result = Result({name: {STAGEC: [ours[name]], "peer": [1]} for name in ours}, {})
    assert report.worst_gaps(suite, result) == ""
    result.profiles = {name: f"kernels of {name}" for name in ours}
    text = " ".join(report.worst_gaps(suite, result).split())
    assert "gaps case 10: 0.10 times the speed of peer ``` kernels of case 10 ``` case 9:" in text
    assert "case 2" not in text


def test_surveys_run_only_when_named(monkeypatch):
    runs = []
    monkeypatch.setattr(command, "_run", lambda chosen, options: runs.append(set(chosen)))
    command.main([])
    command.main(["held-out"])
    assert set(suites.names()) - runs[0] == {"architectures", "held-out", "functions"}
    assert runs[1] == {"held-out"}


def test_a_third_of_the_architectures_is_held_out_from_every_family():
    assert len(TUNED) == 2 * len(HELD_OUT) and not TUNED.keys() & HELD_OUT.keys()
    assert {a.family for a in TUNED.values()} == {a.family for a in HELD_OUT.values()}


def test_every_function_is_in_the_sweep_or_listed_as_not_computing():
    functions = [name for name in F.__all__ if callable(getattr(F, name))]
    listed = " ".join(NOT_COMPUTING.values()).split()
    timed = functions_to_time(functions)
    assert sorted([*timed, *listed]) == sorted(functions) and FUNCTIONS.keys() <= timed.keys()


def test_a_new_function_joins_the_sweep_without_an_entry():
    (new,) = functions_to_time(["softsign", "zeros"]).values()
    assert not new.in_numpy and [x.shape for x in new.operands(4)] == [(4, 4)]


def test_a_peer_that_lacks_a_function_sits_it_out():
    assert Suite("", [], {}).entrants(Case("", 1, lacking=["a"]), ["a", "b"]) == [STAGEC, "b"]


def test_the_cap_sets_each_variable_and_names_the_peer_without_one(monkeypatch):
    monkeypatch.setattr(os, "environ", {"XLA_FLAGS": "--earlier"})
    assert "ONNX Runtime has no such setting" in levels.cap_peers("x86-64-v3")
    assert os.environ["ONEDNN_MAX_CPU_ISA"] == "AVX2"
    assert os.environ["XLA_FLAGS"] == "--earlier --xla_cpu_max_isa=AVX2"


@pytest.mark.parametrize(
    ("level", "message"),
    [(None, "needs STAGEC_CPU_LEVEL"), ("x86-64", "to be one of"), ("x86-64-v4", "does not reach")],
)
def test_a_cap_that_cannot_hold_is_refused(level, message, monkeypatch, capsys):
    monkeypatch.setattr(levels.config, "get_cpu_level", lambda: level)
    monkeypatch.setattr(levels, "detected_target", lambda: levels.named_target("x86-64-v3"))
    with pytest.raises(SystemExit):
        command.main(["call", "--cap-peers"])
    assert message in capsys.readouterr().err
