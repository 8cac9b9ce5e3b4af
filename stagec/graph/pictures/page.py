"""A picture as one HTML page, which holds its drawing, its data, its style and its script."""

from __future__ import annotations

import json
from collections.abc import Sequence
from html import escape
from importlib import resources
from string import Template

from stagec.graph.pictures import svg
from stagec.graph.pictures.sheets import Sheet

#: In a script element, "<" could begin its end tag or a comment. JSON has it only in strings.
_ESCAPES = str.maketrans({"<": "\\u003c", ">": "\\u003e", "&": "\\u0026"})


def write(sheets: Sequence[Sheet]) -> str:
    """The text of the page. At first, it shows only the first sheet."""
    frames = [svg.draw(sheet, is_body=number > 0) for number, sheet in enumerate(sheets)]
    data = json.dumps(list(map(_data, sheets, frames)), ensure_ascii=False, separators=(",", ":"))
    return Template(_read("page.html")).substitute(
        title=escape(sheets[0].title),
        font=svg.FONT,
        frames="\n".join(f'<g class="sheet">{frame.markup}</g>' for frame in frames),
        data=data.translate(_ESCAPES),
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
