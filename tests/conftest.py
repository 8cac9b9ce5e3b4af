"""Settings that keep the suite repeatable and on the CPU."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

os.environ["JAX_PLATFORMS"] = "cpu"

# Each process of the suite starts with an empty cache, and leaves the user's alone.
os.environ["STAGEC_CACHE_DIR"] = tempfile.mkdtemp(prefix="stagec-tests-")
atexit.register(shutil.rmtree, os.environ["STAGEC_CACHE_DIR"], ignore_errors=True)

settings.register_profile(
    "stagec",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("stagec")
# Hypothesis mixes the literals of the loaded modules into its draws, which would then change with
# the order of the tests and with every edit. It has no setting for that.
providers._get_local_constants = lambda: providers._local_constants


def pytest_addoption(parser):
    parser.addoption(
        "--offload",
        action="store_true",
        help="run the programs of tests outside tests/gpu on a simulated GPU",
    )
    parser.addoption(
        "--share",
        type=float,
        default=1.0,
        help="the share of its random programs, mutants and repeats that a stress test runs",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    from stagec.runtime.target import VECTOR_LEVELS, host_target

    one_level, host = next(iter(VECTOR_LEVELS)), host_target()
    # The tile shapes of this CPU and of the widest are tested at once, and the others in sweeps.
    other_levels = {x for x in VECTOR_LEVELS if x != "avx512" and host.with_vectors_of(x) != host}
    for item in items:
        level = getattr(item, "callspec", None) and item.callspec.params.get("level")
        if item.path.is_relative_to(Path(__file__).with_name("gpu")):
            item.add_marker("gpu")
        elif item.path.is_relative_to(Path(__file__).with_name("stress")):
            item.add_marker("stress")
        elif config.option.offload:
            if item.get_closest_marker("cpu_only") or level not in (None, one_level):
                item.add_marker(pytest.mark.skip(reason="it is about the CPU's code"))
        elif level in other_levels:
            item.add_marker("sweep")


@pytest.fixture(autouse=True)
def _offload(request):
    if not request.config.option.offload or request.node.get_closest_marker("gpu"):
        yield
        return
    from tests.gpu.offloading import offloading

    with offloading():
        yield
