"""The calls of shared bodies that enclose the code being traced."""

from __future__ import annotations

import inspect
from typing import NamedTuple

from stagec.frontend.capture import Capture
from stagec.frontend.subgraphs import SharedFunction


class OpenSite(NamedTuple):
    """A call of `as_subgraph(function, prefix=prefix)` that has not returned yet."""

    function: object
    prefix: str


def open_sites(capture: Capture) -> list[OpenSite]:
    """The open sites of `capture`, outermost first, as the call stack shows them."""
    sites = []
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is SharedFunction.__call__.__code__:
            variables = frame.f_locals
            if variables["scope"].capture is capture:
                sites.append(OpenSite(variables["self"].__wrapped__, variables["site"].prefix))
        frame = frame.f_back
    return sites[::-1]
