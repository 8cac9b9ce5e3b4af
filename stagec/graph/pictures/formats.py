"""Writes a picture as an HTML page, as Graphviz's source, or as what Graphviz draws from that."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from html import escape
from importlib import resources
from string import Template
from typing import TYPE_CHECKING

from stagec.errors import UnsupportedError
from stagec.graph.errors import InvalidArgumentError
from stagec.graph.pictures import svg
from stagec.graph.pictures.sheets import Sheet, Style, clipped, sheets_of
from stagec.support.files import as_path, reason_of, write_atomically
from stagec.support.process import collector_paused

if TYPE_CHECKING:
    from stagec.graph.model import ModelGraph

#: In a script element, "<" could begin its end tag or a comment. JSON has it only in strings.
_JSON_ESCAPES = str.maketrans({"<": "\\u003c", ">": "\\u003e", "&": "\\u0026"})
#: The suffixes of the pictures that Graphviz draws.
_GRAPHVIZ_FORMATS = "svg png pdf jpg jpeg gif webp bmp tif tiff ps eps svgz"
#: Graphviz refuses a string of 16 KiB, and an escaped character takes up to 5 bytes.
_LONGEST_TOOLTIP = 3000
#: Graphviz reads both backslash escapes and HTML's entities in a plain string.
_DOT_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n"})
_DOT_PREAMBLE = """\
digraph model {
  graph [compound=true, fontname=Helvetica, labeljust=l, ranksep=0.3, color="#c9ced8"];
  node [shape=box, style="rounded,filled", fontname=Helvetica, fontsize=11, height=0.3];
  edge [color="#7b8494", fontcolor="#5b6472", fontname=Helvetica, fontsize=9, arrowsize=0.7];"""


def visualize(graph: ModelGraph, path: str | os.PathLike[str]) -> None:
    """Draws the graph as it is now, with all its bodies, in the format that the suffix names.

    - `.html` is one page for a browser, which links to nothing else.
    - `.dot` or `.gv` is Graphviz's source, with a cluster for each body.
    - `.svg`, `.png`, `.pdf`, `.jpg`, `.gif`, `.webp`, `.bmp`, `.tiff`, `.ps`, `.eps` and `.svgz`
      are drawn by Graphviz. Without its `dot` on the `PATH`, they raise `UnsupportedError`.

    It needs no weights. A notebook shows a graph as a still SVG, which needs neither Graphviz nor
    scripts; beyond 4,000 boxes, it shows only a count.
    """
    writers = {"html": _page, "htm": _page, "dot": _dot_source, "gv": _dot_source}
    file = as_path(path)
    format = file.suffix.lower().removeprefix(".")
    if format in writers:
        with collector_paused():
            data = writers[format](_sheets(graph)).encode()
    elif format in _GRAPHVIZ_FORMATS.split():
        data = _run_graphviz(_sheets(graph), format)
    else:
        known = ", ".join(f".{name}" for name in (*writers, *_GRAPHVIZ_FORMATS.split()))
        raise InvalidArgumentError(
            f"the suffix of {str(file)!r} names no format to draw in; use one of {known}"
        )
    write_atomically(file, data)


def notebook_svg(graph: ModelGraph) -> str:
    """What a notebook shows."""
    with collector_paused():
        return svg.write(_sheets(graph))


def _sheets(graph: ModelGraph) -> list[Sheet]:
    with graph._program.guard.reading("visualize()"), collector_paused():
        return sheets_of(graph._store)


def _page(sheets: Sequence[Sheet]) -> str:
    """The text of the page. At first, it shows only the first sheet."""
    frames = [svg.draw(sheet, is_body=number > 0) for number, sheet in enumerate(sheets)]
    data = json.dumps(list(map(_data, sheets, frames)), ensure_ascii=False, separators=(",", ":"))
    return Template(_read("page.html")).substitute(
        title=escape(sheets[0].title),
        font=svg.FONT,
        frames="\n".join(f'<g class="sheet">{frame.markup}</g>' for frame in frames),
        data=data.translate(_JSON_ESCAPES),
        style=_read("page.css"),
        script=_read("camera.js") + _read("page.js"),
    )


def _data(sheet: Sheet, frame: svg.Frame) -> dict[str, object]:
    boxes = [
        {"title": box.title, "members": box.members, "opens": box.opens, "bounds": bounds}
        for box, bounds in zip(sheet.boxes, frame.bounds, strict=True)
    ]
    return {
        "title": sheet.title,
        "width": round(frame.width),
        "height": round(frame.height),
        "boxes": boxes,
        "wires": [[wire.source, *wire.readers] for wire in sheet.wires],
    }


def _read(name: str) -> str:
    return (resources.files(__package__) / "web" / name).read_text(encoding="utf-8")


def _dot_source(sheets: Sequence[Sheet]) -> str:
    """The source of a graph with one cluster for each sheet."""
    lines = [_DOT_PREAMBLE]
    for number, sheet in enumerate(sheets):
        lines += [f"  subgraph cluster_{number} {{", *_cluster(number, sheet), "  }"]
    for number, sheet in enumerate(sheets):
        lines += [
            f"  n{number}_{place} -> n{body}_0 [lhead=cluster_{body}, style=dotted, "
            f'color="{Style.Body.outline}"];'
            for place, box in enumerate(sheet.boxes)
            for body in box.opens
            if sheets[body].boxes
        ]
    return "\n".join([*lines, "}\n"])


def _run_graphviz(sheets: Sequence[Sheet], format: str) -> bytes:
    """What Graphviz draws in one of the `_GRAPHVIZ_FORMATS`."""
    program = shutil.which("dot")
    if program is None:
        raise UnsupportedError(
            f"a .{format} picture needs Graphviz, whose `dot` program is not on the PATH; "
            "install Graphviz, or write .html or .dot, which need nothing"
        )
    source = _dot_source(sheets).encode()
    try:
        done = subprocess.run([program, f"-T{format}"], input=source, capture_output=True)
    except OSError as error:
        raise UnsupportedError(f"{program!r} cannot be run: {reason_of(error)}") from error
    if done.returncode or not done.stdout:
        said = done.stderr.decode(errors="replace").strip() or f"exit status {done.returncode}"
        raise UnsupportedError(f"Graphviz could not draw a .{format} picture: {said:.500}")
    return done.stdout


def _cluster(number: int, sheet: Sheet) -> Iterator[str]:
    yield f"    label={_quoted(f'{sheet.title} ({sheet.subtitle})')};"
    for place, box in enumerate(sheet.boxes):
        label = _quoted("\n".join([box.title, *box.lines]))
        names = clipped(", ".join(member.name for member in box.members), _LONGEST_TOOLTIP)
        colors = f'fillcolor="{box.style.fill}", color="{box.style.outline}"'
        border = ", peripheries=2" if box.opens else ""
        yield f"    n{number}_{place} [label={label}, tooltip={_quoted(names)}, {colors}{border}];"
    for wire in sheet.wires:
        look = f"label={_quoted(wire.label)}" if wire.label else "style=dashed"
        for reader in wire.readers:
            yield f"    n{number}_{wire.source} -> n{number}_{reader} [{look}];"


def _quoted(text: str) -> str:
    return f'"{text.translate(_DOT_ESCAPES)}"'
