"""Paths, and the one way in which stagec writes a user's file."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from stagec.errors import InvalidTypeError, InvalidValueError, StagecError


def as_path(path: object) -> Path:
    """The path that a `str` or an `os.PathLike` names."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"a path is a str or an os.PathLike, not {path!r}")
    return Path(os.fsdecode(path))


def reason_of(error: Exception) -> str:
    """Why a file could not be used, without its name."""
    return str(getattr(error, "strerror", None) or error)


def check_is_no_input(output: Path, inputs: Iterable[Path]) -> None:
    """Refuses an output that is one of `inputs`, under any name."""
    for path in inputs:
        if os.path.isfile(output) and os.path.isfile(path) and output.samefile(path):
            raise InvalidValueError(
                f"writing {str(output)!r} would replace the input {str(path)!r}; "
                "name another output (-o in a shell)"
            )


def write_atomically(path: Path, *pieces: bytes | memoryview) -> None:
    """Writes a file, such that a reader finds either what it held before or all the pieces."""
    with replacing(path) as file:
        file.writelines(pieces)


def write_together(folder: Path, files: Mapping[str, Iterable[bytes | memoryview]]) -> None:
    """Writes files into a folder, which it makes if needed. None appears until all are complete."""
    with _making(folder), ExitStack() as drafts:
        for name, pieces in files.items():
            file = drafts.enter_context(replacing(folder / name))
            file.writelines(pieces)
            file.flush()
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                os.fsync(file.fileno())


@contextmanager
def _making(folder: Path) -> Iterator[None]:
    """Makes a folder and those above it, and after a failure removes the ones that it made."""
    missing = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    try:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError) as error:
            reason = "it is a file" if isinstance(error, FileExistsError) else reason_of(error)
            raise InvalidValueError(
                f"the folder {str(folder)!r} cannot be made: {reason}"
            ) from error
        yield
    except BaseException:
        for path in missing:
            with suppress(OSError, ValueError):
                path.rmdir()
        raise


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete, and otherwise leaves no trace.

    As with `open`, a link is followed, an old file keeps its mode and its owner, and a device or a
    pipe is written to.
    """
    try:
        old = None
        with suppress(FileNotFoundError):
            old = path.stat()
        is_file = old is None or stat.S_ISREG(old.st_mode)
        with _draft_for(path.resolve(), old) if is_file else path.open("wb") as file:
            yield file
    except StagecError:
        raise
    except (OSError, ValueError) as error:
        raise InvalidValueError(f"{str(path)!r} cannot be written: {reason_of(error)}") from error


@contextmanager
def _draft_for(path: Path, old: os.stat_result | None) -> Iterator[BinaryIO]:
    draft = path.with_name(f".stagec-{os.urandom(8).hex()}")
    try:
        with open(draft, "xb", opener=partial(os.open, mode=0o600 if old else 0o666)) as file:
            yield file
            file.flush()
            if old is not None:
                _inherit(file.fileno(), old)
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def _inherit(descriptor: int, old: os.stat_result) -> None:
    """Only root may give a file away, and others only to a group of their own."""
    with suppress(OSError):
        os.fchown(descriptor, -1, old.st_gid)
        os.fchown(descriptor, old.st_uid, -1)
    if os.fstat(descriptor).st_mode != old.st_mode:  # Some file systems have one mode for all.
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
