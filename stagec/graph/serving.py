"""Finalizing, placing and running a graph."""

from __future__ import annotations

from stagec.graph.part import GraphPart


class Serving(GraphPart):
    """The methods of `ModelGraph` that compile and run it."""
