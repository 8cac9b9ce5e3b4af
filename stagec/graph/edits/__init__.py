"""Changes to a graph, each of them atomic."""

from __future__ import annotations

from stagec.graph.edits.bodies import BodyEdits
from stagec.graph.edits.interface import InterfaceEdits
from stagec.graph.edits.merging import Merging
from stagec.graph.edits.nodes import NodeEdits, Wiring
from stagec.graph.edits.replacing import Replacing


class Edits(NodeEdits, Wiring, InterfaceEdits, Replacing, Merging, BodyEdits):
    """The edits of `ModelGraph`. One that raises leaves the graph as it was."""
