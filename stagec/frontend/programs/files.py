"""Reading and writing the files that hold modules and artifacts."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from stagec.errors import InvalidTypeError, InvalidValueError, ParseError, StagecError
from stagec.runtime.memory import read_whole


def as_path(path: object) -> Path:
    """The path that a `str` or an `os.PathLike` names."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"a path is a str or an os.PathLike, not {path!r}")
    return Path(os.fsdecode(path))


def read_module(path: Path) -> bytes:
    """The contents of a file of MLIR text or bytecode."""
    try:
        return read_whole(path)
    except (OSError, ValueError) as error:
        raise ParseError(f"{str(path)!r} cannot be read: {reason_of(error)}") from error


def write_atomically(path: Path, *pieces: bytes | memoryview) -> None:
    """Writes a file, such that a reader finds either what it held before or all the pieces."""
    with replacing(path) as file:
        file.writelines(pieces)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete, and otherwise leaves no trace."""
    draft = path.parent / f".stagec-{secrets.token_hex(8)}"
    try:
        if path.is_dir() and not path.is_symlink():
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except StagecError:
        raise
    except (OSError, ValueError) as error:
        raise InvalidValueError(f"{str(path)!r} cannot be written: {reason_of(error)}") from error
    finally:
        with contextlib.suppress(OSError, ValueError):
            draft.unlink()


def reason_of(error: Exception) -> str:
    """Why a file could not be used, without its name."""
    return str(getattr(error, "strerror", None) or error)
