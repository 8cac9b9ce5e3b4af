"""The names that a function's code uses, and how it uses them."""

from __future__ import annotations

import dis
import enum
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

_VARIABLE_LOADS = {
    *("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"),
    *("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"),
}
_VARIABLE_STORES = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF", "DELETE_DEREF"}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM", "DELETE_ATTR"}
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_PADDING = {"EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL"}
#: The builtins whose second argument is the name of an attribute.
_ACCESSORS = {"getattr", "hasattr", "setattr", "delattr"}
#: These reach attributes that no code names.
_REFLECTIVE = {
    *("__dict__", "__getattribute__", "asdict", "astuple", "attrgetter", "dir", "dumps"),
    *("getattr_static", "getmembers", "globals", "methodcaller", "vars"),
}
_WHOLE_TAKERS = ("count", "eq", "format", "index", "max", "min", "ne", "repr", "sorted", "str")
_ATTRIBUTE_FIELD = re.compile(r"\{\w*\.\w")

_Start: TypeAlias = tuple[int | None, int | None] | None


class Use(enum.IntEnum):
    """How much of a variable or an attribute can reach a function's result."""

    #: It is only assigned.
    STORE = 0
    #: It is only added to, as in `log.append(entry)`.
    APPEND = 1
    #: It is only updated, as in `calls += 1` or `calls[name] += 1`.
    UPDATE = 2
    READ = 3


class Item(NamedTuple):
    """A subscript that is written out, as in `config["rate"]`."""

    key: object


#: An outer variable, and the attributes and items that are taken of it, as in `("np", "random")`.
Chain: TypeAlias = "tuple[Any, ...]"


class CodeFacts(NamedTuple):
    """The facts of some code, and of the lambdas, comprehensions and functions inside it."""

    variables: Mapping[Chain, Use]
    #: The attributes of any object.
    attributes: Mapping[str, Use]
    #: The outer variables that it assigns.
    assigned: frozenset[str]
    #: The modules that it imports. A relative name begins with dots.
    imports: Sequence[str]
    is_reflective: bool
    #: Whether it may compare or format a whole object, which reads each field of a record.
    takes_wholes: bool
    #: Whether it may take the `type` of a value, for more than its name.
    asks_types: bool


@lru_cache(maxsize=1024)
def facts_of(code: CodeType) -> CodeFacts:
    steps = [i for c in _nested(code) for i in dis.get_instructions(c) if i.opname not in _PADDING]
    updated = _updated_starts(steps)
    variables: dict[Chain, Use] = {}
    attributes: dict[str, Use] = {}
    imports: list[str] = []
    is_reflective = asks_types = False
    for at, step in enumerate(steps):
        name = step.argval
        if step.opname in _ATTRIBUTE_LOADS:
            attributes[name] = max(_use_of(steps, at, updated), attributes.get(name, Use.STORE))
            is_reflective |= name in _REFLECTIVE
        elif step.opname == "STORE_ATTR":
            attributes.setdefault(name, Use.STORE)
        elif step.opname == "IMPORT_NAME":  # Its level is loaded first, and then what it takes.
            imports.append("." * steps[at - 2].argval + name)
        elif step.opname == "MATCH_CLASS":
            is_reflective = True
        elif step.opname == "LOAD_CONST" and isinstance(name, str):
            is_reflective |= _ATTRIBUTE_FIELD.search(name) is not None
        elif "DEREF" in step.opname and name not in code.co_freevars:
            continue
        elif step.opname in _VARIABLE_STORES:
            variables.setdefault((name,), Use.STORE)
        elif step.opname in _VARIABLE_LOADS:
            chain = _chain_at(steps, at)
            variables[chain] = max(_use_of(steps, at, updated), variables.get(chain, Use.STORE))
            if name in _ACCESSORS and (accessed := _accessed_name(steps, at)):
                attributes[accessed] = Use.READ
            else:
                is_reflective |= name in _REFLECTIVE or name in _ACCESSORS
            asks_types |= name == "type" and _may_take_number(steps, at)
    takes_wholes = any(map(_takes_whole, steps, steps[1:]))
    assigned = frozenset(step.argval for step in steps if step.opname in _VARIABLE_STORES)
    return CodeFacts(
        variables, attributes, assigned, imports, is_reflective, takes_wholes, asks_types
    )


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> frozenset[str]:
    """Every global and attribute that `code` names. It is quicker than `facts_of`, and coarser."""
    return frozenset(name for inner in _nested(code) for name in inner.co_names)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _chain_at(steps: Sequence[dis.Instruction], at: int) -> Chain:
    chain: list[Any] = [steps[at].argval]
    while (at := at + 1) + 1 < len(steps):
        step, following = steps[at], steps[at + 1]
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(step.argval)
        elif (
            step.opname in _CONSTANTS
            and _is_subscript(following)
            and type(step.argval) in (int, str)
        ):
            chain.append(Item(step.argval))
            at += 1
        else:
            break
    return tuple(chain)


def _is_subscript(step: dis.Instruction) -> bool:
    """From Python 3.14 on, a subscript is a binary operator like the others."""
    return step.opname == "BINARY_SUBSCR" or (step.opname == "BINARY_OP" and step.argrepr == "[]")


def _end_of_chain(steps: Sequence[dis.Instruction], at: int) -> int:
    """The position after the attributes that are taken of what is loaded `at`."""
    end = at + 1
    while end < len(steps) and steps[end].opname in ("LOAD_ATTR", "LOAD_METHOD"):
        end += 1
    return end


def _updated_starts(steps: Sequence[dis.Instruction]) -> set[_Start]:
    """Where the targets of augmented assignments begin, which is where the statements do.

    A target's text is less than its statement's, unless the code was generated.
    """
    updates = {
        _start(step): step.positions
        for step in steps
        if step.opname == "BINARY_OP" and step.argrepr.endswith("=")
    }
    stores = (step for step in steps if step.opname.startswith("STORE_"))
    return {_start(s) for s in stores if updates.get(_start(s), s.positions) != s.positions}


def _start(step: dis.Instruction) -> _Start:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def _use_of(steps: Sequence[dis.Instruction], at: int, updated: set[_Start]) -> Use:
    """What becomes of the value that is loaded `at`."""
    if _end_of_chain(steps, at) > at + 1:
        return Use.APPEND if steps[at + 1].argval in ("append", "add", "extend") else Use.READ
    return Use.UPDATE if _start(steps[at]) in updated else Use.READ


def _takes_whole(before: dis.Instruction, step: dis.Instruction) -> bool:
    if step.opname == "COMPARE_OP":
        return before.opname not in _CONSTANTS
    is_named = (
        step.opname.startswith("LOAD_")
        and type(step.argval) is str
        and step.argval in _WHOLE_TAKERS
    )
    is_template = step.opname == "LOAD_CONST" and re.search("%[rs]", str(step.argval)) is not None
    return is_named or is_template or step.opname.startswith(("CONTAINS_OP", "FORMAT_"))


def _accessed_name(steps: Sequence[dis.Instruction], at: int) -> str | None:
    """The name in a call such as `getattr(self.config, "bias", None)`, if it is written out."""
    end = _end_of_chain(steps, at + 1)
    if end + 1 >= len(steps) or steps[at + 1].opname.count("LOAD") != 1:
        return None
    name, following = steps[end], steps[end + 1]
    is_whole = following.opname == "CALL" or (
        following.opname.startswith("LOAD_")
        and following.opname not in _ATTRIBUTE_LOADS
        and steps[end + 2].opname == "CALL"
    )
    is_text = name.opname == "LOAD_CONST" and isinstance(name.argval, str)
    return name.argval if is_text and is_whole else None


def _may_take_number(steps: Sequence[dis.Instruction], at: int) -> bool:
    """Whether the `type` that is loaded `at` may decide by a number's, and not just name it."""
    call = steps[_end_of_chain(steps, at + 1) :][:2]
    if len(call) < 2 or call[0].opname != "CALL":
        return True
    is_of_self = steps[at + 1].argval == "self" and steps[at + 2] is call[0]
    is_shown = call[1].opname.startswith(("FORMAT_", "CONVERT_VALUE"))
    return not (is_of_self or is_shown or call[1].argval in ("__name__", "__qualname__"))
