"""Pictures of a graph: Graphviz's formats, a page for the browser, and an SVG for notebooks."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from stagec.graph.errors import InvalidArgumentError
from stagec.graph.pictures import dot, page, svg
from stagec.graph.pictures.sheets import Sheet, sheets_of
from stagec.support.files import as_path, write_atomically
from stagec.support.process import collector_paused

if TYPE_CHECKING:
    from stagec.graph.model import ModelGraph


_WRITERS = {"html": page.write, "htm": page.write, "dot": dot.write, "gv": dot.write}


def visualize(graph: ModelGraph, path: str | os.PathLike[str]) -> None:
    """Draws the graph and its bodies into a file, in the format that the suffix names.

    `.html` is one self-contained page, and `.dot` or `.gv` is Graphviz's source. Pictures
    such as `.svg`, `.png` and `.pdf` need Graphviz's `dot` program.
    """
    file = as_path(path)
    format = file.suffix.lower().removeprefix(".")
    if format in _WRITERS:
        with collector_paused():
            data = _WRITERS[format](_sheets(graph)).encode()
    elif format in dot.PICTURE_FORMATS:
        data = dot.render(_sheets(graph), format)
    else:
        known = ", ".join(f".{name}" for name in (*_WRITERS, *dot.PICTURE_FORMATS))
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
