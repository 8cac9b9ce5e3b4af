"""Questions about a graph's structure."""

from __future__ import annotations

from stagec.graph.part import GraphPart


class Queries(GraphPart):
    """The queries of `ModelGraph`."""
