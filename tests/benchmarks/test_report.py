import pytest

from benchmarks import report, results
from benchmarks.comparison import share_of_limit, standings
from benchmarks.publish import END, START, publish
from benchmarks.results import Result
from benchmarks.suite import STAGEC, Case, Cost, Suite
from benchmarks.suites import limits

CASES = [Case("first", 1.1, [Cost("symbolic", 1.05)], flops=10**9), Case("second", 0.9)]
SUITE = Suite("Title", CASES, {}, {"steady": None, "lucky": None}, mean_target=1.1)
FIRST = {STAGEC: [1, 2, 4], "symbolic": [2, 4, 8], "steady": [3, 4, 6], "lucky": [0.1, 5, 5]}
SECOND = {STAGEC: [8, 8, 8], "steady": [2, 2, 2], "lucky": [1, 1, 1]}
RESULT = Result({"first": FIRST, "second": SECOND}, {}, 10**9, 10**8, threads=2)


def test_the_ratio_is_to_the_peer_with_the_least_median_round_by_round():
    first, second = standings(SUITE, RESULT)
    assert (first.peer, first.speed) == ("steady", (2, 1.5, 3))
    assert (second.peer, second.speed) == ("lucky", (0.125, 0.125, 0.125))


def test_the_share_is_of_the_tighter_limit():
    assert share_of_limit(Case("", flops=10**9, bytes_read=10**7), 4, RESULT) == 0.25
    assert share_of_limit(Case("", flops=10**9, bytes_read=2 * 10**8), 4, RESULT) == 0.5


def test_a_section_judges_each_target():
    text = " ".join(report.section(SUITE, RESULT).split())
    assert "| first | 2 s | **4 s** | 5 s | 2.00 (1.50 to 3.00) | 1.1: met | 50% |" in text
    assert "| symbolic: 4 s | stagec: 2 s | 2.00 (2.00 to 2.00) | 1.05: **missed** |" in text
    assert "mean is 0.50 (target 1.1: **missed**). The least is 0.12, at second." in text


def test_a_language_model_shows_its_weights_and_may_meet_its_target_by_the_bandwidth():
    case = Case("decode", 2, tokens=4, weight_reads=4, share_target=0.9)
    result = Result({"decode": {STAGEC: [1], "peer": [1.5]}}, {}, 0, 10**8, threads=2)
    result.weights = {"decode": {STAGEC: (23 * 10**6, 15.5), "peer": (25 * 10**6, 16)}}
    text = " ".join(report.section(Suite("", [case], {}, {"peer": None}), result).split())
    assert "| 1.50 (1.50 to 1.50) | 2 or 90%: met | 92% | 23 / 25 | 15.50 / 16.00 |" in text


def test_the_manual_gets_the_figures_without_the_targets():
    text = " ".join(report.section(SUITE, RESULT, for_manual=True).split())
    assert "| first | 2 s | **4 s** | 5 s | 2.00 (1.50 to 3.00) | 50% |" in text
    assert "The geometric mean is 0.50. The least" in text
    assert "met" not in text.split() and "missed" not in text


def test_durations_have_three_digits():
    durations = [report.duration(seconds) for seconds in (7.512e-6, 0.0009999, 0.15749, 68.04)]
    assert durations == ["7.51 µs", "1 ms", "157 ms", "68 s"]


def test_saved_results_replace_only_the_text_between_the_markers(tmp_path):
    seconds = {limits.ARITHMETIC.name: {"machine": [0.02, 0.04]}}
    results.save("limits", Result(seconds, {}, threads=2), tmp_path)
    page = tmp_path / "page.md"
    page.write_text(f"above\n{START}\nstale\n{END}\nbelow\n")
    publish(results.load_all(tmp_path), page)
    text = page.read_text(encoding="utf-8")
    assert text.startswith(f"above\n{START}") and text.endswith(f"{END}\nbelow\n")
    assert "200.0 GFLOP/s" in text and "stale" not in text

    page.write_text("no markers")
    with pytest.raises(ValueError, match="must contain"):
        publish({}, page)
