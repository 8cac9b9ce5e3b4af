"""Calls of a program on a flat list of arrays."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stagec.cli import array_files
from stagec.errors import InvalidValueError
from stagec.frontend.tensor import Tensor
from stagec.ir.dtypes import Array
from stagec.ir.types import HOST, DeviceRef
from stagec.runtime.calling import trees
from stagec.runtime.calling.signature import Signature


def declare_inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", nargs="*", type=Path, help="a .npy file for each tensor, or one .npz file"
    )


def read_inputs(files: Sequence[Path], paths: Sequence[str]) -> list[Array]:
    """An array for each of the parameters at `paths`."""
    arrays: list[Array] = []
    for file in files:
        held = array_files.read(file)
        arrays += _in_order(file, held, paths) if isinstance(held, dict) else [held]
    if len(arrays) != len(paths):
        raise InvalidValueError(
            f"the program takes {len(paths)} arrays ({', '.join(paths)}), "
            f"but the inputs hold {len(arrays)}"
        )
    return arrays


def _in_order(file: Path, held: dict[str, Array], paths: Sequence[str]) -> list[Array]:
    """An archive names its arrays by their paths, or by position as `np.savez` does."""
    for names in (paths, [f"arr_{position}" for position in range(len(held))]):
        if held.keys() == set(names):
            return [held[name] for name in names]
    raise InvalidValueError(
        f"{str(file)!r} holds {', '.join(held)}, but the program takes {', '.join(paths)}"
    )


def on_device(arrays: Sequence[Array], device: DeviceRef) -> Sequence[Array | Tensor]:
    """The arrays where a program on `device` can use them as they are."""
    return arrays if device == HOST else [Tensor(array, device=device) for array in arrays]


def keyword_arguments(signature: Signature, arrays: Sequence[object]) -> dict[str, Any]:
    """The arguments of a call, nested as they were staged, and with the static ones."""
    leaves = iter(arrays)
    return {name: trees.unflatten(tree, leaves) for name, tree in signature.arguments.items()}


def result_leaves(tree: trees.Tree, value: Any) -> list[Any]:
    """The tensors and sizes in a result of this structure."""
    if not isinstance(tree, trees.Branch):
        return [value] if tree is None else []
    _, entries = trees.contents(value, tree.kind)
    return [leaf for leaves in map(result_leaves, tree.children, entries) for leaf in leaves]
