"""Draws stagec's speed over the best peer, with a row for each case."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context, ticker
from matplotlib.figure import Figure

from benchmarks.comparison import Standing

_FASTER, _SLOWER, _INK, _FAINT = "#1f6fb2", "#d9730d", "#333333", "#e4e4e4"
_STYLE: Any = {"font.size": 9, "svg.hashsalt": "stagec", "svg.fonttype": "none"}
_TICKS = [0.1, 0.25, 0.5, 0.7, 1, 1.5, 2, 3, 5, 10]


def draw(groups: Mapping[str, Sequence[Standing]], path: Path) -> None:
    """Writes a panel for each group. The suffix of `path` chooses the format."""
    heights = [len(standings) + 0.6 for standings in groups.values()]
    with rc_context(_STYLE):
        figure = Figure((9, 1 + 0.2 * sum(heights) + 0.35 * len(groups)), layout="constrained")
        panels = figure.subplots(len(groups), sharex=True, squeeze=False, height_ratios=heights)
        for axes, (title, standings) in zip(panels[:, 0], groups.items(), strict=True):
            _draw_panel(axes, title, standings)
        axes.set_xlabel("Speed over the best peer (named on the right): median and range")
        figure.savefig(path, metadata={"Date": None})


def _draw_panel(axes: Any, title: str, standings: Sequence[Standing]) -> None:
    axes.axvline(1, color=_INK, linewidth=0.6)
    for row, (_, peer, speed) in enumerate(standings):
        color = _FASTER if speed.middle >= 1 else _SLOWER
        axes.plot([speed.low, speed.high], [row, row], color=color)
        axes.plot(speed.middle, row, "o", color=color, markersize=5)
        label = f"{speed.middle:.2f}  {peer}"
        axes.text(1.02, row, label, va="center", transform=axes.get_yaxis_transform())
    axes.set_title(title, loc="left", fontsize=9, fontweight="bold")
    axes.set_yticks(range(len(standings)), [row.case.name.replace("`", "") for row in standings])
    axes.set_ylim(len(standings) - 0.2, -0.8)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(ticker.FixedLocator(_TICKS))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.grid(color=_FAINT)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
