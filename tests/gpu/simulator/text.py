"""Reads and writes the text of LLVM IR, as LLVM prints it."""

import itertools
import re

from tests.gpu.simulator.faults import SimulatorError

_SIZES = {"half": 2, "bfloat": 2, "float": 4, "double": 8}
_TYPE = re.compile(r"<[^>]*>|\[.*?\]+|\{.*?\}|ptr addrspace\(\d+\)|\w+")
_ATTRIBUTES = re.compile(
    r"^(?:(?:align \d+|noundef|nonnull|noalias|readonly|writeonly|\w+\([^)]*\)) )*"
)


def split(text):
    """The parts of `text` between those commas that no bracket encloses."""
    parts, depth, start = [], 0, 0
    for mark in re.finditer(r"[][(){}<>,]", text):
        if mark[0] != ",":
            depth += 1 if mark[0] in "[({<" else -1
        elif depth == 0:
            parts.append(text[start : mark.start()].strip())
            start = mark.end()
    return [*parts, text[start:].strip()] if text.strip() else []


def typed(operand):
    """The type and the value of an operand such as `ptr align 4 %x`."""
    kind = _TYPE.match(operand)[0]
    return kind, _ATTRIBUTES.sub("", operand[len(kind) :].strip())


def lanes_of(kind):
    """The length and the element of a vector type. A scalar's length is None."""
    vector = re.fullmatch(r"<(\d+) x (.+)>", kind)
    return (int(vector[1]), vector[2]) if vector else (None, kind)


def bytes_of(kind):
    lanes, element = lanes_of(kind)
    if element.startswith("ptr"):
        return 8 * (lanes or 1)
    if element in _SIZES:
        return _SIZES[element] * (lanes or 1)
    if re.fullmatch(r"i\d+", element):
        return -(-int(element[1:]) * (lanes or 1) // 8)
    raise SimulatorError(f"the simulator cannot access a value of type {kind}")


class Code:
    """Instructions in order. Calling it adds one that has a result, and returns the result."""

    def __init__(self):
        self.lines = []
        self._numbers = itertools.count()

    def __call__(self, instruction):
        name = f"%sim.{next(self._numbers)}"
        self.lines.append(f"  {name} = {instruction}")
        return name

    def do(self, instruction):
        self.lines.append(f"  {instruction}")

    def __str__(self):
        return "\n".join(self.lines)
