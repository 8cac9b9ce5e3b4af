"""A Ray instance on this machine that talks to nothing but the loopback interface."""

import os
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def local_ray(cpus: int) -> Iterator[None]:
    """Runs Ray for the length of a `with` block. It must come before the first `import ray`."""
    with tempfile.TemporaryDirectory(prefix="ray") as folder:
        # Even with its statistics off, Ray asks the clouds' metadata services where it runs,
        # unless a cluster's description in the home folder tells it.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        settings = {
            "HOME": folder,
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_USAGE_STATS_ENABLED": "0",
            # On every system, 0 makes loopback the node's address, and stops the search for one.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        with _environment(settings):
            import ray

            ray.init(
                address="local",
                num_cpus=cpus,
                resources={"TPU": 0},  # It would ask a metadata service about any that it found.
                include_dashboard=False,
                _temp_dir=folder,
            )
            try:
                yield
            finally:
                ray.shutdown()


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(settings)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
