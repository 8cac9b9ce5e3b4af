"""Measurements as Markdown."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from statistics import geometric_mean, median

from benchmarks.comparison import Ratio, share_of_limit, standings
from benchmarks.results import Result
from benchmarks.suite import STAGEC, Case, Suite, Weights

_MB = 10**6
_GAPS_SHOWN = 8
_FAILURE_WIDTH = 400

#: The headings, and the rows.
Table = tuple[Sequence[str], Sequence[Sequence[str]]]


def section(suite: Suite, result: Result, *, for_manual: bool = False) -> str:
    """The tables of one run of a suite. The manual has no targets, and only a survey's mean."""
    hidden = ("Target", "At most") if for_manual else ()
    parts = [
        f"### {suite.title}",
        "" if for_manual and suite.is_survey else _markdown(_peers_table(suite, result), hidden),
        _mean(suite, result, with_target=not for_manual),
        _failures(result),
        _markdown(_costs_table(suite, result), hidden),
        _markdown(_rates_table(suite, result), hidden),
        _markdown(_memory_table(suite, result), hidden),
    ]
    return "\n\n".join(part for part in parts if part)


def circumstances(result: Result) -> str:
    """When and where a run took place."""
    return (
        f"Measured on {result.date} with {result.threads} threads. "
        f"The CPU is {result.cpu}, with limits of {result.flops_per_second / 1e9:.0f} GFLOP/s "
        f"and {result.bytes_per_second / 1e9:.1f} GB/s."
    )


def _peers_table(suite: Suite, result: Result) -> Table:
    ran = set[str]().union(*result.seconds.values(), *result.failures.values())
    names = [STAGEC, *(name for name in suite.peers if name in ran)]
    speeds = {standing.case.name: standing for standing in standings(suite, result)}
    rows = []
    for case in suite.cases:
        times, failed = result.seconds.get(case.name, {}), result.failures.get(case.name, {})
        if case.target is None or not (times or failed):
            continue
        entries = {name: _amount(case, seconds) for name, seconds in times.items()}
        entries.update(dict.fromkeys(failed, "**failed**"))
        cells = [entries.get(name, "") for name in names]
        verdict, weights = ["", ""], ["", ""]
        share = share_of_limit(case, median(times[STAGEC]), result) if times else 0
        if standing := speeds.get(case.name):
            best = names.index(standing.peer)
            cells[best] = f"**{cells[best]}**"
            verdict = [str(standing.speed), _speed_verdict(case, standing.speed.middle, share)]
        if found := result.weights.get(case.name):
            compared = [STAGEC, standing.peer] if standing else [STAGEC]
            weights = _weights([Weights(*found[name]) for name in compared])
        rows.append([case.name, *cells, *verdict, f"{share:.0%}" if share else "", *weights])
    judged = ["Speed over best peer", "Target", "Share of limit"]
    return ["Work", *names, *judged, "MB, ours / peer's", "Perplexity, ours / peer's"], rows


def _speed_verdict(case: Case, speed: float, share: float) -> str:
    assert case.target is not None
    if case.share_target is None:
        return _verdict(f"{case.target:g}", speed >= case.target)
    is_met = speed >= case.target or share >= case.share_target
    return _verdict(f"{case.target:g} or {case.share_target:.0%}", is_met)


def _weights(compared: Sequence[Weights]) -> list[str]:
    """A cell with the size of each, and one with the perplexity of each."""
    return [
        " / ".join(f"{size / _MB:.0f}" for size, _ in compared),
        " / ".join(f"{perplexity:.2f}" for _, perplexity in compared if perplexity),
    ]


def _mean(suite: Suite, result: Result, with_target: bool) -> str:
    found = standings(suite, result)
    if suite.mean_target is None or not found:
        return ""
    mean = geometric_mean(standing.speed.middle for standing in found)
    worst = min(found, key=lambda standing: standing.speed.middle)
    verdict = _verdict(f"{suite.mean_target:g}", mean >= suite.mean_target)
    target = f" (target {verdict})" if with_target else ""
    return (
        f"The geometric mean is {mean:.2f}{target}. "
        f"The least is {worst.speed.middle:.2f}, at {worst.case.name}."
    )


def _failures(result: Result) -> str:
    lines = [
        f"- {case}, {name}: {textwrap.shorten(reason, _FAILURE_WIDTH)}"
        for case, reasons in result.failures.items()
        for name, reason in reasons.items()
    ]
    if not lines:
        return ""
    return "\n".join(["These failed, and count in no ratio or mean.", "", *lines])


def worst_gaps(suite: Suite, result: Result) -> str:
    """The profiled cases in which stagec stands worst, each with its slowest kernels."""
    profiled = [found for found in standings(suite, result) if found.case.name in result.profiles]
    profiled.sort(key=lambda standing: standing.speed.middle)
    parts = [
        f"{case.name}: {speed.middle:.2f} times the speed of {peer}\n\n"
        f"```\n{result.profiles[case.name]}\n```"
        for case, peer, speed in profiled[:_GAPS_SHOWN]
    ]
    return "\n\n".join(["#### The worst gaps", *parts]) if parts else ""


def _costs_table(suite: Suite, result: Result) -> Table:
    rows = []
    for case in suite.cases:
        if times := result.seconds.get(case.name):
            for subject, limit, baseline in case.costs:
                ratio = Ratio.of(times[subject], times[baseline])
                forms = [f"{name}: {_amount(case, times[name])}" for name in (subject, baseline)]
                verdict = _verdict(f"{limit:.3g}", ratio.middle <= limit)
                rows.append([case.name, *forms, str(ratio), verdict])
    return ["Work", "Form", "Baseline", "Time over baseline", "At most"], rows


def _rates_table(suite: Suite, result: Result) -> Table:
    """The cases that are compared with nothing."""
    rows = []
    for case in suite.cases:
        if case.target is None and not case.costs:
            amount, unit = (case.flops, "GFLOP/s") if case.flops else (case.bytes_read, "GB/s")
            for times in result.seconds.get(case.name, {}).values():
                rates = [amount / pick(times) / 1e9 for pick in (min, median, max)]
                rows.append([case.name, *(f"{rate:.1f} {unit}" for rate in rates)])
    return ["Work", "Best", "Median", "Worst"], rows


def _memory_table(suite: Suite, result: Result) -> Table:
    if (limit := suite.memory_limit) is None:
        return [], []
    rows = []
    for name, size in result.peak_bytes.items():
        verdict = _verdict(f"{limit / _MB:.0f} MB", size <= limit) if name in suite.ours else ""
        rows.append([name, f"{size / _MB:.0f} MB", verdict])
    return ["Runtime", "Peak memory", "At most"], rows


def _amount(case: Case, times: Sequence[float]) -> str:
    seconds = median(times)
    return f"{case.tokens / seconds:.1f} tokens/s" if case.tokens else duration(seconds)


def duration(seconds: float) -> str:
    """A time with three digits, in the unit that suits it."""
    rounded = float(f"{seconds:.3g}")
    scale, unit = (1, "s") if rounded >= 1 else (1e3, "ms") if rounded >= 1e-3 else (1e6, "µs")
    return f"{rounded * scale:g} {unit}"


def _verdict(target: str, is_met: bool) -> str:
    return f"{target}: met" if is_met else f"{target}: **missed**"


def _markdown(table: Table, hidden: Sequence[str]) -> str:
    """The columns that have an entry and are not `hidden`, lined up for a terminal too."""
    headings, rows = table
    columns = [
        column
        for column in zip(headings, *rows, strict=True)
        if column[0] not in hidden and any(column[1:])
    ]
    widths = [max(map(len, column)) for column in columns]
    lines = list(zip(*columns, strict=True))
    if lines:
        lines.insert(1, tuple("-" * width for width in widths))
    return "\n".join(f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in lines)
