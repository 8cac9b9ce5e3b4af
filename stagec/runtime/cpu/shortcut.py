"""The fast path of a call that has the types of an earlier one, and writes no argument.

For small arrays, Python would take several times as long as the kernels to check the arguments and
make the results. So `lowering/cpu/shortcut.ll` does that, as a builtin function. It leaves all that
is unusual, errors included, to `ArrayFunction.run`.
"""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_int, c_void_p, py_object
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy._core._multiarray_umath import _ARRAY_API  # type: ignore[import-not-found]

from stagec.ir.dtypes import Array, DType
from stagec.runtime.arrays.memory import CHECKED_BYTES, FEWEST_ALIGNED_BYTES, address_of
from stagec.runtime.arrays.recycling import result_allocator
from stagec.runtime.cpu.machine_code import Library
from stagec.runtime.cpu.workspace import Workspace
from stagec.runtime.program import Plan
from stagec.support import resources
from stagec.support.llvm import llvm
from stagec.support.process import delaying_exit, uninterrupted

if TYPE_CHECKING:
    from stagec.runtime.function import Shortcut, Wrapper

#: The code lists the arrays of a call on the stack.
_MOST_ARRAYS = 512
#: So many calls in a row take about as long as making a shortcut, and as compiling the code of all.
_CALLS_FOR_A_SHORTCUT = 16
_CALLS_FOR_THE_CODE = 256
#: Constants of Python's stable ABI.
_METH_O, _PY_TP_MEMBERS = 0x0008, 72
#: The position of `PyArray_NewLikeArray` in the table through which NumPy offers its C interface.
_NEW_LIKE = 277


class _Call(NamedTuple):
    """What the code knows about a call. It reads the items by their positions."""

    #: For each argument, an array of its dtype and shape that takes no memory.
    models: tuple[Array, ...]
    #: For each result, such an array if it is small, and otherwise a function that makes it.
    allocators: tuple[Array | Callable[[], Array], ...]
    #: The words of a `%wrapper`.
    layout: Array
    #: Whether the standing context is taken, the program's entry, and that context.
    standing: Array
    #: Runs the program on packed arguments, in any other context.
    run: Callable[[bytes], None]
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
    """How many like calls in a row make a shortcut worth its cost."""
    return _CALLS_FOR_A_SHORTCUT if _method.cache_info().currsize else _CALLS_FOR_THE_CODE


def make_shortcut(
    plan: Plan,
    inputs: Sequence[Array],
    wrapper: Wrapper | None,
    workspace: Workspace,
    run: Callable[[Plan, bytes], None],
) -> Shortcut | None:
    """The shortcut for calls with the types of `inputs`, if any. It keeps `workspace` to itself."""
    # Before large results are made, each call must check that there is room for them.
    if plan.result_bytes >= CHECKED_BYTES or len(inputs) + len(plan.results) > _MOST_ARRAYS:
        return None
    if not all(array.dtype.isnative for array in inputs) or (method := _method()) is None:
        return None
    models = tuple(_model(array.shape, array.dtype) for array in inputs)
    allocators = tuple(_allocator(shape, dtype) for shape, dtype in plan.results)
    addresses = workspace.stand_ready(plan)
    standing = np.array([0, *addresses] if addresses else [1, 0, 0], np.uint64)
    owners = wrapper, workspace, method
    call = _Call(models, allocators, _layout_of(wrapper), standing, partial(run, plan), owners)
    shortcut: Shortcut = _new_builtin(ctypes.addressof(method), call, None)
    return shortcut


def _model(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    return np.ndarray(shape, dtype, bytes(dtype.itemsize), strides=[0] * len(shape))


def _allocator(shape: Sequence[int], dtype: DType) -> Array | Callable[[], Array]:
    is_small = 0 < math.prod(shape) * dtype.itemsize < FEWEST_ALIGNED_BYTES
    return _model(shape, dtype.dtype) if is_small else result_allocator(shape, dtype)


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
    library = Library(_compile(), ["stagec_shortcut"], PyArray_NewLikeArray=numpy_api[_NEW_LIKE])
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
