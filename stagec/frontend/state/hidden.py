"""What libraries keep out of a walk's sight, and tell when they are asked."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from stagec.frontend.state.libraries import package_of

#: By package, the settings that any of its functions may read.
_IMPLICIT = {"torch": ("get_default_dtype",), "decimal": ("getcontext",)}
#: By package, the settings that count for code which asks for them.
_EXPLICIT = {
    "numpy": ("get_printoptions", "geterr"),
    "stagec": ("get_cpu_level", "get_num_threads"),
    "torch": ("get_default_device", "get_num_threads", "is_grad_enabled"),
}


def settings_behind(module: str, name: str) -> dict[str, Callable[[], str]]:
    """The settings that a library's function depends on: by path, a function that spells each."""
    package = package_of(module)
    names = [*_IMPLICIT.get(package, ()), *{name}.intersection(_EXPLICIT.get(package, ()))]
    members = vars(sys.modules[package]) if names else {}
    return {f"{package}.{each}()": _spelling(members[each]) for each in names if each in members}


def _spelling(getter: Callable[[], Any]) -> Callable[[], str]:
    """A decimal context ends with flags, which each computation may set."""
    return lambda: repr(getter()).partition(", flags=")[0]


def torch_position() -> bytes:
    """How far PyTorch's generator has got, from which functions such as `dropout` draw."""
    return bytes(sys.modules["torch"].get_rng_state().numpy())
