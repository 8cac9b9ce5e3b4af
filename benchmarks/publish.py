"""Puts saved results into the documentation, as tables and a chart."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import groupby
from pathlib import Path

from benchmarks import report, suites
from benchmarks.comparison import standings
from benchmarks.results import Result

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
START, END = "<!-- results: start -->", "<!-- results: end -->"


def publish(results: Mapping[str, Result], page: Path = PAGE) -> None:
    """Replaces what stands between the markers of `page`, and writes the chart beside it."""
    before, _, rest = page.read_text(encoding="utf-8").partition(START)
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"{page} must contain {START} and then {END}")
    runs = [(suites.load(name), result) for name, result in results.items()]
    runs.sort(key=lambda run: run[0].is_survey)
    parts = []
    for circumstances, together in groupby(runs, lambda run: report.circumstances(run[1])):
        parts.append(f"*{circumstances} This holds for the sections that follow.*")
        parts += [report.section(suite, result, for_manual=True) for suite, result in together]
    groups = {
        suite.title: found
        for suite, result in runs
        if not suite.is_survey and (found := standings(suite, result))
    }
    if groups:
        from benchmarks import chart  # Only this needs matplotlib.

        image = page.with_suffix(".svg")
        chart.draw(groups, image)
        parts.insert(0, f"![stagec's speed over the best peer]({image.name})")
    versions = {f"{name} {number}" for _, run in runs for name, number in run.versions.items()}
    if versions:
        parts.append(f"Versions: {', '.join(sorted(versions))}.")
    page.write_text("\n\n".join([before + START, *parts, END + after]), encoding="utf-8")
