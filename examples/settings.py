"""Reads a model's settings from the JSON files of its checkpoint."""

import inspect
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from stagec import WeightError, load_weights

T = TypeVar("T")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None


def read_settings(path: Path, fixed: Mapping[str, object] | None = None) -> dict[str, Any]:
    """The settings in a file. Those in `fixed` are implemented for only the value given there."""
    settings = read_json(path)
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must hold a JSON object")
    for name, usual in (fixed or {}).items():
        if settings.get(name) not in (None, usual):
            raise ValueError(f"{name} must be {usual!r}, but is {settings[name]!r} in {path}")
    return settings


def read_optional_settings(path: Path, fixed: Mapping[str, object] | None = None) -> dict[str, Any]:
    """The same for a file that a checkpoint may lack."""
    return read_settings(path, fixed) if os.path.lexists(path) else {}


def from_settings(make: Callable[..., T], settings: Mapping[str, Any]) -> T:
    """Calls `make` with those of the settings that it takes."""
    names = inspect.signature(make).parameters
    return make(**{name: value for name, value in settings.items() if name in names})


def chosen(setting: str, value: str, choices: Mapping[str, T]) -> T:
    """What implements this value of a setting."""
    if value not in choices:
        raise ValueError(f"{setting} must be one of {', '.join(choices)}, but is {value!r}")
    return choices[value]


def has_own_head(folder: Path) -> bool:
    """As in transformers, a head in the weights counts even if the settings tie it to the table."""
    try:
        return "lm_head.weight" in load_weights(folder)
    except WeightError:  # Reading the weights will report it.
        return False
