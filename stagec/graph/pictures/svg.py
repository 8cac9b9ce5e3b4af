"""Draws sheets as SVG. Colors and fonts are attributes, which survive where styles are stripped."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from html import escape
from itertools import pairwise
from typing import NamedTuple

from stagec.graph.pictures.layout import Point, Route, lay_out
from stagec.graph.pictures.rows import Net, Size
from stagec.graph.pictures.sheets import Box, Sheet, Style, Wire, width_of

FONT = "ui-monospace, 'SF Mono', Menlo, Consolas, 'DejaVu Sans Mono', monospace"

_INK, _FAINT_INK, _WIRE = "#1c2330", "#566072", "#7b8494"
_TITLE_SIZE, _LINE_SIZE, _LINE_HEIGHT = 13, 10, 13
_MARGIN, _HEADER, _SHEET_GAP = 24, 34, 32
#: A notebook keeps each output in its file, and grows slow with a larger picture.
_MOST_BOXES = 4000


class Frame(NamedTuple):
    """A drawn sheet."""

    width: float
    height: float
    markup: str
    #: The x, y, width and height of each box.
    bounds: list[tuple[float, ...]]


def write(sheets: Sequence[Sheet]) -> str:
    """One still picture, with every body beside the graph."""
    if sum(len(sheet.boxes) for sheet in sheets) > _MOST_BOXES:
        advice = f"{sheets[0].subtitle}; too large to show here, so use visualize('graph.html')"
        sheets = [Sheet(sheets[0].title, advice, [], [])]
    frames = [draw(sheet, is_body=number > 0) for number, sheet in enumerate(sheets)]
    height = max(frame.height for frame in frames)
    parts, x, y, right = [], 0.0, 0.0, 0.0
    for frame in frames:
        if y + frame.height > height:
            x, y = right + _SHEET_GAP, 0
        parts.append(f'<g transform="translate({x:.0f} {y:.0f})">{frame.markup}</g>')
        y, right = y + frame.height + _SHEET_GAP, max(right, x + frame.width)
    width, height = round(right) + 4, round(height) + 4
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="-2 -2 {width} {height}" font-family="{FONT}">{"".join(parts)}</svg>'
    )


def draw(sheet: Sheet, *, is_body: bool) -> Frame:
    """Lays a sheet out. The elements of its boxes and wires come in the sheet's order."""
    nets = [Net(w.source, w.readers, width_of(w.label, _LINE_SIZE) + 12) for w in sheet.wires]
    labels = [0.0] * len(sheet.boxes)
    for net in nets:
        labels[net.source] += net.label_width
    sizes = list(map(_size, sheet.boxes, labels))
    layout = lay_out(sizes, nets)
    heading = width_of(sheet.title, _TITLE_SIZE) + width_of(sheet.subtitle, _LINE_SIZE) + 40
    width, height = max(layout.width, heading) + 2 * _MARGIN, layout.height + _HEADER + 8
    left = (width - layout.width) / 2
    style = Style.Body if is_body else Style.Layout
    parts = [
        f'<rect width="{width:.0f}" height="{height:.0f}" rx="10" fill="#fff" '
        f'stroke="{style.outline}"/>',
        f'<g class="header"><path d="M.5 {_HEADER}V10q0-9.5 9.5-9.5H{width - 10:.0f}'
        f'q9.5 0 9.5 9.5V{_HEADER}z" fill="{style.fill}"/>'
        f'<text x="14" y="22" font-size="{_TITLE_SIZE}" fill="{_INK}">'
        f'<tspan font-weight="bold">{escape(sheet.title)}</tspan>'
        f'<tspan dx="12" font-size="{_LINE_SIZE}" fill="{_FAINT_INK}">{escape(sheet.subtitle)}'
        "</tspan></text></g>",
        f'<g transform="translate({left:.1f} {_HEADER})" text-anchor="middle" '
        f'font-size="{_LINE_SIZE}" fill="{_FAINT_INK}">',
        *map(_wire, sheet.wires, layout.routes),
        *map(_box, sheet.boxes, layout.corners, sizes),
        "</g>",
    ]
    pairs = zip(layout.corners, sizes, strict=True)
    bounds = [tuple(map(round, (x + left, y + _HEADER, *size))) for (x, y), size in pairs]
    return Frame(width, height, "\n".join(parts), list(bounds))


def _size(box: Box, label_width: float) -> Size:
    lines = [width_of(line, _LINE_SIZE) for line in box.lines]
    title = width_of(box.title, _TITLE_SIZE) + (40 if box.opens else 0)
    width = max(max([title, *lines]) + 24, label_width, 64)
    return Size(round(width), 26 + _LINE_HEIGHT * len(lines))


def _box(box: Box, corner: Point, size: Size) -> str:
    radius = 13 if box.style in (Style.Input, Style.Output) else 6
    shape = (
        f'width="{size.width}" height="{size.height}" rx="{radius}" fill="{box.style.fill}" '
        f'stroke="{box.style.outline}"'
    )
    middle = size.width / 2
    parts = [f'<g class="box" transform="translate({corner.x:.1f} {corner.y:.1f})">']
    if len(box.members) > 1:
        parts += [f'<rect x="{shift}" y="{shift}" {shape}/>' for shift in (5, 2.5)]
    parts.append(
        f'<rect {shape}/><text x="{middle}" y="17" font-size="{_TITLE_SIZE}" font-weight="bold" '
        f'fill="{_INK}">{escape(box.title)}</text>'
    )
    for number, line in enumerate(box.lines):
        parts.append(f'<text x="{middle}" y="{31 + _LINE_HEIGHT * number}">{escape(line)}</text>')
    return "".join([*parts, "</g>"])


def _wire(wire: Wire, route: Route) -> str:
    dashes = "" if wire.label else ' stroke-dasharray="4 3"'
    parts = ['<g class="wire">']
    for lines, color in ((route.forward, _WIRE), (route.backward, Style.Body.outline)):
        if lines:
            steps = "".join(step for line in lines for step in _steps(line))
            parts.append(f'<path class="line" d="{steps}" fill="none" stroke="{color}"{dashes}/>')
    heads = [f"M{x:.1f} {y:.1f}l-3.5-7h7z" for x, y in route.tips]
    heads += [f"M{x - 3:.1f} {y:.1f}a3 3 0 1 0 6 0a3 3 0 1 0-6 0" for x, y in route.breaks]
    if heads:
        parts.append(f'<path class="heads" d="{"".join(heads)}" fill="{_WIRE}"/>')
    if wire.label:
        x, y = route.start
        parts.append(
            f'<rect x="{x - 2:.1f}" y="{y + 6:.1f}" width="4" height="13" fill="#fff"/>'
            f'<text x="{x:.1f}" y="{y + 15.5:.1f}">{escape(wire.label)}</text>'
        )
    return "".join([*parts, "</g>"])


def _steps(line: Sequence[Point]) -> Iterator[str]:
    """The commands of a path that leaves and reaches each point vertically."""
    yield f"M{line[0].x:.1f} {line[0].y:.1f}"
    bulge = 0
    for start, end in pairwise(line):
        if start.x == end.x:
            yield f"V{end.y:.1f}"
        else:
            y = start.y + bulge if start.y == end.y else (start.y + end.y) / 2
            yield f"C{start.x:.1f} {y:.1f} {end.x:.1f} {y:.1f} {end.x:.1f} {end.y:.1f}"
        bulge = 20 if end.y > start.y else -20
