"""A picture as Graphviz's source, and what Graphviz makes of that."""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Iterator, Sequence

from stagec.errors import UnsupportedError
from stagec.graph.pictures.sheets import Sheet, Style, clipped
from stagec.support.files import reason_of

PICTURE_FORMATS = (
    "svg", "png", "pdf", "jpg", "jpeg", "gif", "webp", "bmp", "tif", "tiff", "ps", "eps", "svgz",
)  # fmt: skip

#: Graphviz refuses a string of 16 KiB, and an escaped character takes up to 5 bytes.
_LONGEST_TOOLTIP = 3000
#: Graphviz reads both backslash escapes and HTML's entities in a plain string.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n"})

_PREAMBLE = """\
digraph model {
  graph [compound=true, fontname=Helvetica, labeljust=l, ranksep=0.3, color="#c9ced8"];
  node [shape=box, style="rounded,filled", fontname=Helvetica, fontsize=11, height=0.3];
  edge [color="#7b8494", fontcolor="#5b6472", fontname=Helvetica, fontsize=9, arrowsize=0.7];"""


def write(sheets: Sequence[Sheet]) -> str:
    """The source of a graph with one cluster for each sheet."""
    lines = [_PREAMBLE]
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


def render(sheets: Sequence[Sheet], format: str) -> bytes:
    """What Graphviz draws in one of the `PICTURE_FORMATS`."""
    program = shutil.which("dot")
    if program is None:
        raise UnsupportedError(
            f"a .{format} picture needs Graphviz, whose `dot` program is not on the PATH; "
            "install Graphviz, or write .html or .dot, which need nothing"
        )
    source = write(sheets).encode()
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
    return f'"{text.translate(_ESCAPES)}"'
