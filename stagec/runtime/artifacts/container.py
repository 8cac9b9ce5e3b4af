"""The envelope of a file: a version, a checksum, a JSON header and sections of bytes."""

from __future__ import annotations

import hashlib
import json
import struct
from typing import Any, NamedTuple

from stagec.errors import ArtifactError
from stagec.runtime.arrays.memory import aligned
from stagec.runtime.records import Count, Reader

MAGIC = b"\x89STAGEC\n"
#: The newest version. It rises with each change that a reader must know of: to the fields, to
#: the entry's or to the thread pool's interface.
FORMAT_VERSION = 4
_FIRST_RELEASED_VERSION = 2

#: The magic, the version, the header's length, the file's length, and the SHA-256 of the rest.
_PREAMBLE = struct.Struct("<8sQQQ32s")


class Contents(NamedTuple):
    """What a file holds: JSON data, and named runs of bytes."""

    header: dict[str, Any]
    sections: dict[str, memoryview]

    def section(self, name: str) -> memoryview:
        if name not in self.sections:
            raise ArtifactError(f"the section {name!r} is missing")
        return self.sections[name]


def pack(contents: Contents) -> list[bytes | memoryview]:
    """The bytes of the file, in pieces, so that no section is copied."""
    places, end = {}, 0
    body: list[bytes | memoryview] = []
    for name, data in contents.sections.items():
        places[name] = [aligned(end), data.nbytes]
        body += [bytes(aligned(end) - end), data]
        end = aligned(end) + data.nbytes
    text = json.dumps({**contents.header, "sections": places}, separators=(",", ":")).encode()
    header = text.ljust(aligned(len(text)))
    checksum = hashlib.sha256(header)
    for piece in body:
        checksum.update(piece)
    length = _PREAMBLE.size + len(header) + end
    preamble = _PREAMBLE.pack(MAGIC, FORMAT_VERSION, len(header), length, checksum.digest())
    return [preamble, header, *body]


def unpack(data: memoryview) -> Contents:
    """The inverse of `pack`. The sections are views of `data`."""
    header_end = _PREAMBLE.size + _checked_header_length(data)
    try:
        header = json.loads(bytes(data[_PREAMBLE.size : header_end]))
    except (ValueError, RecursionError) as error:
        raise ArtifactError(f"the header is not JSON: {error}") from None
    if not isinstance(header, dict):
        raise ArtifactError("the header is not a JSON object")
    body, sections = data[header_end:], {}
    places = Reader().read(header.pop("sections", None), dict[str, tuple[Count, Count]])
    for name, (start, length) in places.items():
        if start + length > len(body) or start != aligned(start):
            raise ArtifactError(f"the section {name!r} cannot lie at {[start, length]}")
        sections[name] = body[start : start + length]
    return Contents(header, sections)


def check_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ArtifactError(
            f"it has format version {version}, and this stagec reads up to version "
            f"{FORMAT_VERSION}; load it with the stagec that wrote it, or a newer one"
        )
    if version < _FIRST_RELEASED_VERSION:
        raise ArtifactError(
            f"it has format version {version}, which no release of stagec reads or writes; "
            "compile the program and export it again"
        )


def _checked_header_length(data: memoryview) -> int:
    """Checks that the file is a whole artifact, and gives the length of its header."""
    if not MAGIC.startswith(bytes(data[: len(MAGIC)])):
        raise ArtifactError("it is not a stagec artifact")
    if len(data) < _PREAMBLE.size:
        raise ArtifactError(f"it is truncated: it has only {len(data)} bytes")
    _, version, header_length, length, checksum = _PREAMBLE.unpack_from(data)
    check_version(version)
    if len(data) != length:
        fault = "truncated" if len(data) < length else "damaged"
        raise ArtifactError(f"it is {fault}: it has {len(data)} bytes, and should have {length}")
    if hashlib.sha256(data[_PREAMBLE.size :]).digest() != checksum:
        raise ArtifactError("it is damaged: its checksum does not match")
    if header_length != aligned(header_length):
        raise ArtifactError(f"the header cannot have {header_length} bytes")
    return int(header_length)
