"""Finds the files of a checkpoint among all that a model's folder holds."""

from __future__ import annotations

import os
import re
from pathlib import Path, PurePosixPath

from stagec.errors import WeightError
from stagec.support.files import reason_of

_INDEX = ".index.json"
#: The usual name of a whole model, and the suffixes of its kind. The first kind found counts.
_KINDS = (
    ("model.safetensors", (".safetensors",)),
    ("pytorch_model.bin", (".bin", ".pt", ".pth", ".ckpt", ".npz")),
    ("model.gguf", (".gguf",)),  # Opening one says why it is of no use.
)
#: Hidden files, and what a trainer saves beside the weights.
_NO_WEIGHTS = re.compile(r"\..*|(training_args|optimizer|scheduler|scaler|rng_state\w*)\.\w+")
_NUMBERED_SHARD = re.compile(r"(.*)-([0-9]+)(-of-([0-9]+)\.\w+)", re.IGNORECASE)


def weight_files(folder: Path) -> list[Path]:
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
                _check_siblings(file)
            return files
    raise WeightError(f"{folder} holds no .safetensors file, and no .bin, .pt or .npz file")


def _ending_in(paths: list[Path], suffixes: tuple[str, ...]) -> list[Path]:
    return [p for p in paths if p.name.lower().endswith(suffixes) and not os.path.isdir(p)]


def _check_siblings(shard: Path) -> None:
    """A file named like `x-00001-of-00003.safetensors` promises two more."""
    match = _NUMBERED_SHARD.fullmatch(shard.name)
    if match is None:
        return
    stem, digits, ending, count = match.groups()

    def numbered(number: int) -> str:
        return f"{stem}-{str(number).zfill(len(digits))}{ending}"

    first = 0 if (shard.parent / numbered(0)).exists() else 1
    for number in range(first, first + int(count)):
        require_shard(shard.parent, numbered(number))


def require_shard(folder: Path, name: str) -> Path:
    # Links are followed: the files of a Hugging Face snapshot all point out of its folder.
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise WeightError(f"the shard {name!r} lies outside the folder {folder}")
    if not os.path.lexists(folder / name):
        raise WeightError(f"the shard {name!r} is missing from {folder}")
    return folder / name
