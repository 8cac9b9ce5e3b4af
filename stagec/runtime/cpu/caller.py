"""Calls a program's native entry on arrays, and provides the memory that it asks for."""

from __future__ import annotations

import array
import ctypes
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from stagec.ir.dtypes import Array
from stagec.ir.types import ShapedType
from stagec.runtime.arrays.memory import (
    CHECKED_BYTES,
    FEWEST_ALIGNED_BYTES,
    address_of,
    check_room,
)
from stagec.runtime.arrays.recycling import result_allocator
from stagec.runtime.cpu.interface import (
    DTYPE_CODES,
    Context,
    Failure,
    TensorWord,
    kind_word,
    word_of,
)
from stagec.runtime.cpu.machine_code import MachineCode
from stagec.runtime.cpu.workspace import Workspace
from stagec.runtime.host_calls import HostReferences
from stagec.runtime.program import Linkage, Program

_CODES = {dtype.dtype: code for dtype, code in DTYPE_CODES.items()}
#: The code of a dtype that no program takes.
_UNKNOWN = len(_CODES)
_WORD = ctypes.sizeof(ctypes.c_int64)
_WORDS = ctypes.POINTER(ctypes.c_int64)
_free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("free", ctypes.CDLL(None)))


class _Dims(Mapping[str, int]):
    """The values of the dims, which are the first words of a table of sizes."""

    def __init__(self, names: Sequence[str], table: Any) -> None:
        self._names, self._table = names, table

    def __getitem__(self, name: str) -> int:
        if name not in self._names:
            raise KeyError(name)
        return int(self._table[self._names.index(name)])

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Caller(Workspace):
    """A workspace for the entry of a program that has `input_count` inputs."""

    def __init__(
        self,
        program: Program,
        linkage: Linkage,
        code: MachineCode,
        weight_table: int,
        host: HostReferences | None,
        input_count: int,
    ) -> None:
        super().__init__(linkage, code, weight_table, host)
        assert linkage.size_words is not None
        self._program, self._frame = program, len(program.frames) - 1
        self._entry = code.entries[self._frame]
        self._calls_back |= bool(program.late_dims)
        table = (ctypes.c_int64 * linkage.size_words)()
        self._context[Context.SIZES] = ctypes.addressof(table)
        self._values = _Dims(program.all_dims, table)
        outputs = range(input_count, input_count + len(program.results))
        self._tensors = (ctypes.c_int64 * (outputs.stop * len(TensorWord)))()
        self._tensors_address = ctypes.addressof(self._tensors)
        self._shape_words = [word_of(position, TensorWord.SHAPE) for position in outputs]
        self._data_words = [word_of(position, TensorWord.DATA) for position in outputs]
        #: For each result: its dtype if NumPy can simply make it, or else a function that does.
        #: For a late one it has a plain tuple: that dtype, that function, the bytes of an element,
        #: and the bytes from which on the function is needed.
        self.makers: list[Any] = []
        self._shapes: list[list[int]] = []
        self._axes = array.array("q")

    def addresses(self) -> tuple[int, int, int]:
        """Those of the entry, of the context and of the tensors, for native code that calls it."""
        entry = self._code.library.address(self._code.symbols[self._frame])
        return entry, self._address, self._tensors_address

    def call(self, arrays: Sequence[Array]) -> list[Array]:
        """Runs the program on contiguous, aligned arrays, and gives new ones."""
        self._describe(arrays)
        self._entry(self._address, self._tensors_address, 0)
        if self._context[Context.FAILED_CHECK] == Failure.NEEDS_MEMORY:
            self.take_layout()
        else:
            self.end()
        results = [
            _make(shape, maker) for shape, maker in zip(self._shapes, self.makers, strict=True)
        ]
        for word, result in zip(self._data_words, results, strict=True):
            self._tensors[word] = address_of(result)
        if self._program.late_results:
            self._run_with_late_results(results)
        else:
            self._enter(self._entry, self._tensors_address)
        return results

    def _describe(self, arrays: Sequence[Array]) -> None:
        """Lists the inputs for the entry, which reads their shapes from `_axes`."""
        self._axes = array.array("q", [size for each in arrays for size in each.shape])
        address, _ = self._axes.buffer_info()
        words: list[Any] = []
        for each in arrays:
            kind = kind_word(_CODES.get(each.dtype, _UNKNOWN), each.ndim)
            words += kind, address, address_of(each)
            address += each.ndim * _WORD
        self._tensors[: len(words)] = words

    def take_layout(self) -> bool:
        """Notes the memory that the entry has asked for. Says whether each run needs `begin`."""
        self._is_filled = False
        self.makers.clear()
        self._shapes, total = [], 0
        for position, type in enumerate(self._program.results):
            if position in self._program.late_results:
                make = partial(_late_result, self._tensors, self._shape_words[position], type)
                dtype = type.dtype.dtype
                self.makers.append((dtype, make, dtype.itemsize, FEWEST_ALIGNED_BYTES))
                self._shapes.append([])
                continue
            shape = _shape_at(self._tensors, self._shape_words[position], type)
            total += (nbytes := math.prod(shape) * type.dtype.itemsize)
            if 0 < nbytes < FEWEST_ALIGNED_BYTES:
                self.makers.append(type.dtype.dtype)
            elif total >= CHECKED_BYTES and total > nbytes:
                self.makers.append(partial(_with_room, total, result_allocator(shape, type.dtype)))
            else:
                self.makers.append(result_allocator(shape, type.dtype))
            self._shapes.append(shape)
        context = self._context
        self._needs = context[Context.ARENA_BYTES], context[Context.SCRATCH_BYTES], total
        if self._pool_code is not None or self._calls_back:
            return True
        self._fill(None)
        return self._borrowed_bytes > 0

    def _run_with_late_results(self, results: list[Array]) -> None:
        """Copies each late result to an array of NumPy's own, and frees the entry's memory."""
        tensors = self._tensors
        words = {position: self._data_words[position] for position in self._program.late_results}
        for word in words.values():
            tensors[word] = 0
        try:
            self._enter(self._entry, self._tensors_address)
            for position, word in words.items():
                _, make, *_ = self.makers[position]
                result = results[position] = make()
                ctypes.memmove(address_of(result), tensors[word], result.nbytes)
        finally:
            for word in words.values():
                if data := tensors[word]:
                    _free(ctypes.c_void_p.from_address(data - _WORD).value)


def _shape_at(tensors: Any, word: int, type: ShapedType) -> list[int]:
    return list(_WORDS.from_buffer(tensors, word * _WORD)[: type.rank])


def _late_result(tensors: Any, word: int, type: ShapedType) -> Array:
    """A new array of the shape that the run has given a late result."""
    return result_allocator(_shape_at(tensors, word, type), type.dtype)()


def _make(shape: list[int], maker: Any) -> Array:
    """A new result, or a stand-in for a late one."""
    if isinstance(maker, tuple):
        return np.empty(0)
    result: Array = np.empty(shape, maker) if isinstance(maker, np.dtype) else maker()
    return result


def _with_room(nbytes: int, make: Callable[[], Array]) -> Array:
    """The system does not count the earlier results, since nothing has touched their pages."""
    result = make()
    check_room(nbytes, "the results of a run")
    return result
