"""Changes to a graph, each of them atomic."""

from __future__ import annotations

from stagec.graph.part import GraphPart


class Edits(GraphPart):
    """The edits of `ModelGraph`."""
