"""What a walk knows of libraries, whose code it does not follow in full.

This tells a user's code from a library's, and lists the library functions that read files, clocks
or hidden settings.
"""

from __future__ import annotations

import enum
import os
import re
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any

_STANDARD_FOLDER = os.path.dirname(enum.__file__)
#: The flag of a class whose members cannot be set, as those of most classes written in C.
_IMMUTABLE_TYPE = 1 << 8
#: Packages whose functions depend on their arguments alone. pytest makes each `assert` call it.
_PURE_PACKAGES = frozenset(
    """stagec numpy ml_dtypes __future__ _abc _bisect _collections _contextvars _functools _heapq
    _operator _struct abc bisect builtins cmath collections contextlib copy dataclasses enum
    fractions functools heapq itertools math numbers operator re reprlib statistics string struct
    types typing warnings _warnings _pytest""".split()  # noqa: SIM905
)
#: Modules of which every function reads the world outside the process's Python objects.
_OUTSIDE_MODULES = frozenset(
    """_socket _sqlite3 genericpath glob http secrets select socket sqlite3 subprocess tempfile time
    urllib uuid bz2 dbm gzip lzma shelve shutil tarfile zipfile""".split()  # noqa: SIM905
)
#: What libraries call the functions that read a file, a clock or a hidden source of randomness.
_OUTSIDE_NAMES = re.compile(
    r"""input|(im)?read(_\w+|lines?|into)?|load(_\w+|txt|mat)?|open|memmap
    |from_?(file|pretrained)|genfromtxt|exists|is_(file|dir)|l?stat|(list|iter|scan)dir|r?glob
    |access|getvalue|times|getcwd|getpid|get_ident|current_thread|(utc)?now|today|urandom|rand(n|int|perm)?(_like)?
    |bernoulli|multinomial|normal_?|uniform_?|rvs""",
    re.VERBOSE,
)
#: By package, the settings that any of its functions may read.
_IMPLICIT = {"torch": ("get_default_dtype",), "decimal": ("getcontext",)}
#: By package, the settings that count for code which asks for them.
_EXPLICIT = {
    "numpy": ("get_printoptions", "geterr"),
    "stagec": ("get_cpu_level", "get_num_threads"),
    "torch": ("get_default_device", "get_num_threads", "is_grad_enabled"),
}


class Origin(enum.Enum):
    """Whose code something is, which decides how far it is followed."""

    #: All that it reaches is followed.
    USER = enum.auto()
    #: An installed package. Its functions and plain settings are followed, and not its objects.
    INSTALLED = enum.auto()
    #: Python's own library, NumPy or stagec. Only what it is given is followed.
    TRUSTED = enum.auto()


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def origin_of(namespace: Mapping[str, Any]) -> Origin:
    """The origin of the module with these globals. One that uses stagec is a user's."""
    return _origin(str(namespace.get("__name__")), str(namespace.get("__file__")))


def origin_of_class(cls: type) -> Origin:
    """A class is a user's too if its module lacks it, as after `exec` or `make_dataclass`."""
    members = getattr(sys.modules.get(str(cls.__module__)), "__dict__", {})
    origin = _origin(str(cls.__module__), str(members.get("__file__")))
    outermost_name = cls.__qualname__.partition(".")[0]
    is_found = outermost_name in members or cls.__flags__ & _IMMUTABLE_TYPE
    return origin if is_found or origin is Origin.INSTALLED else Origin.USER


@lru_cache(maxsize=4096)
def _origin(module: str, file: str) -> Origin:
    package = package_of(module)
    if package in ("stagec", "numpy", "ml_dtypes", "_pytest"):
        return Origin.TRUSTED
    if "site-packages" in file or "dist-packages" in file:
        return Origin.USER if _uses_stagec(package, len(sys.modules)) else Origin.INSTALLED
    # A user's file may be named like a module of the standard library, such as `code.py`.
    is_builtin = file == "None" or file.startswith(_STANDARD_FOLDER)
    return Origin.TRUSTED if is_builtin and package in sys.stdlib_module_names else Origin.USER


@lru_cache(maxsize=256)
def _uses_stagec(package: str, loaded: int) -> bool:
    """Whether an installed package has imported something of ours.

    `loaded` is the number of modules so far. It is there to renew the cached answer.
    """
    modules = [module for name, module in list(sys.modules.items()) if package_of(name) == package]
    homes = (
        value.__name__ if type(value) is ModuleType else value.__module__
        for module in modules
        for value in list(getattr(module, "__dict__", {}).values())
        if type(value) in (ModuleType, FunctionType, type)
    )
    return any(package_of(home) == "stagec" for home in homes)


def origin_of_export(value: Any) -> Origin | None:
    """The origin of a callable's module, if that has the callable under its own name."""
    home = sys.modules.get(str(getattr(value, "__module__", "numpy")))  # A ufunc may name none.
    members = getattr(home, "__dict__", {})
    return origin_of(members) if members.get(str(getattr(value, "__name__", ""))) is value else None


@lru_cache(maxsize=4096)
def is_pure(module: str, name: str = "") -> bool:
    """Whether a library's module, or its function of this name, depends on arguments alone."""
    is_listed = package_of(module) in _PURE_PACKAGES and "random" not in module.split(".")
    return is_listed and not reads_outside(module, name)


@lru_cache(maxsize=4096)
def reads_outside(module: str, qualified_name: str) -> bool:
    """Whether a library's function reads what no guard can watch."""
    name = qualified_name.rpartition(".")[2]
    if package_of(module) in _OUTSIDE_MODULES:
        return name not in ("sleep", "")
    if package_of(module) in ("random", "_random") or module.startswith("numpy.random"):
        return False  # The position of a generator is watched.
    if package_of(module) == "stagec":
        return qualified_name in ("load", "load_weights")
    runs_text = module == "builtins" and name in ("__import__", "eval", "exec")
    return runs_text or _OUTSIDE_NAMES.fullmatch(name) is not None


def settings_behind(module: str, name: str) -> dict[str, Callable[[], str]]:
    """The settings that a library's function depends on: by path, a function that spells each."""
    package = package_of(module)
    names = list(_IMPLICIT.get(package, ()))
    if name in _EXPLICIT.get(package, ()):
        names.append(name)
    members = vars(sys.modules[package]) if names else {}
    return {f"{package}.{each}()": _spelling(members[each]) for each in names if each in members}


def _spelling(getter: Callable[[], Any]) -> Callable[[], str]:
    """The text of a setting. It omits the flags of a decimal context, which computing sets."""
    return lambda: repr(getter()).partition(", flags=")[0]


def torch_rng_state() -> bytes:
    """How far PyTorch's generator has got, from which functions such as `dropout` draw."""
    return bytes(sys.modules["torch"].get_rng_state().numpy())
