"""What a Python function can reach besides its arguments."""

from __future__ import annotations

import builtins
import dis
import gc
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

from stagec.frontend.tensor import Tensor
from stagec.ir.graph import Value

_ATTRIBUTE_USES = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR"}
_GLOBAL_READS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_OUTSIDE_EFFECTS = {"STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME", "LOAD_BUILD_CLASS"}
_CELL_WRITES = {"STORE_DEREF", "DELETE_DEREF"}

#: Stands for a variable that has no value.
UNSET = object()


class CodeFacts(NamedTuple):
    """The names that code reads, and whether it imports or assigns to outer variables."""

    globals: tuple[str, ...]
    attributes: tuple[str, ...]
    has_effects: bool
    #: Whether it uses an attribute such as `__dict__`, which leads anywhere.
    reads_internals: bool


@lru_cache(maxsize=1024)
def facts_of(code: CodeType) -> CodeFacts:
    """The facts of `code` and of the lambdas, comprehensions and functions inside it."""
    instructions = instructions_of(code)
    attributes = sorted({i.argval for i in instructions if i.opname in _ATTRIBUTE_USES})
    return CodeFacts(
        tuple(sorted({i.argval for i in instructions if i.opname in _GLOBAL_READS})),
        tuple(attributes),
        any(
            i.opname in _OUTSIDE_EFFECTS
            or (i.opname in _CELL_WRITES and i.argval in code.co_freevars)
            for i in instructions
        ),
        any(name.startswith("__") for name in attributes),
    )


def instructions_of(code: CodeType) -> list[dis.Instruction]:
    """Those of `code`, and of all code inside it."""
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*dis.get_instructions(code), *(i for inner in nested for i in instructions_of(inner))]


def variables_of(fn: FunctionType) -> list[object]:
    """The present values of a function's closure, globals, defaults and attributes."""
    values: list[object] = []
    for cell in fn.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:
            values.append(UNSET)
    for name in facts_of(fn.__code__).globals:
        values.append(fn.__globals__.get(name, getattr(builtins, name, UNSET)))
    keyword_defaults = tuple((fn.__kwdefaults__ or {}).items())
    return [*values, fn.__defaults__, keyword_defaults, tuple(vars(fn).items())]


def traced_values_behind(*roots: object) -> list[Value]:
    """The traced values that `roots` hold through variables, containers and attributes."""
    found: list[Value] = []
    seen: dict[int, object] = {}
    pending = list(roots)
    while pending:
        item = pending.pop()
        if isinstance(item, Tensor):
            if item._traced_value is not None:
                found.append(item._traced_value)
        elif id(item) not in seen and not isinstance(item, type | ModuleType):
            seen[id(item)] = item
            if isinstance(item, FunctionType):
                pending += variables_of(item)
            else:
                pending += gc.get_referents(item)
    return found
