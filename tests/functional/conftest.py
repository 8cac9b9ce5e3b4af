import pytest


@pytest.fixture(params=[False, True], ids=["static", "symbolic"])
def symbolic(request):
    """Whether a test stages its operands with dims in place of their sizes."""
    return request.param
