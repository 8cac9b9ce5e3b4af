import pytest

from tests.gpu.harness import simulated_gpus


@pytest.fixture(autouse=True)
def gpus():
    """Each test has two simulated GPUs of its own."""
    with simulated_gpus() as simulators:
        yield simulators


@pytest.fixture
def gpu(gpus):
    """The simulator behind `Accelerator(0)`."""
    return gpus[0]
