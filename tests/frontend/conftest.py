import pytest

from stagec.frontend.tracing import subgraphs


@pytest.fixture
def traces(monkeypatch):
    """The name of each body as it is traced. A counter inside a body would make it mutable."""
    names = []
    trace_body = subgraphs.trace_body

    def counting(fn, name, site):
        names.append(name)
        return trace_body(fn, name, site)

    monkeypatch.setattr(subgraphs, "trace_body", counting)
    return names
