"""The envelope of a file: a version, a checksum, a JSON header and sections of bytes."""

from __future__ import annotations

import hashlib
import json
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

from stagec.errors import ArtifactError
from stagec.runtime.artifacts.codecs import COUNT, Dictionary, Listed, Malformed
from stagec.runtime.program import aligned

MAGIC = b"\x89STAGEC\n"
#: Rises with each change to the fields, to `program.Context` or to the thread pool's interface.
FORMAT_VERSION = 2

#: The magic, the version, the header's length, the file's length, and the SHA-256 of the rest.
_PREAMBLE = struct.Struct("<8sQQQ32s")
_PLACES = Dictionary(Listed(COUNT))


class Contents(NamedTuple):
    """What a file holds: JSON data, and named runs of bytes."""

    header: Mapping[str, Any]
    sections: Mapping[str, memoryview]

    def section(self, name: str) -> memoryview:
        if name not in self.sections:
            raise Malformed(f"the section {name!r} is missing")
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
    header_end = _PREAMBLE.size + _check_envelope(data)
    try:
        header = json.loads(bytes(data[_PREAMBLE.size : header_end]))
    except (ValueError, RecursionError) as error:
        raise Malformed(f"the header is not JSON: {error}") from None
    if not isinstance(header, dict):
        raise Malformed("the header is not a JSON object")
    body, sections = data[header_end:], {}
    for name, place in _PLACES.read(header.pop("sections", None)).items():
        if len(place) != 2 or sum(place) > len(body) or place[0] != aligned(place[0]):
            raise Malformed(f"the section {name!r} cannot lie at {list(place)}")
        sections[name] = body[place[0] : sum(place)]
    return Contents(header, sections)


def check_version(version: int) -> None:
    if not 1 <= version <= FORMAT_VERSION:
        raise ArtifactError(
            f"it has format version {version}, and this stagec reads up to version "
            f"{FORMAT_VERSION}; load it with the stagec that wrote it, or a newer one"
        )


def _check_envelope(data: memoryview) -> int:
    """Gives the length of the header, if the file is whole."""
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
        raise Malformed(f"the header cannot have {header_length} bytes")
    return int(header_length)
