"""The suites. Every module here defines one, as `SUITE`."""

from __future__ import annotations

import importlib
import pkgutil

from benchmarks.suite import Suite


def names() -> list[str]:
    """The name of each suite, which is that of its module with hyphens."""
    return [module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__)]


def load(name: str) -> Suite:
    suite: Suite = importlib.import_module(f"{__name__}.{name.replace('-', '_')}").SUITE
    return suite
