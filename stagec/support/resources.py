"""The data folders `dialects/` and `lowering/`."""

from __future__ import annotations

from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]


def path(name: str) -> Path:
    """Where a file such as "dialects/stage.irdl.mlir" lies.

    A wheel holds the folders in `stagec/_data`. In a checkout they stand beside the package.
    """
    installed = PACKAGE / "_data"
    return (installed if installed.is_dir() else PACKAGE.parent) / name


@cache
def read_text(name: str) -> str:
    """The contents of a data file."""
    return path(name).read_text(encoding="utf-8")
