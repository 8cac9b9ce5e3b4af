"""A checkpoint on disk as a mapping that reads each array when it is looked up."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from stagec.errors import InvalidTypeError, WeightError
from stagec.ir.dtypes import Array, DType
from stagec.runtime.arrays.memory import allocating
from stagec.runtime.weights.block_array import BlockArray

T = TypeVar("T")


class LazyMapping(Mapping[str, T]):
    """A mapping that knows its names without fetching any value."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Unread(Protocol):
    """A weight in a file of any format. A dtype that stagec lacks is the file's name for it."""

    @property
    def dtype(self) -> DType | str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self) -> Array | BlockArray: ...


class Checkpoint(LazyMapping[Any]):
    """What `load_weights` gives: a read-only mapping from names to NumPy arrays.

    Each lookup reads one array into a read-only copy, and binding maps one at a time. So neither an
    array nor a compiled function is a view of the file. A quantized tensor of a GGUF file is a
    `BlockArray`.
    """

    def __init__(self, stored: Mapping[str, Unread], files: Iterable[Path] = ()) -> None:
        super().__init__(stored)
        #: `stored[name]` has a weight's `shape` and `dtype`, known without reading its data.
        #: Nothing else of it is public.
        self.stored = stored
        self._files = [file.absolute() for file in files]

    def __getitem__(self, name: str) -> Any:
        view = self.stored[name].read()  # It would follow any later write to the file.
        with allocating(view.nbytes, f"weight {name!r}"):
            array = view.copy()
        if isinstance(array, np.ndarray):
            array.flags.writeable = False
        return array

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
