"""Keeps exported models in the user's cache folder, as making them takes a while."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path


def cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stagec-benchmarks"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def cached(
    checkpoint: Path | None, recipe: str, write: Callable[[Path], object], suffix: str = ".onnx"
) -> Path:
    """The file or folder that `write` makes, anew if the checkpoint or `recipe` has changed."""
    files = [] if checkpoint is None else sorted(checkpoint.resolve().iterdir())
    versions = [(file, file.stat().st_mtime_ns) for file in files]
    digest = hashlib.sha256(repr((versions, recipe)).encode()).hexdigest()
    path = cache_folder() / f"{digest[:16]}{suffix}"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            write(unfinished := Path(folder, path.name))
            unfinished.replace(path)
    return path
