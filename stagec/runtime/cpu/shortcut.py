"""The fast path of a call, for arguments of any shapes that kernels can read in place.

For small arrays, Python would take several times as long as the kernels to describe the arguments
to the entry and to make the results. So `lowering/cpu/shortcut.ll` does that, as a builtin
function. It leaves all arguments that are unusual or wrong to `Caller.call`.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_int, c_void_p, py_object
from functools import cache
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy._core._multiarray_umath import _ARRAY_API  # type: ignore[import-not-found]

from stagec.ir.dtypes import Array
from stagec.ir.types import BufferType, ShapedType
from stagec.runtime.arrays.memory import address_of
from stagec.runtime.cpu.caller import Caller
from stagec.runtime.cpu.interface import DTYPE_CODES
from stagec.runtime.cpu.machine_code import Library
from stagec.support import resources
from stagec.support.llvm import llvm
from stagec.support.process import delaying_exit, uninterrupted

if TYPE_CHECKING:
    from stagec.runtime.function import Shortcut, Wrapper

#: The code lists the arrays of a call on the stack.
_MOST_ARRAYS = 512
#: So many calls take about as long as making a shortcut, and as compiling the code of all.
_CALLS_FOR_A_SHORTCUT = 16
_CALLS_FOR_THE_CODE = 256
#: Constants of Python's stable ABI.
_METH_O, _PY_TP_MEMBERS = 0x0008, 72
#: The position of `PyArray_Empty` in the table through which NumPy offers its C interface.
_EMPTY = 184


class _Call(NamedTuple):
    """What the code knows about a call. It reads the items by their positions."""

    #: The dtype of each argument.
    dtypes: tuple[np.dtype[Any], ...]
    #: `Caller.makers`, which `take_layout` renews in place.
    makers: list[Any]
    #: The words of a `%wrapper`.
    layout: Array
    #: The words of a `%standing`.
    standing: Array
    #: The methods of the `Caller`.
    take_layout: Callable[[], bool]
    begin: Callable[[], bool]
    end: Callable[[], None]
    #: The words of a `%guarded`.
    guarded: Array
    #: All that the addresses above and the code belong to.
    owners: tuple[object, ...]


class _Method(ctypes.Structure):
    """Python's `PyMethodDef`."""

    _fields_ = (("name", c_char_p), ("code", c_void_p), ("flags", c_int), ("doc", c_char_p))


class _Member(ctypes.Structure):
    """Python's `PyMemberDef`."""

    _fields_ = (
        ("name", c_char_p),
        ("kind", c_int),
        ("offset", ctypes.c_ssize_t),
        ("flags", c_int),
        ("doc", c_char_p),
    )


_part_of_type = ctypes.PYFUNCTYPE(ctypes.POINTER(_Member), py_object, c_int)(
    ("PyType_GetSlot", ctypes.pythonapi)
)
_table_in = ctypes.PYFUNCTYPE(ctypes.POINTER(c_void_p), py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_new_builtin = ctypes.PYFUNCTYPE(py_object, c_void_p, py_object, c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def calls_before_a_shortcut() -> int:
    """How many calls make a shortcut worth its cost."""
    return _CALLS_FOR_A_SHORTCUT if _method.cache_info().currsize else _CALLS_FOR_THE_CODE


def make_shortcut(
    types: Sequence[ShapedType],
    result_count: int,
    wrapper: Wrapper | None,
    new_caller: Callable[[int], Caller],
) -> Shortcut | None:
    """The shortcut for arguments of these types, if any. It has a `Caller` to itself."""
    dtypes = [type.dtype for type in types]
    if len(dtypes) + result_count > _MOST_ARRAYS or (method := _method()) is None:
        return None
    caller, codes = new_caller(len(dtypes)), [DTYPE_CODES[dtype] for dtype in dtypes]
    words = [0, 1, *caller.addresses(), id(np.ndarray), result_count, *codes]
    call = _Call(
        tuple(dtype.dtype for dtype in dtypes),
        caller.makers,
        _layout_of(wrapper),
        np.array(words, np.uint64),
        caller.take_layout,
        caller.begin,
        caller.end,
        _guarded(types),
        owners=(wrapper, method),
    )
    shortcut: Shortcut = _new_builtin(ctypes.addressof(method), call, None)
    return shortcut


def _guarded(types: Sequence[ShapedType]) -> Array:
    entries = [(type.dtype.itemsize, isinstance(type, BufferType)) for type in types]
    count = len(entries) if any(is_buffer for _, is_buffer in entries) else 0
    return np.array([count, *chain.from_iterable(entries)], np.uint64)


def _layout_of(wrapper: Wrapper | None) -> Array:
    if wrapper is None:
        return np.zeros(3, np.uint64)
    others = _slot_offsets(type(wrapper.model))
    offsets = [others.pop(wrapper.array_slot), others.pop(wrapper.veto_slot), *others.values()]
    return np.array([id(type(wrapper.model)), id(wrapper.model), len(offsets), *offsets], np.uint64)


def _slot_offsets(cls: type) -> dict[str, int]:
    """Where the objects of a class have each of their `__slots__`."""
    offsets: dict[str, int] = {}
    for base in cls.__mro__:
        names = set(vars(base).get("__slots__", ())) - {"__weakref__"}
        members = _part_of_type(base, _PY_TP_MEMBERS)[: len(names)] if names else []
        offsets |= {member.name.decode(): member.offset for member in members}
    return offsets


@cache
def _method() -> _Method | None:
    """The code of all shortcuts, unless this Python or NumPy lays out its objects another way."""
    if not _has_known_headers():
        return None
    numpy_api = _table_in(_ARRAY_API, None)
    library = Library(_compile(), ["stagec_shortcut"], PyArray_Empty=numpy_api[_EMPTY])
    method = _Method(b"shortcut", library.address("stagec_shortcut"), _METH_O, None)
    method.library = library
    return method


def _has_known_headers() -> bool:
    probe, header = np.empty((2, 3)), struct.Struct("nPPiPPPPi")
    fields = header.unpack(ctypes.string_at(id(probe), header.size))
    _, kind, data, rank, _, _, _, dtype, flags = fields
    expected = id(np.ndarray), address_of(probe), probe.ndim, id(probe.dtype), probe.flags.num
    return (kind, data, rank, dtype, flags) == expected


@uninterrupted()
@delaying_exit()
def _compile() -> bytes:
    """The code's time goes to the functions that it calls, so LLVM need not optimize it."""
    target = llvm.Target.from_triple(llvm.get_process_triple())
    with (
        target.create_target_machine(opt=0, reloc="pic", codemodel="small") as machine,
        llvm.create_context() as context,
        llvm.parse_assembly(resources.read_text("lowering/cpu/shortcut.ll"), context) as module,
    ):
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        return bytes(machine.emit_object(module))
