"""`load_weights`: a checkpoint on disk as a lazy mapping from names to arrays."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Protocol

from stagec.errors import InvalidTypeError, WeightError
from stagec.ir.dtypes import Array, DType
from stagec.runtime.memory import read_whole
from stagec.runtime.weights.safetensors_file import SafetensorsFile, StoredTensor

_USUAL_NAMES = ("model.safetensors", "model.safetensors.index.json")
_NUMBERED_SHARD = re.compile(r"(.*)-([0-9]+)-of-([0-9]+)\.safetensors")


class Unread(Protocol):
    """A weight in a file of any format. A dtype that stagec lacks is the file's name for it."""

    @property
    def dtype(self) -> DType | str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self) -> Array: ...


class Checkpoint(Mapping[str, Array]):
    """Weights by name. Each lookup gives a read-only array over that part of its file."""

    def __init__(self, stored: Mapping[str, Unread]) -> None:
        #: The dtype and shape of each weight, known without reading its data.
        self.stored = stored

    def __getitem__(self, name: str) -> Array:
        return self.stored[name].read()

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)

    def __repr__(self) -> str:
        return f"<Checkpoint of {len(self)} weights>"

    def renamed(self, rename: Callable[[str], str]) -> Checkpoint:
        """The same weights, still unread, each under the name `rename(name)`."""
        old_names: dict[str, str] = {}
        for old in self:
            new = rename(old)
            if not isinstance(new, str):
                raise InvalidTypeError(f"the new name of {old!r} must be a str, not {new!r}")
            if old_names.setdefault(new, old) != old:
                raise WeightError(f"{old_names[new]!r} and {old!r} are both renamed to {new!r}")
        return Checkpoint({new: self.stored[old] for new, old in old_names.items()})


def load_weights(path: str | os.PathLike[str]) -> Checkpoint:
    """Opens a safetensors file, an index of shards, or a folder that holds either.

    Only headers are read here. A weight that the metadata ties to another is found by both names.
    """
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"load_weights takes a path, not {type(path).__name__}")
    source = Path(os.path.expanduser(os.fsdecode(path)))
    if os.path.isdir(source):
        return _load_folder(source)
    if not os.path.isfile(source):
        is_like_a_name = len(source.parts) == 2 and not source.parent.exists()
        hint = "; for a model on the hub, pass the folder that snapshot_download gives"
        raise WeightError(f"there is no file or folder {source}{hint if is_like_a_name else ''}")
    return _load_index(source) if source.suffix == ".json" else _load_files([source])


def _load_folder(folder: Path) -> Checkpoint:
    for name in _USUAL_NAMES:
        if os.path.lexists(folder / name):
            return load_weights(folder / name)
    indexes = _visible_files(folder, "*.safetensors.index.json")
    if len(indexes) > 1:
        names = ", ".join(index.name for index in indexes)
        raise WeightError(f"{folder} holds several indexes ({names}); give the path of one")
    if indexes:
        return _load_index(indexes[0])
    files = _visible_files(folder, "*.safetensors")
    if not files:
        raise WeightError(f"{folder} holds no .safetensors file")
    for file in files:
        _check_siblings(file)
    return _load_files(files)


def _visible_files(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))


def _check_siblings(shard: Path) -> None:
    """A file named like `x-00001-of-00003.safetensors` promises two more."""
    match = _NUMBERED_SHARD.fullmatch(shard.name)
    if match is None:
        return
    stem, digits, count = match.groups()

    def numbered(number: int) -> str:
        return f"{stem}-{str(number).zfill(len(digits))}-of-{count}.safetensors"

    first = 0 if (shard.parent / numbered(0)).exists() else 1
    for number in range(first, first + int(count)):
        _require_shard(shard.parent, numbered(number))


def _require_shard(folder: Path, name: str) -> Path:
    # Links are followed: the files of a Hugging Face snapshot all point out of its folder.
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise WeightError(f"the shard {name!r} lies outside the folder {folder}")
    if not os.path.isfile(folder / name):
        raise WeightError(f"the shard {name!r} is missing from {folder}")
    return folder / name


def _load_files(paths: list[Path]) -> Checkpoint:
    stored: dict[str, StoredTensor] = {}
    metadata: dict[str, str] = {}
    for file in map(SafetensorsFile, paths):
        metadata |= file.metadata
        for name, tensor in file.tensors().items():
            if name in stored:
                raise WeightError(
                    f"weight {name!r} is in both {stored[name].file.path} and {file.path}; "
                    "give the path of one file, or of an index"
                )
            stored[name] = tensor
    return Checkpoint(stored | _tied(stored, metadata))


def _load_index(index: Path) -> Checkpoint:
    shard_names, metadata = _read_index(index)
    shards: dict[str, dict[str, StoredTensor]] = {}
    for shard in dict.fromkeys(shard_names.values()):
        file = SafetensorsFile(_require_shard(index.parent, shard))
        shards[shard] = file.tensors()
        metadata = file.metadata | metadata
    stored = {
        name: shards[shard][name] for name, shard in shard_names.items() if name in shards[shard]
    }
    stored |= _tied(stored, metadata)
    for name, shard in shard_names.items():
        if name not in stored:
            raise WeightError(f"{index} lists weight {name!r} in {shard!r}, which does not hold it")
    return Checkpoint(stored)


def _read_index(index: Path) -> tuple[dict[str, str], dict[str, str]]:
    """The shard of each weight, and the index's own metadata."""
    try:
        content = json.loads(read_whole(index))  # From bytes, json skips a byte-order mark.
    except (OSError, ValueError, RecursionError) as error:
        raise WeightError(f"{index} is not a readable index: {error}") from None
    shards = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise WeightError(f"{index} has no 'weight_map' from names of weights to names of files")
    metadata = content.get("metadata")
    entries = metadata.items() if isinstance(metadata, dict) else ()
    return shards, {key: value for key, value in entries if isinstance(value, str)}


def _tied(stored: dict[str, StoredTensor], metadata: dict[str, str]) -> dict[str, StoredTensor]:
    """Writers keep one of several tied weights, and note `dropped name: kept name` for the rest."""
    return {
        dropped: stored[kept]
        for dropped, kept in metadata.items()
        if kept in stored and dropped not in stored and dropped != "format"
    }
