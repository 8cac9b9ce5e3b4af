"""The weights file of a C library: its header, and the code that maps and checks it.

The object holds the header and the checksums that it expects, so it accepts only its own file.
Sessions that open one file share one mapping.
"""

from __future__ import annotations

import enum
import hashlib
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from stagec.compiler.codegen.builder.pointers import CACHE_LINE, PointerTo, Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.c.blocks import MADV_HUGEPAGE, MAP_FAILED
from stagec.compiler.codegen.c.builder import WORDS, CBuilder, is_set
from stagec.compiler.codegen.c.checksum import CHECKSUM
from stagec.ir.dtypes import DType

#: Each chunk of the weights has a checksum of its own, so that threads can share the work.
CHUNK_BYTES = 2 << 20
_MAGIC = b"\x89STAGEW\n"
#: The mark, the file's length, and digests of the program and of the checksums.
_HEADER = struct.Struct(f"<8sQ8s8s{CACHE_LINE - 32}x")
#: The words of the header that hold those digests.
_PROGRAM, _CONTENTS = 2, 3

# Linux has these numbers, and these words of `struct stat`, on both x86-64 and AArch64.
_O_NONBLOCK, _O_CLOEXEC, _PROT_READ, _MAP_SHARED = 0x800, 0x80000, 1, 1
_ST_DEV, _ST_INO, _ST_SIZE, _ST_CTIME, _STAT_WORDS = 0, 1, 6, 13, 18
_F_DUPFD_CLOEXEC, _MUTEX_WORDS = 1030, 8

_THE_FILE = "the weights file '%.1024s'"
_UNREADABLE = f"{_THE_FILE} cannot be read: %m"


class WeightsFile(NamedTuple):
    """What the code knows about its file, in which the packed weights follow the header."""

    #: The bytes of the weights, with zeros that fill the checksum's last stripe.
    nbytes: int
    checksums: Sequence[int]
    #: Where each entry of the program's table of weights begins in them.
    table: Sequence[int]
    #: Tells this program from others.
    program: bytes

    @property
    def length(self) -> int:
        return _HEADER.size + self.nbytes

    @property
    def header(self) -> bytes:
        contents = struct.pack(f"<{len(self.checksums)}q", *self.checksums)
        digests = (hashlib.sha256(data).digest() for data in (self.program, contents))
        return _HEADER.pack(_MAGIC, self.length, *digests)


class Mapping(enum.IntEnum):
    """The words that describe a mapped file. The table of weights is the last."""

    NEXT = 0
    SESSIONS = 1
    DEVICE = 2
    INODE = 3
    DESCRIPTOR = 4
    PATH = 5
    START = 6
    #: When the file was last changed, as of its last check.
    CHECKED = 7
    TABLE = 8


def acquire(file: WeightsFile, b: CBuilder, path: Ptr) -> Ptr:
    """The mapping of the file at `path`, with one more session. It is not checked yet."""
    descriptor = b.call_c("open", path, _O_NONBLOCK | _O_CLOEXEC)
    b.require(descriptor >= 0, f"{_THE_FILE} cannot be opened: %m", path)
    found = b.stack(DType.int64, 1)
    found.store(0)
    with b.attempt():
        status = _status_of(b, descriptor, path)
        _check_header(file, b, descriptor, path, status[_ST_SIZE])
        b.call_c("pthread_mutex_lock", _mutex(b))

        def is_another(mapping: Ptr) -> Val:
            device, inode = mapping[Mapping.DEVICE], mapping[Mapping.INODE]
            return device.ne(status[_ST_DEV]) | inode.ne(status[_ST_INO])

        link = _link_to_first(b, is_another)
        with b.when(link.load().eq(0)):
            link.store(b.invoke("map_file", partial(_map, file), descriptor, path, status))
        with b.when(is_set(mapping := link.load_pointer(DType.int64))):
            mapping[Mapping.SESSIONS] += 1
        found.store_pointer(mapping)
        b.call_c("pthread_mutex_unlock", _mutex(b))
    b.call_c("close", descriptor)
    return found.load_pointer(DType.int64)


def release(file: WeightsFile, b: CBuilder, mapping: Ptr) -> None:
    """Counts one session less, and unmaps the file after the last."""
    b.call_c("pthread_mutex_lock", _mutex(b))
    mapping[Mapping.SESSIONS] -= 1
    with b.when(mapping[Mapping.SESSIONS].eq(0)):
        link = _link_to_first(b, lambda other: other.to_integer().ne(mapping.to_integer()))
        link.store(mapping[Mapping.NEXT])
        _discard(file, b, mapping)
    b.call_c("pthread_mutex_unlock", _mutex(b))


def check(file: WeightsFile, b: CBuilder, mapping: Ptr, pool: Ptr) -> Val:
    """Gives 1 if the file is sound. It reads it only if it has changed since its last check.

    Before a run, this finds a file that was overwritten in place, which could crash the process.
    """
    descriptor, path = mapping[Mapping.DESCRIPTOR], (mapping + Mapping.PATH).load_pointer()
    status = _status_of(b, descriptor, path)
    changed = status[_ST_CTIME] * 10**9 + status[_ST_CTIME + 1]
    is_checked = mapping[Mapping.CHECKED].eq(changed) & status[_ST_SIZE].eq(file.length)
    is_sound = b.stack(DType.int64, 1)
    is_sound.store(b.index(is_checked))
    with b.when(~is_checked), b.attempt():
        _check_header(file, b, descriptor, path, status[_ST_SIZE])
        _check_chunks(file, b, (mapping + Mapping.START).load_pointer(), path, pool)
        mapping[Mapping.CHECKED] = changed
        is_sound.store(1)
    return is_sound.load()


def _mutex(b: CBuilder) -> Ptr:
    """It guards the list of mappings, and their counts of sessions. Zeros are an unlocked one."""
    return b.shared_words("mappings_mutex", _MUTEX_WORDS)


def _link_to_first(b: CBuilder, is_another: Callable[[Ptr], Val]) -> Ptr:
    """The word of the list that points to the mapping which is sought, or the null at its end."""

    def goes_on(links: list[Ptr]) -> Val:
        mapping = links[0].load_pointer(DType.int64)
        at_end = [b.constant(0, DType.bool)]
        return b.choose(is_set(mapping), lambda: [is_another(mapping)], lambda: at_end)[0]

    def advance(links: list[Ptr]) -> list[Ptr]:
        return [links[0].load_pointer(DType.int64) + Mapping.NEXT]

    return b.repeat([b.shared_words("mappings", 1)], goes_on, advance)[0]


def _map(file: WeightsFile, b: CBuilder, descriptor: Val, path: Ptr, status: Ptr) -> Ptr:
    """A new mapping, which has no sessions."""
    mapping = b.pointer_from_c("calloc", Mapping.TABLE + len(file.table), 8)
    b.require(is_set(mapping), "there is no memory for the table of weights")
    mapping[Mapping.DEVICE], mapping[Mapping.INODE] = status[_ST_DEV], status[_ST_INO]
    mapping[Mapping.CHECKED] = -1
    mapping[Mapping.DESCRIPTOR] = own = b.call_c("fcntl", descriptor, _F_DUPFD_CLOEXEC, 0)
    (mapping + Mapping.PATH).store_pointer(name := b.pointer_from_c("strdup", path))
    arguments = b.null, file.length, _PROT_READ, _MAP_SHARED, descriptor, 0
    mapping[Mapping.START] = start = b.pointer_from_c("mmap", *arguments).to_integer()
    is_made = start.ne(MAP_FAILED) & is_set(name) & (own >= 0)
    with b.when(~is_made):
        b.report(f"{_THE_FILE} cannot be mapped: %m", path)
        _discard(file, b, mapping)
    b.go_on_if(is_made)
    b.call_c("madvise", b.pointer(start), file.length, MADV_HUGEPAGE)
    offsets = b.words(file.table)
    with b.loop(0, len(file.table)) as entry:
        mapping[entry + Mapping.TABLE] = start + _HEADER.size + offsets[entry]
    return mapping


def _discard(file: WeightsFile, b: CBuilder, mapping: Ptr) -> None:
    with b.when(mapping[Mapping.START].ne(MAP_FAILED)):
        b.call_c("munmap", (mapping + Mapping.START).load_pointer(), file.length)
    b.call_c("close", mapping[Mapping.DESCRIPTOR])
    b.call_c("free", (mapping + Mapping.PATH).load_pointer())
    b.call_c("free", mapping)


def _status_of(b: CBuilder, descriptor: Val, path: Ptr) -> Ptr:
    status = b.stack(DType.int64, _STAT_WORDS)
    b.require(b.call_c("fstat", descriptor, status).eq(0), _UNREADABLE, path)
    return status


def _check_header(file: WeightsFile, b: CBuilder, descriptor: Val, path: Ptr, length: Val) -> None:
    found, words = b.stack(DType.int64, _HEADER.size // 8), memoryview(file.header).cast("q")
    count = b.call_c("pread", descriptor, found, _HEADER.size, 0, result=DType.int64)
    b.require(count >= 0, _UNREADABLE, path)
    is_marked = b.call_c("memcmp", found, b.words(words), count.minimum(len(_MAGIC))).eq(0)
    b.require(is_marked, "'%.1024s' is not a weights file that export_c wrote", path)
    cut = f"{_THE_FILE} is cut short: it has %ld of {file.length} bytes"
    b.require(count.eq(_HEADER.size), cut, path, length)
    b.require(
        found[_PROGRAM].eq(words[_PROGRAM]),
        f"{_THE_FILE} belongs to another model, or to an export for another CPU, or is damaged",
        path,
    )
    b.require(
        found[_CONTENTS].eq(words[_CONTENTS]),
        f"{_THE_FILE} belongs to another export of this model, with other weights, or is damaged",
        path,
    )
    is_same = b.call_c("memcmp", found, b.words(words), _HEADER.size).eq(0)
    b.require(is_same, f"{_THE_FILE} is damaged in its header", path)
    b.require(length >= file.length, cut, path, length)
    too_long = f"{_THE_FILE} is damaged: it has %ld bytes, and should have {file.length}"
    b.require(length.eq(file.length), too_long, path, length)


def _check_chunks(file: WeightsFile, b: CBuilder, start: Ptr, path: Ptr, pool: Ptr) -> None:
    def check_chunk(b: CBuilder, job: Ptr, chunk: Val, scratch: Ptr) -> None:
        offset = chunk * CHUNK_BYTES
        data, nbytes = job.load_pointer() + offset, (file.nbytes - offset).minimum(CHUNK_BYTES)
        found = b.call_c(CHECKSUM, data, nbytes, result=DType.int64)
        with b.when(found.ne(b.words(file.checksums)[chunk])):
            job[1] = offset + _HEADER.size

    # The job is the address of the weights, and 0 or the start of any one damaged chunk.
    job = b.stack(DType.int64, 2)
    job.store_pointer(start + _HEADER.size)
    job[1] = 0
    kernel = b.unit.routine("check_chunk", [WORDS, DType.int64, PointerTo()], check_chunk)
    b.call_c("stagec_parallel", pool, b.address_of(kernel), job, len(file.checksums), b.null, 0)
    damaged = f"{_THE_FILE} is damaged: the checksum of its bytes from %ld to %ld is wrong"
    b.require(job[1].eq(0), damaged, path, job[1], (job[1] + CHUNK_BYTES).minimum(file.length))
