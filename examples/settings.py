"""Reads a model's settings from the JSON files of its checkpoint."""

import inspect
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


def read_settings(path: Path, fixed: Mapping[str, object] | None = None) -> dict[str, Any]:
    """The settings in a file. Those in `fixed` are implemented for only the value given there."""
    settings = json.loads(path.read_text(encoding="utf-8"))
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must hold a JSON object")
    for name, usual in (fixed or {}).items():
        if settings.get(name, usual) != usual:
            raise ValueError(f"{name} must be {usual!r}, but is {settings[name]!r} in {path}")
    return settings


def read_config(make: Callable[..., T], folder: Path, fixed: Mapping[str, object]) -> T:
    """A model's configuration, from the `config.json` of its checkpoint."""
    return from_settings(make, read_settings(folder / "config.json", fixed))


def from_settings(make: Callable[..., T], settings: Mapping[str, Any]) -> T:
    """Calls `make` with those of the settings that it takes."""
    names = inspect.signature(make).parameters
    return make(**{name: value for name, value in settings.items() if name in names})
