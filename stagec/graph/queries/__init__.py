"""Questions about a graph's structure."""

from __future__ import annotations

from stagec.graph.queries.cuts import Cuts
from stagec.graph.queries.dominance import Dominance
from stagec.graph.queries.orders import Orders
from stagec.graph.queries.paths import CriticalPath, Paths
from stagec.graph.queries.search import Search
from stagec.graph.queries.structure import Interop, Reach
from stagec.graph.queries.walks import Walks


class Queries(Walks, Reach, Paths, CriticalPath, Dominance, Cuts, Orders, Search, Interop):
    """The queries of `ModelGraph`. None of them recurses, so a graph may have any depth."""
