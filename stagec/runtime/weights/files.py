"""`load_weights`: finds the files of a checkpoint, and opens them."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path, PurePosixPath

from stagec.errors import InvalidTypeError, WeightError
from stagec.runtime.arrays.memory import read_whole
from stagec.runtime.weights import readers
from stagec.runtime.weights.checkpoint import Checkpoint
from stagec.runtime.weights.readers import SPLIT_COUNT, SPLIT_TENSORS, StoredArray, WeightFile
from stagec.support.files import reason_of
from stagec.support.formats import Format, check_input, format_by_content, format_by_name

_READERS = {
    Format.SAFETENSORS: readers.open_safetensors,
    Format.PYTORCH: readers.open_torch,
    Format.NPZ: readers.open_npz,
    Format.GGUF: readers.open_gguf,
}
_INDEX = ".index.json"
#: The usual name of a whole model, and the suffixes of its kind. The first kind found counts.
_KINDS = (
    ("model.safetensors", (".safetensors",)),
    ("pytorch_model.bin", (".bin", ".pt", ".pth", ".ckpt", ".npz")),
    ("model.gguf", (".gguf",)),
)
#: Hidden files, and what a trainer saves beside the weights.
_NO_WEIGHTS = re.compile(r"\..*|(training_args|optimizer|scheduler|scaler|rng_state\w*)\.\w+")
_NUMBERED_SHARD = re.compile(r"(.*)-([0-9]+)(-of-([0-9]+)\.\w+)", re.IGNORECASE)


def load_weights(path: str | os.PathLike[str]) -> Checkpoint:
    """Opens a checkpoint as a read-only mapping from names to arrays. It reads only headers.

    `path` is one of these:

    - A safetensors file, or a `.npz` file, of which the arrays of numbers count.
    - A file of `torch.save`, such as `pytorch_model.bin`. The weights are its tensors, or those
      under the key "state_dict", "model_state_dict" or "model", and the keys of nested dicts are
      joined by dots. It needs torch 2.6 or later, and a pickle that could run code is refused.
    - A GGUF file, or any one file of a split model. A quantized tensor is a `BlockArray`, which
      counts as float32 and keeps its format in matmuls and lookups.
    - A `.json` index, whose `weight_map` lists shards in its own folder. Links are followed.
    - A folder. That means its `model.safetensors`, else its index, else all its `.safetensors`
      files. Without those it means `pytorch_model.bin`, else its index, else all `.bin`, `.pt`,
      `.pth`, `.ckpt` and `.npz` files, except for a trainer's state. Without those either it
      means `model.gguf`, else all `.gguf` files.

    A tied weight that only the metadata names is found under both names. `WeightError` is raised
    for an absent shard, a damaged file, a file that has changed since it was opened, a Git LFS
    pointer and a dangling link.
    """
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"load_weights takes a path, not {type(path).__name__}")
    source = Path(os.path.expanduser(os.fsdecode(path)))
    if not os.path.lexists(source):
        is_like_a_name = len(source.parts) == 2 and not source.parent.exists()
        hint = "; for a model on the hub, pass the folder that snapshot_download gives"
        raise WeightError(f"there is no file or folder {source}{hint if is_like_a_name else ''}")
    files = _weight_files(source) if os.path.isdir(source) else [source]
    is_index = Format.JSON in (format_by_name(files[0]), format_by_content(files[0]))
    return _load_index(files[0]) if is_index else _load_files(files)


def _check_file(path: Path, *formats: Format) -> None:
    check_input(path, "a checkpoint", WeightError, *formats)
    if not os.path.isfile(path):
        raise WeightError(f"{path} is no plain file")


def _open(path: Path) -> WeightFile:
    """Picks the reader by the file's first bytes, or else by its name."""
    _check_file(path, *_READERS)
    if format := format_by_content(path) or format_by_name(path):
        return _READERS.get(format, readers.open_safetensors)(path)
    raise WeightError(
        f"{path} is no safetensors, GGUF, PyTorch or .npz file, or its start is damaged"
    )


def _load_files(paths: list[Path]) -> Checkpoint:
    stored: dict[str, StoredArray] = {}
    metadata: dict[str, str] = {}
    files = _opened(paths)
    for path, file in files.items():
        metadata |= file.metadata
        for name, array in file.arrays.items():
            if name in stored:
                raise WeightError(
                    f"weight {name!r} is in both {stored[name].file.path} and {path}; "
                    "give the path of one file, or of an index"
                )
            stored[name] = array
    count = metadata.get(SPLIT_TENSORS, "")
    if count.isdecimal() and int(count) > len(stored):
        raise WeightError(f"{paths[0]} is a part of a model of {count} tensors, not {len(stored)}")
    return Checkpoint(stored | _tied(stored, metadata), files)


def _opened(paths: list[Path]) -> dict[Path, WeightFile]:
    """The files at `paths`. A part of a split GGUF model brings all the others."""
    files = {path: _open(path) for path in paths}
    for path in paths:
        count = files[path].metadata.get(SPLIT_COUNT, "")
        if count.isdecimal() and int(count) > 1:
            parts = _siblings(path)
            if len(parts) != int(count):
                raise WeightError(
                    f"{path} is one of {count} parts of a model, which must lie together under "
                    f"names like model-00001-of-{count:0>5}.gguf"
                )
            files = {part: files.get(part) or _open(part) for part in parts} | files
    return files


def _load_index(index: Path) -> Checkpoint:
    shard_names, metadata = _read_index(index)
    shards: dict[str, dict[str, StoredArray]] = {}
    for shard in dict.fromkeys(shard_names.values()):
        shards[shard], shard_metadata = _open(_require_shard(index.parent, shard))
        metadata = shard_metadata | metadata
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


def _weight_files(folder: Path) -> list[Path]:
    """The files that hold the weights, or else the one index that lists them."""
    try:
        paths = sorted(p for p in folder.iterdir() if not _NO_WEIGHTS.fullmatch(p.name.lower()))
    except OSError as error:
        raise WeightError(f"{folder} cannot be read: {reason_of(error)}") from error
    for usual, suffixes in _KINDS:
        for name in (usual, usual + _INDEX):
            if named := [path for path in paths if path.name.lower() == name]:
                return named[-1:]
        indexes = _ending_in(paths, tuple(suffix + _INDEX for suffix in suffixes))
        if len(indexes) > 1:
            names = ", ".join(index.name for index in indexes)
            raise WeightError(f"{folder} holds several indexes ({names}); give the path of one")
        if files := indexes or _ending_in(paths, suffixes):
            for file in files:
                _siblings(file)
            return files
    raise WeightError(f"{folder} holds no .safetensors file, and no .bin, .pt, .npz or .gguf file")


def _ending_in(paths: list[Path], suffixes: tuple[str, ...]) -> list[Path]:
    return [p for p in paths if p.name.lower().endswith(suffixes) and not os.path.isdir(p)]


def _siblings(shard: Path) -> list[Path]:
    """A file named like `x-00001-of-00003.safetensors` promises two more. Gives all three."""
    match = _NUMBERED_SHARD.fullmatch(shard.name)
    if match is None:
        return [shard]
    stem, digits, ending, count = match.groups()

    def numbered(number: int) -> str:
        return f"{stem}-{str(number).zfill(len(digits))}{ending}"

    first = 0 if (shard.parent / numbered(0)).exists() else 1
    return [_require_shard(shard.parent, numbered(n)) for n in range(first, first + int(count))]


def _require_shard(folder: Path, name: str) -> Path:
    # Links are followed: the files of a Hugging Face snapshot all point out of its folder.
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise WeightError(f"the shard {name!r} lies outside the folder {folder}")
    if not os.path.lexists(folder / name):
        raise WeightError(f"the shard {name!r} is missing from {folder}")
    return folder / name
