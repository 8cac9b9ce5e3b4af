import pytest

from stagec import cache
from stagec.compiler.cache import lookup
from stagec.frontend.lazy import evaluation
from stagec.frontend.tables import ProgramTable


@pytest.fixture
def programs(monkeypatch):
    """Each graph that is given to the compile cache, from an empty table of lazy programs on."""
    graphs = []
    compile = lookup.compile_function

    def noting(module, *facts):
        graphs.append(module.entry)
        return compile(module, *facts)

    monkeypatch.setattr(lookup, "compile_function", noting)
    monkeypatch.setattr(evaluation, "_programs", ProgramTable())
    return graphs


@pytest.fixture
def runs():
    """Gives the number of programs that have been looked up since the test began."""
    before = sum(cache.info()[:2])
    return lambda: sum(cache.info()[:2]) - before
