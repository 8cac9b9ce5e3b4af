"""`load_weights`: a checkpoint on disk as a lazy mapping from names to arrays."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Protocol

from stagec.errors import InvalidTypeError, WeightError
from stagec.ir.dtypes import Array, DType
from stagec.runtime.memory import allocating, read_whole
from stagec.runtime.weights.folders import require_shard, weight_files
from stagec.runtime.weights.npz_file import NpzFile
from stagec.runtime.weights.safetensors_file import SafetensorsFile
from stagec.runtime.weights.stored import StoredArray
from stagec.runtime.weights.torch_file import TorchFile
from stagec.support.formats import Format, check_input, format_by_content, format_by_name

_READERS: dict[Format, Callable[[Path], SafetensorsFile | TorchFile | NpzFile]] = {
    Format.SAFETENSORS: SafetensorsFile,
    Format.PYTORCH: TorchFile,
    Format.NPZ: NpzFile,
}


class Unread(Protocol):
    """A weight in a file of any format. A dtype that stagec lacks is the file's name for it."""

    @property
    def dtype(self) -> DType | str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self) -> Array: ...


class Checkpoint(Mapping[str, Array]):
    """Weights by name. Each lookup reads one into a read-only array."""

    def __init__(self, stored: Mapping[str, Unread], files: Iterable[Path] = ()) -> None:
        #: The dtype and shape of each weight, known without reading its data.
        self.stored = stored
        self._files = [file.absolute() for file in files]

    def __getitem__(self, name: str) -> Array:
        view = self.stored[name].read()  # It would follow any later write to the file.
        with allocating(view.nbytes, f"weight {name!r}"):
            array = view.copy()
        array.flags.writeable = False
        return array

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
        return Checkpoint({new: self.stored[old] for new, old in old_names.items()}, self._files)


def files_of(weights: object) -> list[Path]:
    """The files that a checkpoint came from. Anything else has none."""
    return weights._files if isinstance(weights, Checkpoint) else []


def load_weights(path: str | os.PathLike[str]) -> Checkpoint:
    """Opens a safetensors, PyTorch or `.npz` file, an index of shards, or a folder of either.

    Only headers are read here, and no code of a pickle is ever run. A weight that the metadata ties
    to another is found by both names.
    """
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"load_weights takes a path, not {type(path).__name__}")
    source = Path(os.path.expanduser(os.fsdecode(path)))
    if not os.path.lexists(source):
        is_like_a_name = len(source.parts) == 2 and not source.parent.exists()
        hint = "; for a model on the hub, pass the folder that snapshot_download gives"
        raise WeightError(f"there is no file or folder {source}{hint if is_like_a_name else ''}")
    files = weight_files(source) if os.path.isdir(source) else [source]
    is_index = Format.JSON in (format_by_name(files[0]), format_by_content(files[0]))
    return _load_index(files[0]) if is_index else _load_files(files)


def _check_file(path: Path, *formats: Format) -> None:
    check_input(path, "a checkpoint", WeightError, *formats)
    if not os.path.isfile(path):
        raise WeightError(f"{path} is no plain file")


def _open(path: Path) -> SafetensorsFile | TorchFile | NpzFile:
    """The contents tell the format. Where they do not, the name says whose reader is to try."""
    _check_file(path, *_READERS)
    if format := format_by_content(path) or format_by_name(path):
        return _READERS.get(format, SafetensorsFile)(path)
    raise WeightError(f"{path} is no safetensors, PyTorch or .npz file, or its start is damaged")


def _load_files(paths: list[Path]) -> Checkpoint:
    stored: dict[str, StoredArray] = {}
    metadata: dict[str, str] = {}
    for file in map(_open, paths):
        metadata |= file.metadata
        for name, tensor in file.tensors().items():
            if name in stored:
                raise WeightError(
                    f"weight {name!r} is in both {stored[name].file.path} and {file.path}; "
                    "give the path of one file, or of an index"
                )
            stored[name] = tensor
    return Checkpoint(stored | _tied(stored, metadata), paths)


def _load_index(index: Path) -> Checkpoint:
    shard_names, metadata = _read_index(index)
    shards: dict[str, dict[str, StoredArray]] = {}
    for shard in dict.fromkeys(shard_names.values()):
        file = _open(require_shard(index.parent, shard))
        shards[shard] = file.tensors()
        metadata = file.metadata | metadata
    stored = {
        name: shards[shard][name] for name, shard in shard_names.items() if name in shards[shard]
    }
    stored |= _tied(stored, metadata)
    for name, shard in shard_names.items():
        if name not in stored:
            raise WeightError(f"{index} lists weight {name!r} in {shard!r}, which does not hold it")
    return Checkpoint(stored, [index, *(index.parent / shard for shard in shards)])


def _read_index(index: Path) -> tuple[dict[str, str], dict[str, str]]:
    """The shard of each weight, and the index's own metadata."""
    _check_file(index, Format.JSON)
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


def _tied(stored: dict[str, StoredArray], metadata: dict[str, str]) -> dict[str, StoredArray]:
    """Writers keep one of several tied weights, and note `dropped name: kept name` for the rest."""
    return {
        dropped: stored[kept]
        for dropped, kept in metadata.items()
        if kept in stored and dropped not in stored and dropped != "format"
    }
