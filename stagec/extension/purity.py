"""Tells code that depends on its arguments alone from code that may read the outside world."""

from __future__ import annotations

import functools
import itertools
import sys
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from stagec.frontend.tracing.references import instructions_of, variables_of

#: Packages whose functions depend on their arguments alone. pytest's serve an `assert`.
_PURE_PACKAGES = frozenset(
    """stagec numpy ml_dtypes __future__ _abc _collections _functools _operator _struct abc builtins
    cmath collections contextlib copy dataclasses enum fractions functools itertools math numbers
    operator re reprlib struct types typing warnings _pytest""".split()  # noqa: SIM905
)
#: What in those packages reads from outside all the same.
IMPURE = frozenset(
    """__import__ eval exec fromfile genfromtxt globals id input load load_weights loadtxt memmap
    open random""".split()  # noqa: SIM905
)


def reads_from_outside(fn: FunctionType) -> bool:
    """Whether `fn` imports what the walk cannot follow, or uses the likes of `np.load`."""
    imported, owners = _imports_and_impure_uses(fn.__code__)
    variables = dict(zip(fn.__code__.co_freevars, variables_of(fn), strict=False))
    values = [variables.get(name, fn.__globals__.get(name)) for name in owners]
    is_impure = any(type(value) is ModuleType for value in values) or bool(imported and owners)
    return is_impure or not all(map(is_pure, imported))


@functools.lru_cache(maxsize=1024)
def _imports_and_impure_uses(code: CodeType) -> tuple[list[str], list[str]]:
    """The modules that `code` imports, and the names of which it takes an impure attribute."""
    instructions = [i for i in instructions_of(code) if i.opname != "EXTENDED_ARG"]
    # The level of a relative import is loaded first, and then the names that it takes.
    imported = [
        "." * level.argval + use.argval
        for level, use in zip(instructions, instructions[2:], strict=False)
        if use.opname == "IMPORT_NAME"
    ]
    return imported, [
        owner.argval
        for owner, use in itertools.pairwise(instructions)
        if use.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM") and use.argval in IMPURE
    ]


def home_of(value: Any) -> str:
    """The module that exports a function or a class, if any. `__module__` alone may mislead."""
    home = "numpy" if isinstance(value, np.ufunc) else str(getattr(value, "__module__", ""))
    exported = getattr(sys.modules.get(home), str(getattr(value, "__name__", "")), None)
    return home if exported is value else ""


def is_pure(module: object) -> bool:
    """Whether the module of this name is trusted, so that its code need not be followed."""
    package, *inner = str(module).split(".")
    return package in _PURE_PACKAGES and "random" not in inner


def is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names
