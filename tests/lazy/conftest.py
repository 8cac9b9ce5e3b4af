

import pytest
from stagec.frontend.staged import StagedGraph

from stagec import cache
from stagec.frontend.lazy import evaluation
from stagec.frontend.tables import ProgramTable


@pytest.fixture
def programs(monkeypatch):
    """Each graph that is given to the compile cache, from an empty table of lazy programs on."""
    graphs = []
    compile = StagedGraph.compile

    def noting(self, *args, **options):
        graphs.append(self._program.entry)
        return compile(self, *args, **options)

    monkeypatch.setattr(StagedGraph, "compile", noting)
    monkeypatch.setattr(evaluation, "_programs", ProgramTable())
    return graphs


@pytest.fixture
def runs():
    """Gives the number of programs that have been looked up since the test began."""
    before = sum(cache.info()[:2])
    return lambda: sum(cache.info()[:2]) - before
