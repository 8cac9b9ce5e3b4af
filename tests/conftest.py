"""Settings that keep the suite repeatable and on the CPU."""

import atexit
import os
import shutil
import tempfile

from hypothesis import HealthCheck, settings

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
