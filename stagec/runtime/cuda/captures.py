"""Keeps what the CUDA graphs of other libraries use, for as long as they can be replayed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from stagec.runtime.cuda.interface import Driver

if TYPE_CHECKING:
    from stagec.runtime.cuda.allocator import Block


@dataclass
class Capture:
    """What one stream has recorded into one graph."""

    is_destroyed: Callable[[], bool]
    kept: list[object] = field(default_factory=list)
    #: Its runs share it, and no others, since a replay may come at any time.
    arena: Block | None = None


_captures: dict[tuple[Driver, int, int], Capture] = {}


def capture_on(driver: Driver, stream: int) -> Capture:
    key = driver, stream, driver.capture_number(stream)
    if key not in _captures:
        _captures[key] = Capture(driver.watch_capture(stream))
    return _captures[key]


def release_destroyed() -> None:
    """Lets go of all that only destroyed graphs have used."""
    for key, capture in list(_captures.items()):
        if capture.is_destroyed():
            _captures.pop(key, None)
