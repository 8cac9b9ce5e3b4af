"""Joins object files into one: a program's parts for an artifact, or all of a C library.

They are 64-bit, little-endian ELF. The fields of its records are named as in its standard.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

_HEADER = struct.Struct("<40sQ12sHH")  # ..., shoff, ..., shnum, shstrndx
_SECTION, _SYMBOL = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBBHQQ")
_RELOCATION = np.dtype([("offset", "<u8"), ("type", "<u4"), ("symbol", "<u4"), ("addend", "<i8")])
_SYMTAB, _STRTAB, _RELA, _NOBITS = 2, 3, 4, 8
_UNDEFINED = 0
_IN_MEMORY, _EXECUTABLE = 0x2, 0x4
#: The bits of a symbol's `info` that hold its type. With the others at zero, it is local.
_TYPE_BITS = 0xF
#: The numbers of the two tables in a joined file. All other sections follow them.
_STRINGS, _SYMBOLS = 1, 2


class _Section(NamedTuple):
    name: int = 0
    type: int = 0
    flags: int = 0
    addr: int = 0
    offset: int = 0
    size: int = 0
    link: int = 0
    info: int = 0
    addralign: int = 1
    entsize: int = 0


class _Symbol(NamedTuple):
    name: int = 0
    info: int = 0
    other: int = 0
    shndx: int = 0
    value: int = 0
    size: int = 0


class _Part:
    """An object file from LLVM, renumbered to follow `sections` and `strings` bytes of names."""

    def __init__(self, file: bytes, sections: int, strings: int) -> None:
        _, start, _, count, names = _HEADER.unpack_from(file)
        listed = map(_Section._make, _SECTION.iter_unpack(file[start:][: count * _SECTION.size]))
        found = [(section, _contents(file, section)) for section in listed]
        kept = [i for i, (each, _) in enumerate(found) if each.type not in (0, _SYMTAB, _STRTAB)]
        #: The new number of each section.
        self.numbers = {old: new for new, old in enumerate(kept, start=sections)}
        self.sections = [
            (section._replace(name=section.name + strings), data)
            for section, data in map(found.__getitem__, kept)
        ]
        self.strings = found[names][1]
        table, data = next(each for each in found if each[0].type == _SYMTAB)
        symbols = [
            symbol._replace(
                name=symbol.name and symbol.name + strings,
                shndx=self.numbers.get(symbol.shndx, symbol.shndx),
            )
            for symbol in map(_Symbol._make, _SYMBOL.iter_unpack(data))
        ]
        self.locals = symbols[1 : table.info]
        self.globals = {
            self.strings[symbol.name - strings :].partition(b"\0")[0]: symbol
            for symbol in symbols[table.info :]
        }


def _contents(file: bytes, section: _Section) -> bytes:
    if section.type == _NOBITS:
        return bytes(section.size)
    return file[section.offset : section.offset + section.size]


def join(files: Sequence[bytes], exports: Mapping[str, str] | None = None) -> bytes:
    """One relocatable file with the sections of all, in which they share their global symbols.

    With `exports` it is a file for the system's linker. That sees only those of the definitions,
    under the names that they map to.
    """
    parts: list[_Part] = []
    strings, count = b"\0.strtab\0.symtab\0", _SYMBOLS + 1
    for file in files:
        parts.append(part := _Part(file, count, len(strings)))
        strings, count = strings + part.strings, count + len(part.sections)
    shared: dict[bytes, _Symbol] = {}
    for name, symbol in (entry for part in parts for entry in part.globals.items()):
        if name not in shared or symbol.shndx != _UNDEFINED:
            shared[name] = symbol
    symbols = [_Symbol(), *(symbol for part in parts for symbol in part.locals)]
    positions: dict[bytes, int] = {}
    if exports is not None:
        for name, symbol in list(shared.items()):
            if public := exports.get(name.decode()):
                shared[name] = symbol._replace(name=len(strings))
                strings += public.encode() + b"\0"
            elif symbol.shndx != _UNDEFINED:
                positions[name] = len(symbols)
                symbols.append(shared.pop(name)._replace(info=symbol.info & _TYPE_BITS, other=0))
    positions |= {name: position for position, name in enumerate(shared, start=len(symbols))}
    table = _Section(strings.index(b".symtab"), _SYMTAB, link=_STRINGS, info=len(symbols))
    table = table._replace(addralign=8, entsize=_SYMBOL.size)
    sections = [
        (_Section(strings.index(b".strtab"), _STRTAB), strings),
        (table, b"".join(_SYMBOL.pack(*symbol) for symbol in [*symbols, *shared.values()])),
    ]
    first = 1
    for part in parts:
        own = range(first, first := first + len(part.locals))
        renumbered = np.array([0, *own, *(positions[name] for name in part.globals)])
        for section, data in part.sections:
            if section.type == _RELA:
                relocations = np.frombuffer(data, _RELOCATION).copy()
                relocations["symbol"] = renumbered[relocations["symbol"]]
                section = section._replace(link=_SYMBOLS, info=part.numbers[section.info])
                data = relocations.tobytes()
            sections.append((section, data))
    if exports is not None:
        _number_code_sections(sections)
    return _write(files[0], sections, has_addresses=exports is None)


def _number_code_sections(sections: list[tuple[_Section, bytes]]) -> None:
    """Tools such as objdump mix up the code in sections of one name. The strings come first."""
    for number, (section, data) in enumerate(sections):
        if section.flags & _EXECUTABLE:
            table, strings = sections[0]
            sections[number] = section._replace(name=len(strings)), data
            sections[0] = table, strings + b".text.%d\0" % number


def _write(model: bytes, sections: Sequence[tuple[_Section, bytes]], has_addresses: bool) -> bytes:
    """A file of these sections, for the same processor as `model`."""
    file, table = bytearray(_HEADER.size), [_Section(addralign=0)]
    for section, data in sections:
        file += bytes(-len(file) % (section.addralign or 1))
        # LLVM's linker tells sections of one name apart by their addresses.
        address = len(file) if has_addresses and section.flags & _IN_MEMORY else 0
        table.append(section._replace(addr=address, offset=len(file), size=len(data)))
        file += data
    file += bytes(-len(file) % 8)
    identity, _, sizes, _, _ = _HEADER.unpack_from(model)
    _HEADER.pack_into(file, 0, identity, len(file), sizes, len(table), _STRINGS)
    return bytes(file) + b"".join(_SECTION.pack(*section) for section in table)
