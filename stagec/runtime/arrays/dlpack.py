"""DLPack in both directions, through NumPy.

NumPy's DLPack has no bfloat16, so such data crosses it as uint16, and the type code is changed
in the capsule on the way.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from stagec.ir.dtypes import Array, DType

#: DLPack's device type for the CPU, and the device's number.
HOST_DEVICE = (1, 0)
#: A GPU's own memory; the host's that is pinned for GPUs; memory that moves to whichever uses it.
CUDA, CUDA_HOST, CUDA_MANAGED = 2, 3, 13
#: What libraries raise for an array that they cannot hand over.
ERRORS = (BufferError, RuntimeError, TypeError, ValueError)

_UINT, _BFLOAT = 1, 4
#: Where the `DLTensor` lies in each kind of capsule, and its device and data type within it.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_DEVICE_OFFSET, _DATA_TYPE_OFFSET = 8, 20
#: The flags of a versioned capsule lie just before its `DLTensor`.
_FLAGS_OFFSET, _IS_COPIED = -8, 2

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DataType(ctypes.Structure):
    _fields_ = (("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16))


def _tensor_address(capsule: object) -> int:
    name = _capsule_name(capsule)
    if name not in _TENSOR_OFFSETS:
        raise BufferError("__dlpack__ did not give an unused DLPack capsule")
    return int(_capsule_pointer(capsule, name)) + _TENSOR_OFFSETS[name]


def _data_type(capsule: object) -> _DataType:
    return _DataType.from_address(_tensor_address(capsule) + _DATA_TYPE_OFFSET)


def device_in(capsule: object) -> Any:
    """The device's type and number in a capsule, as two ints that can be assigned."""
    return (ctypes.c_int32 * 2).from_address(_tensor_address(capsule) + _DEVICE_OFFSET)


def device_of(source: Any) -> tuple[int, int]:
    """The type and the number of the device that holds a DLPack object."""
    try:
        kind, number = source.__dlpack_device__()
    except (AttributeError, *ERRORS):  # Asking for its data tells what is wrong with it.
        return HOST_DEVICE
    return kind, int(number or 0)


def is_negated(source: Any) -> bool:
    """Whether the memory holds the values negated, as PyTorch's may. DLPack cannot say that."""
    return callable(is_neg := getattr(source, "is_neg", None)) and bool(is_neg())


def needs_copy(is_writable: bool, max_version: tuple[int, int] | None, copy: bool | None) -> bool:
    """Whether an export is a copy. Before version 1.0, a capsule cannot say "read-only"."""
    if copy or is_writable or tuple(max_version or ()) >= (1, 0):
        return bool(copy)
    if copy is None:
        return True
    raise BufferError(
        "a read-only tensor can be shared only with a consumer that asks for DLPack 1.0 or "
        "later; allow a copy"
    )


def as_copy(capsule: Any) -> Any:
    """`capsule`, which now tells its consumer, if it can, that nobody else has the memory."""
    if _capsule_name(capsule) == b"dltensor_versioned":
        ctypes.c_uint64.from_address(_tensor_address(capsule) + _FLAGS_OFFSET).value |= _IS_COPIED
    return capsule


def to_capsule(array: Array, **options: Any) -> Any:
    """A capsule for `array`. The options are those of `__dlpack__`."""
    if needs_copy(array.flags.writeable, options.get("max_version"), options.get("copy")):
        options["copy"] = True
    if array.dtype != DType.bfloat16.dtype:
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _data_type(capsule).code = _BFLOAT
    return capsule


class _Relabelled:
    """A DLPack object whose bfloat16 data is offered as uint16."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.was_bfloat16 = self.has_memory = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.source.__dlpack__(**options)
        if device_in(capsule)[0] == CUDA_MANAGED:  # NumPy would take it, and wait for no kernel.
            raise BufferError("it is in CUDA's managed memory, but __dlpack_device__ hides that")
        self.has_memory = bool(ctypes.c_void_p.from_address(_tensor_address(capsule)))
        data_type = _data_type(capsule)
        if (data_type.code, data_type.bits) == (_BFLOAT, 16):
            data_type.code, self.was_bfloat16 = _UINT, True
        return capsule


def from_dlpack(source: Any) -> Array:
    """An array over the memory of a DLPack object, or a read-only copy if that is negated."""
    if is_negated(source):
        array = from_dlpack(source.resolve_neg())
        array.flags.writeable = False
        return array
    relabelled = _Relabelled(source)
    array = np.from_dlpack(relabelled)
    if array.size and not relabelled.has_memory:  # NumPy has allocated some, and left it unset.
        raise BufferError(
            "it has no memory of its own, like PyTorch's zero, masked and other wrapper tensors; "
            "pass a plain tensor with its values"
        )
    return array.view(DType.bfloat16.dtype) if relabelled.was_bfloat16 else array
