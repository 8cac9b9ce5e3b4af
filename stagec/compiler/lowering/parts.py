"""Cuts LLVM IR into parts that threads can compile at once."""

from __future__ import annotations

import re
from typing import NamedTuple

#: LLVM takes about ten times as long for this much IR as it does to get ready for a part.
_PART_LENGTH = 48_000
_MOST_PARTS = 32
_FUNCTION = re.compile(r"^define (internal )?(.*) \{\n", re.MULTILINE)
_END = "\n}\n"


class _Function(NamedTuple):
    """A function's text in the part that has it, and in any other."""

    definition: str
    declaration: str


def split(llvm_ir: str) -> list[str]:
    """Modules that define each function once, the longest first. They depend on the text alone.

    Each has all that is no function, so the IR must have no global that is ever written.
    """
    functions, rest, position = [], [], 0
    while header := _FUNCTION.search(llvm_ir, position):
        rest.append(llvm_ir[position : header.start()])
        position = llvm_ir.index(_END, header.end()) + len(_END)
        signature = f"{'hidden ' if header[1] else ''}{header[2]}"
        definition = f"define {signature} {{\n{llvm_ir[header.end() : position]}"
        functions.append(_Function(definition, f"declare {signature}\n"))
    count = min(len(llvm_ir) // _PART_LENGTH, len(functions), _MOST_PARTS)
    if count <= 1:
        return [llvm_ir]
    owners, lengths = {}, [0] * count
    for function in sorted(functions, key=lambda each: -len(each.definition)):
        owners[function] = part = lengths.index(min(lengths))
        lengths[part] += len(function.definition)
    shared = "".join([*rest, llvm_ir[position:]])
    return [
        shared + "".join(f.definition if owners[f] == part else f.declaration for f in functions)
        for part in sorted(range(count), key=lambda part: -lengths[part])
    ]
