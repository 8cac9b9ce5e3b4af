"""Running transforms on a graph."""

from __future__ import annotations

from stagec.graph.part import GraphPart


class Optimizing(GraphPart):
    """The optimizer of `ModelGraph`."""
