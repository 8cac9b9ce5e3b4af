"""Finds the outer variables and the attributes that a function names, and how it uses them.

This reads instructions through `dis`, as a function's source may not be at hand. Where a pattern
is not recognized, the name counts as read in full, which is the safe side.
"""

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
_RECORD_READERS = ("count", "eq", "format", "index", "max", "min", "ne", "repr", "sorted", "str")
_ATTRIBUTE_FIELD = re.compile(r"\{\w*\.\w")

_Position: TypeAlias = tuple[int | None, int | None] | None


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
    reads_records: bool
    #: Whether it may take the `type` of a value, for more than its name.
    calls_type: bool


@lru_cache(maxsize=1024)
def facts_of(code: CodeType) -> CodeFacts:
    every = (each for inner in _nested(code) for each in dis.get_instructions(inner))
    instrs = [each for each in every if each.opname not in _PADDING]
    updated = _update_positions(instrs)
    variables: dict[Chain, Use] = {}
    attributes: dict[str, Use] = {}
    imports: list[str] = []
    is_reflective = calls_type = False
    for at, instr in enumerate(instrs):
        name = instr.argval
        if instr.opname in _ATTRIBUTE_LOADS:
            attributes[name] = max(_use_of(instrs, at, updated), attributes.get(name, Use.STORE))
            is_reflective |= name in _REFLECTIVE
        elif instr.opname == "STORE_ATTR":
            attributes.setdefault(name, Use.STORE)
        elif instr.opname == "IMPORT_NAME":  # Its level is loaded first, and then what it takes.
            imports.append("." * instrs[at - 2].argval + name)
        elif instr.opname == "MATCH_CLASS":
            is_reflective = True
        elif instr.opname == "LOAD_CONST" and isinstance(name, str):
            is_reflective |= _ATTRIBUTE_FIELD.search(name) is not None
        elif "DEREF" in instr.opname and name not in code.co_freevars:
            continue  # A local variable, which an inner function shares.
        elif instr.opname in _VARIABLE_STORES:
            variables.setdefault((name,), Use.STORE)
        elif instr.opname in _VARIABLE_LOADS:
            chain = _chain_at(instrs, at)
            variables[chain] = max(_use_of(instrs, at, updated), variables.get(chain, Use.STORE))
            if name in _ACCESSORS and (accessed := _accessed_name(instrs, at)):
                attributes[accessed] = Use.READ
            else:
                is_reflective |= name in _REFLECTIVE or name in _ACCESSORS
            calls_type |= name == "type" and _may_take_number(instrs, at)
    reads_records = any(map(_may_read_record, instrs, instrs[1:]))
    assigned = frozenset(instr.argval for instr in instrs if instr.opname in _VARIABLE_STORES)
    return CodeFacts(
        variables, attributes, assigned, imports, is_reflective, reads_records, calls_type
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


def _chain_at(instrs: Sequence[dis.Instruction], at: int) -> Chain:
    """The variable that is loaded `at`, and the attributes and constant items taken of it."""
    chain, at = [instrs[at].argval], at + 1
    while at + 1 < len(instrs):
        instr = instrs[at]
        is_key = instr.opname in _CONSTANTS and type(instr.argval) in (int, str)
        if instr.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(instr.argval)
            at += 1
        elif is_key and _is_subscript(instrs[at + 1]):
            chain.append(Item(instr.argval))
            at += 2
        else:
            break
    return tuple(chain)


def _is_subscript(instr: dis.Instruction) -> bool:
    """From Python 3.14 on, a subscript is a binary operator like the others."""
    is_operator = instr.opname == "BINARY_OP" and instr.argrepr == "[]"
    return is_operator or instr.opname == "BINARY_SUBSCR"


def _end_of_chain(instrs: Sequence[dis.Instruction], at: int) -> int:
    """The position after the attributes that are taken of what is loaded `at`."""
    end = at + 1
    while end < len(instrs) and instrs[end].opname in ("LOAD_ATTR", "LOAD_METHOD"):
        end += 1
    return end


def _update_positions(instrs: Sequence[dis.Instruction]) -> set[_Position]:
    """Where in the source the target of each statement such as `x.calls += 1` begins.

    The operator spans the whole statement, and the store spans only the target, so the two begin
    at one place. In generated code they span the same, and then no update is recognized.
    """
    spans = {
        _position(instr): instr.positions
        for instr in instrs
        if instr.opname == "BINARY_OP" and instr.argrepr.endswith("=")
    }
    stores = ((_position(x), x.positions) for x in instrs if x.opname.startswith("STORE_"))
    return {start for start, span in stores if start in spans and span != spans[start]}


def _position(instr: dis.Instruction) -> _Position:
    return instr.positions and (instr.positions.lineno, instr.positions.col_offset)


def _use_of(instrs: Sequence[dis.Instruction], at: int, updated: set[_Position]) -> Use:
    """What becomes of the value that is loaded `at`."""
    if _end_of_chain(instrs, at) > at + 1:
        return Use.APPEND if instrs[at + 1].argval in ("append", "add", "extend") else Use.READ
    return Use.UPDATE if _position(instrs[at]) in updated else Use.READ


def _may_read_record(before: dis.Instruction, instr: dis.Instruction) -> bool:
    """Whether `instr` may compare or format an object, as `==`, `in`, `repr` and f-strings do."""
    if instr.opname == "COMPARE_OP":
        return before.opname not in _CONSTANTS
    name = instr.argval if instr.opname.startswith("LOAD_") else None
    is_named = type(name) is str and name in _RECORD_READERS
    is_template = instr.opname == "LOAD_CONST" and re.search("%[rs]", str(instr.argval)) is not None
    return is_named or is_template or instr.opname.startswith(("CONTAINS_OP", "FORMAT_"))


def _accessed_name(instrs: Sequence[dis.Instruction], at: int) -> str | None:
    """The name in a call such as `getattr(self.config, "bias", None)`, if it is written out."""
    end = _end_of_chain(instrs, at + 1)
    if end + 1 >= len(instrs) or instrs[at + 1].opname.count("LOAD") != 1:
        return None
    name, following = instrs[end], instrs[end + 1]
    is_last = following.opname == "CALL"
    loads_third = following.opname.startswith("LOAD_") and following.opname not in _ATTRIBUTE_LOADS
    is_whole_argument = is_last or (loads_third and instrs[end + 2].opname == "CALL")
    is_text = name.opname == "LOAD_CONST" and isinstance(name.argval, str)
    return name.argval if is_text and is_whole_argument else None


def _may_take_number(instrs: Sequence[dis.Instruction], at: int) -> bool:
    """Whether the `type` that is loaded `at` may decide something by the type of a number.

    It does not in `type(self)`, `type(x).__name__` or `f"{type(x)}"`.
    """
    end = _end_of_chain(instrs, at + 1)
    if end + 1 >= len(instrs) or instrs[end].opname != "CALL":
        return True
    is_of_self = instrs[at + 1].argval == "self" and end == at + 2
    reader = instrs[end + 1]
    is_shown = reader.opname.startswith(("FORMAT_", "CONVERT_VALUE"))
    return not (is_of_self or is_shown or reader.argval in ("__name__", "__qualname__"))
