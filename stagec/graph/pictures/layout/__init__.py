"""A layered drawing of a directed graph, in Sugiyama's four steps. It knows only sizes.

Boxes stand in rows. A wire passes a row straight, in a lane of its own, and bends only between
rows, so it never crosses a box.
"""

from __future__ import annotations

from collections.abc import Sequence

from stagec.graph.pictures.layout.grid import Grid, Net, Size
from stagec.graph.pictures.layout.ordering import order_rows
from stagec.graph.pictures.layout.placing import place
from stagec.graph.pictures.layout.routing import Layout, Point, Route, Router

__all__ = ["Layout", "Net", "Point", "Route", "Size", "lay_out"]


def lay_out(sizes: Sequence[Size], nets: Sequence[Net]) -> Layout:
    """Places boxes of these sizes, and routes the nets between them. Cycles are allowed."""
    grid = Grid(sizes, nets)
    rows = order_rows(grid)
    return Router(grid, rows, place(grid, rows)).layout()
