"""Checks that a user's weights are those that a program declares, and that they do not change."""

from __future__ import annotations

import bisect
import difflib
import hashlib
import weakref
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, cast

import numpy as np

from stagec.errors import InvalidTypeError, OutOfMemoryError, StagecError, WeightError
from stagec.ir.block_formats import GGUF_FORMATS, split_source
from stagec.ir.dtypes import Array
from stagec.ir.types import TensorType, format_shape
from stagec.runtime.arrays.host import dense
from stagec.runtime.arrays.memory import allocating
from stagec.runtime.arrays.placement import Memory, memory_in, on_host
from stagec.runtime.weights.block_array import BlockArray
from stagec.runtime.weights.checkpoint import Checkpoint, LazyMapping, Unread

#: How many neighbours on each side are compared, over all the missing names together.
_NEIGHBOUR_BUDGET = 1000


def check_is_mapping(weights: object) -> None:
    if not isinstance(weights, Mapping):
        raise InvalidTypeError(
            f"weights must be a mapping from names to arrays, not {type(weights).__name__}; "
            "stagec.load_weights(path) opens a checkpoint as one"
        )


def check_weights(
    declared: Mapping[str, TensorType], given: Mapping[str, object], omitted: Collection[str] = ()
) -> Mapping[str, Array]:
    """The declared weights as arrays, each fetched when it is looked up.

    Other weights are ignored, except for the `omitted` ones, such as the bias of a layer that was
    made without one: ignoring those would give wrong results. One error lists all that is wrong.
    No data is read from a checkpoint's files.
    """
    check_is_mapping(given)
    missing = [name for name in declared if name not in given]
    unused = (name for name in given if isinstance(name, str) and name not in declared)
    suggestions = near_misses(missing, unused) if missing else {}
    problems, formats = [], {}
    for name, wanted in declared.items():
        if name in suggestions:
            similar = " or ".join(map(repr, suggestions[name]))
            hint = f"; did you mean {similar}?" if similar else ""
            problems.append(f"{name!r} ({wanted}) is missing{hint}")
            continue
        problem, formats[name] = _inspect(name, wanted, given)
        problems += [problem] if problem else []
    unwanted = sorted(name for name in omitted if name in given and name not in declared)
    problems += [
        f"{name!r} is given, but its layer was made without one, as by bias=False; make the layer "
        "with it, or leave it out of the weights"
        for name in unwanted
    ]
    if problems:
        count = len(declared) + len(unwanted)
        heading = f"{len(problems)} of the program's {count} weights cannot be bound:"
        raise WeightError("\n  ".join([heading, *problems]))
    return _CheckedWeights(declared, given, formats)


def block_formats(weights: Mapping[str, Array] | None) -> tuple[tuple[str, str], ...]:
    """Each of the checked `weights` that has a block format which kernels read, with its name."""
    if not isinstance(weights, _CheckedWeights):
        return ()
    return tuple((name, format) for name, format in weights.formats.items() if format)


def origin_of(weights: Mapping[str, Array]) -> Mapping[str, object]:
    """Where checked weights may be found again. It keeps files open, but no array alive."""
    given = weights.given if isinstance(weights, _CheckedWeights) else weights
    if isinstance(given, Checkpoint):
        return given
    alive: weakref.WeakValueDictionary[str, object] = weakref.WeakValueDictionary()
    # Another mapping may read or compute each value anew.
    if isinstance(given, dict | _Copied):
        with suppress(TypeError):
            alive.update({name: given[name] for name in weights})
    return alive


def _inspect(
    name: str, wanted: TensorType, given: Mapping[str, object]
) -> tuple[str | None, str | None]:
    """What is wrong with a weight, if anything, and its block format, if kernels read that."""
    try:
        found = given.stored[name] if isinstance(given, Checkpoint) else given[name]
        if not isinstance(given, Checkpoint) and not isinstance(found, BlockArray):
            found = _memory_of(name, found)
    except OutOfMemoryError:
        raise
    except StagecError as error:
        return error.message, None
    format = getattr(found, "block_format", None)
    return _compare(name, wanted, cast(Unread, found)), format if format in GGUF_FORMATS else None


def _compare(name: str, wanted: TensorType, found: Memory | Unread | BlockArray) -> str | None:
    if found.shape == wanted.shape and found.dtype is wanted.dtype.dtype:
        return None  # NumPy takes far longer to name a dtype than to compare it.
    dtype = getattr(found.dtype, "name", found.dtype)
    if found.shape == wanted.shape and dtype == wanted.dtype.name:
        return None
    format = getattr(found, "block_format", None)
    held = f" in {format}" if format else ""
    return f"{name!r} is declared as {wanted}, but is {dtype}{format_shape(found.shape)}{held}"


def as_array(name: str, value: object) -> Array:
    """A NumPy array over the memory of the weight `name`, or a copy if that is on a GPU."""
    return on_host(_memory_of(name, value))


def _memory_of(name: str, value: Any) -> Memory:
    if type(value) in (np.ndarray, BlockArray):
        return np.asarray(value)
    # PyTorch exports a parameter's memory only once it is detached from autograd.
    if getattr(value, "requires_grad", False) and hasattr(value, "detach"):
        value = value.detach()
    # Through DLPack, a stagec tensor would count as shared with another library from then on.
    if hasattr(value, "_traced_value"):
        memory: Memory = value._memory(f"the data of weight {name!r}")
        return memory
    return memory_in(value, repr(name))


class _CheckedWeights(LazyMapping[Array]):
    """Native-endian arrays of the declared types. It keeps none, so a file's pages can go.

    Under the name that `source_of_blocks` gives, it has the bytes of a weight in that format.
    """

    def __init__(
        self,
        declared: Mapping[str, TensorType],
        given: Mapping[str, object],
        formats: Mapping[str, str | None],
    ) -> None:
        super().__init__(declared)
        self._declared, self.given, self.formats = declared, given, formats
        self._stored = given.stored if isinstance(given, Checkpoint) else None

    def __getitem__(self, source: str) -> Array:
        name, format = (source, None) if source in self._declared else split_source(source)
        wanted, stored = self._declared[name], self._stored
        weight = self.given[name] if stored is None else stored[name].read()
        array = as_array(name, weight) if format is None else _in_format(name, weight, format)
        # Kernels trust the type, and a mapping need not give the same value twice.
        if problem := _compare(name, wanted, array):
            raise WeightError(problem)
        if isinstance(array, BlockArray):
            return array.blocks
        return array.astype(wanted.dtype.dtype, copy=False)


def _in_format(name: str, weight: object, format: str) -> BlockArray:
    if not isinstance(weight, BlockArray) or weight.block_format != format:
        found = weight.block_format if isinstance(weight, BlockArray) else "no block format"
        raise WeightError(
            f"the program was compiled for weight {name!r} in {format}, but it is given in "
            f"{found}; compile the program with these weights"
        )
    return weight


def near_misses(missing: Collection[str], available: Iterable[str]) -> dict[str, list[str]]:
    """For each missing name, up to two available ones that look like it, the best first.

    Similar names tend to share a start or an end, so only a name's neighbours are compared:
    in alphabetical order, and in the order of the names spelled backwards.
    """
    forwards = sorted(available)
    backwards = sorted(name[::-1] for name in forwards)
    reach = max(1, _NEIGHBOUR_BUDGET // max(1, len(missing)))
    found = {}
    for name in missing:
        same_end = [other[::-1] for other in _neighbours(backwards, name[::-1], reach)]
        candidates = {*same_end, *_neighbours(forwards, name, reach)}
        prefixed = sorted(other for other in candidates if _differ_by_prefix(name, other))
        found[name] = prefixed[:2] or difflib.get_close_matches(name, candidates, n=2)
    return found


def _neighbours(ordered: list[str], name: str, reach: int) -> list[str]:
    position = bisect.bisect_left(ordered, name)
    return ordered[max(0, position - reach) : position + reach]


def _differ_by_prefix(first: str, second: str) -> bool:
    return first.endswith(f".{second}") or second.endswith(f".{first}")


def fixed(weights: Mapping[str, object]) -> Mapping[str, object]:
    """A mapping in which no weight ever has another value than at its first lookup.

    `jit` and graphs need that, since they bind the weights many times. A checkpoint is such a
    mapping already, as it refuses to read a file that has changed.
    """
    check_is_mapping(weights)
    if isinstance(weights, Checkpoint | _Copied | _Verified):
        return weights
    return _Copied(dict(weights)) if isinstance(weights, dict) else _Verified(weights)


class _Copied(LazyMapping[object]):
    """Even a read-only array is copied: it may be a view of a file, or of a writable array."""

    def __init__(self, source: dict[str, object]) -> None:
        super().__init__(source)
        self._source = source
        self._copied: set[str] = set()

    def __getitem__(self, name: str) -> object:
        if name not in self._copied:
            self._source[name] = _copy(name, self._source[name])
            self._copied.add(name)
        return self._source[name]


def _copy(name: str, weight: object) -> Array | BlockArray:
    if isinstance(weight, BlockArray):  # Nothing can write to it.
        return weight
    if hasattr(weight, "_frozen_memory"):  # A tensor copies its memory only before a write.
        frozen: Array = weight._frozen_memory()
        return frozen
    array = as_array(name, weight)
    with allocating(array.nbytes, f"a copy of weight {name!r}"):
        copy = array.copy(order="K")
    copy.flags.writeable = False
    return copy


class _Verified(LazyMapping[object]):
    """A mapping that is no dict may hold more than memory does, so only digests are kept."""

    def __init__(self, source: Mapping[str, object]) -> None:
        super().__init__(source)
        self._source = source
        self._digests: dict[str, bytes] = {}

    def __getitem__(self, name: str) -> Array | BlockArray:
        weight = self._source[name]
        array = weight if isinstance(weight, BlockArray) else as_array(name, weight)
        bits = array.blocks if isinstance(array, BlockArray) else array
        digest = hashlib.sha256(dense(bits).reshape(-1).view(np.uint8).data).digest()
        if self._digests.setdefault(name, digest) != digest:
            raise WeightError(
                f"weight {name!r} has changed in its {type(self._source).__name__} since that was "
                "bound; bind the weights again, or bind dict(weights), which is copied"
            )
        return array
