import pytest

from stagec import cache
from tests.gpu.harness import gpus_under_test, simulated_gpus


@pytest.fixture(autouse=True)
def gpus(request):
    """Each test has two GPUs of its own. One that asks for `gpu` always has simulators."""
    with simulated_gpus() if "gpu" in request.fixturenames else gpus_under_test() as drivers:
        yield drivers


@pytest.fixture
def gpu(gpus):
    """The simulator behind `Accelerator(0)`."""
    return gpus[0]


@pytest.fixture
def patch_compiler(monkeypatch):
    """`monkeypatch.setattr`. The cache's keys do not see a patch, so it is emptied around one."""
    cache.clear()
    yield monkeypatch.setattr
    cache.clear()
