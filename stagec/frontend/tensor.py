"""`Tensor`: concrete data, or a value or buffer of the program that is being traced."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

import stagec
from stagec.errors import (
    CaptureError,
    InvalidTypeError,
    InvalidValueError,
    Location,
    user_location,
)
from stagec.frontend.conversions import Conversions
from stagec.frontend.hints import explaining_calls, unknown_name, way_to_tensor_member
from stagec.frontend.lazy.values import Cell
from stagec.frontend.literals import array_of_numbers, copy_of_array, innermost_entries
from stagec.frontend.methods import Methods
from stagec.frontend.operators import Operators, is_symbolic_number
from stagec.frontend.storage import first_use
from stagec.frontend.tracing.capture import Scope, current_scope, tracing
from stagec.frontend.views import Step, View, has_strides, merged, regroups
from stagec.ir import dims
from stagec.ir.dtypes import Array, DType, DTypeLike, as_dtype
from stagec.ir.graph import Value
from stagec.ir.ops import BufferLoad
from stagec.ir.types import (
    HOST,
    Accelerator,
    DeviceRef,
    as_device,
)
from stagec.runtime.arrays.host import is_array
from stagec.runtime.arrays.placement import Memory, copy_of, copy_to, device_of, memory_in
from stagec.support.process import importing

if TYPE_CHECKING:
    import stagec.frontend.functions.subscripts


class ReversedViewError(InvalidValueError, BufferError):
    """A view cannot be exported through DLPack."""


class Tensor(Conversions, Operators, Methods):
    """An array of numbers. `Tensor(data)` copies `data`, and Python floats become float32."""

    __slots__ = ()

    @explaining_calls
    def __init__(
        self, data: Any, dtype: DTypeLike | None = None, device: DeviceRef | None = None
    ) -> None:
        wanted = None if dtype is None else as_dtype(dtype)
        check_device(device)
        self._traced_value, self._cell, self._is_shared = None, None, False
        self._view, self._writes, self._is_number = None, 0, False
        scope = current_scope()
        if scope is not None and _is_symbolic(data):
            converted = stagec.functional.asarray(data, dtype=wanted, copy=True)
            self._traced_value, self._scope = converted._value_in(scope), scope
        else:
            # In a capture the data stays where it is: the program takes a snapshot of it.
            self._array = _copy_of_data(data, wanted, None if scope else device)
            if scope is not None:
                scope.note_concrete(self)

    @staticmethod
    @explaining_calls
    def from_dlpack(source: object) -> Tensor:
        """A tensor over the memory of an array or another DLPack object."""
        array = source._share() if isinstance(source, Tensor) else memory_in(source)
        as_dtype(array.dtype)
        tensor = concrete(array.view() if isinstance(array, np.ndarray) else array)
        tensor._is_shared, tensor._is_number = True, False
        return tensor

    @staticmethod
    @explaining_calls
    def zeros(shape: Any, dtype: DTypeLike | None = None, device: Any = None) -> Tensor:
        """A tensor of zeros, float32 by default."""
        return stagec.functional.zeros(shape, dtype=dtype, device=device)

    @staticmethod
    @explaining_calls
    def ones(shape: Any, dtype: DTypeLike | None = None, device: Any = None) -> Tensor:
        """A tensor of ones, float32 by default."""
        return stagec.functional.ones(shape, dtype=dtype, device=device)

    @staticmethod
    @explaining_calls
    def full(
        shape: Any, fill_value: Any, dtype: DTypeLike | None = None, device: Any = None
    ) -> Tensor:
        """A tensor that holds `fill_value` everywhere."""
        return stagec.functional.full(shape, fill_value, dtype=dtype, device=device)

    @staticmethod
    @explaining_calls
    def arange(
        start: Any,
        stop: Any = None,
        step: Any = 1,
        dtype: DTypeLike | None = None,
        device: Any = None,
    ) -> Tensor:
        """Evenly spaced numbers from `start` up to `stop`, or from 0 up to `start`."""
        return stagec.functional.arange(start, stop, step, dtype=dtype, device=device)

    @property
    def T(self) -> Tensor:
        """The tensor with its axes in reverse order."""
        return self.permute(tuple(reversed(range(self.ndim))))

    @property
    def mT(self) -> Tensor:
        """The tensor with its last two axes swapped."""
        return stagec.functional.matrix_transpose(self)

    @explaining_calls
    def to(self, device: DeviceRef) -> Tensor:
        """The value on `device`, as a tensor that later writes to this one do not change."""
        if isinstance(device, DType | np.dtype | type) or str(device) in DType.__members__:
            raise InvalidTypeError("`to` takes a device; use x.astype(dtype) for another dtype")
        if self._traced_value is None and current_scope() is None:
            return self._present_value()._placed(as_device(device))
        if self._traced_value is not None and as_device(device).place != self.device.place:
            raise InvalidValueError(
                f"a traced tensor cannot move from {self.device} to {device}, since a program "
                "runs on one device; move its arguments or its results instead"
            )
        return Tensor(self, device=device)

    to_device = to

    def _placed(self, device: DeviceRef | None) -> Tensor:
        """This tensor if it is on `device`, and otherwise its value there.

        With None it stays where it is, which for a value that had no device yet is the host.
        """
        check_device(device)
        if self._traced_value is not None or current_scope() is not None:
            return self
        cell = self._as_cell()
        place = (device or cell.device or HOST).place
        if cell.device == place:
            return self
        operands = cell.operands
        if cell.device is not None or cell.array is not None:
            return self._like(concrete(copy_to(self._memory(), place)))
        if isinstance(place, Accelerator):
            with importing:
                from stagec.runtime.cuda.devices import driver_for

            driver_for(place.id)  # A missing GPU is reported at this line.
        twin = Cell.pending(cell.op, operands, cell.layout)
        twin.device, twin.location = place, cell.location
        return self._like(holding(twin))

    def __getitem__(self, key: Any) -> Tensor:
        return stagec.functional._subscripts.get_item(self, key)

    @dims.by_form
    def __setitem__(self, key: Any, value: Any) -> None:
        scope = current_scope()
        is_known = self._is_concrete and not _is_symbolic((key, value))
        happens_now = is_known and not (scope and scope.is_conditional)
        with tracing(None if happens_now else scope):
            stagec.functional._subscripts.set_item(self, key, value)

    def __len__(self) -> int:
        if not self.shape:
            raise InvalidTypeError("a tensor of rank 0 has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        version = stagec.functional.__array_api_version__
        if api_version not in (None, version):
            raise InvalidValueError(f"F follows the standard of {version}, not {api_version!r}")
        return stagec.functional

    def __dlpack__(self, **options: Any) -> Any:
        if self._steps and self._is_concrete and options.get("copy"):
            return Tensor(self).__dlpack__(**options)  # The base need not become shared.
        # PyTorch ends the process at a negative stride. NumPy takes one, and passes `copy=None`.
        if self._view and options.get("copy", False) is not None and self._view.is_reversed:
            raise ReversedViewError(
                "a view with a negative step can share its memory only with NumPy; pass a copy, "
                "Tensor(x)"
            )
        return super().__dlpack__(**options)

    def __copy__(self) -> Tensor:
        return Tensor(self)

    def __deepcopy__(self, memo: object) -> Tensor:
        return Tensor(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, (self._host_memory("a pickle"), None, self.device)

    if not TYPE_CHECKING:  # A type checker would take it that a tensor has every attribute.

        def __getattr__(self, name):
            if name.startswith("_") or hasattr(type(self), name):
                return object.__getattribute__(self, name)
            way_out = way_to_tensor_member(name, stagec.functional.__all__)
            raise unknown_name("a tensor", name, way_out)

    def _present_value(self) -> Tensor:
        """A tensor that holds what this one does now, whatever is written to either later."""
        scope = current_scope()
        if self._is_concrete:
            if not self.is_shared:
                return self._like(made_in(scope, holding(self._as_cell())))
            memory = self._frozen_memory() if self.device == HOST else copy_of(self._memory())
            return self._like(made_in(scope, concrete(memory)))
        if scope is None:
            return self  # Whatever reads it will raise.
        value = self._value_in(scope)
        if self.is_buffer:
            value = scope.graph.add(BufferLoad(), (value,), user_location()).output
        return self._like(traced(value, scope))

    def _like(self, copy: Tensor) -> Tensor:
        copy._is_number = self._is_number
        return copy

    @dims.by_form
    def _view_after(self, steps: Sequence[Step]) -> View | None:
        """What these steps make of this tensor, or None where NumPy would give a copy."""
        if self._is_number and not self.shape:
            return None
        if self._view is None and self.is_pending and current_scope() is None:
            self._hide_base()
        base, way = self._base, self._way_through(steps)
        strides = base._memory().strides if base.is_shared else None
        is_laid_out = (self._steps or strides) and any(map(regroups, steps))
        return None if is_laid_out and not has_strides(way, strides) else View(base, way)

    def _way_through(self, steps: Sequence[Step]) -> tuple[Step, ...]:
        """The steps from the base. In a capture they begin with this tensor's own, unchanged."""
        if self._steps and current_scope() is None and self._is_concrete:
            return merged(self._steps, steps)
        return (*self._steps, *steps)

    def _hide_base(self) -> None:
        """Becomes a view of all of a new base, so that other views do not keep this tensor alive.

        A program stores the value of a tensor that is alive, where a slice might be all it needs.
        """
        with first_use:
            if self._view is None and (cell := self._cell) is not None:
                base = holding(cell, _HiddenBase)
                base._writes, self._view = self._writes, View(base, ())
                cell.add_view(self)


class _HiddenBase(Tensor):
    __slots__ = ()
    _is_hidden = True


def concrete(array: Memory) -> Tensor:
    """The tensor that takes over `array`, which nothing else may write."""
    tensor = object.__new__(Tensor)
    tensor._traced_value = tensor._cell = tensor._view = None
    tensor._array, tensor._is_shared = array, False
    tensor._writes, tensor._is_number = 0, True
    return tensor


def holding(cell: Cell, kind: type[Tensor] = Tensor) -> Tensor:
    """A concrete tensor with the value of `cell`."""
    tensor = object.__new__(kind)
    tensor._traced_value = tensor._array = tensor._view = None
    tensor._cell, tensor._is_shared = cell, False
    tensor._writes, tensor._is_number = 0, True
    cell.add_user(tensor)
    return tensor


def placeless(array: Array) -> Tensor:
    """Like `concrete`, for a host array that goes to the device of the tensors it meets."""
    return made_in(current_scope(), holding(Cell((as_dtype(array.dtype), array.shape), array)))


def made_in(scope: Scope | None, tensor: Tensor) -> Tensor:
    """Marks a new concrete tensor as the scope's own, which its graph may go on to compute."""
    if scope is not None:
        scope.note_concrete(tensor)
    return tensor


def traced(value: Value, scope: Scope) -> Tensor:
    """The tensor for a value in the graph of `scope`."""
    tensor = object.__new__(Tensor)
    tensor._traced_value, tensor._scope, tensor._view = value, scope, None
    tensor._writes, tensor._is_number = 0, True
    return tensor


def concrete_view(view: View) -> Tensor:
    """A view of a concrete base. It reads nothing until it is used."""
    tensor = object.__new__(Tensor)
    tensor._traced_value = tensor._array = tensor._cell = None
    tensor._view, tensor._is_number = view, False
    return tensor


def traced_view(value: Value, scope: Scope, view: View | None) -> Tensor:
    """The tensor for `value`, which is what `view` holds now, or with None a copy."""
    tensor = traced(value, scope)
    if view is not None:
        tensor._view = View(view.base, view.steps, view.base._stamp_in(scope))
        tensor._is_number = False
    return tensor


def memory_of_buffers(leaves: Sequence[Any], buffers: Sequence[int]) -> list[Any]:
    """The arguments of a call, ready for it to write those at the positions `buffers`.

    Each tensor with the base of a buffer is replaced by one over its part of the base's memory.
    """
    bases = {id(leaves[i]._base) for i in buffers if isinstance(leaves[i], Tensor)}
    return [
        concrete(leaf._writable_memory())
        if isinstance(leaf, Tensor) and id(leaf._base) in bases
        else leaf
        for leaf in leaves
    ]


def _copy_of_data(data: object, dtype: DType | None, device: DeviceRef | None) -> Memory:
    """Numbers or an array in new memory: on `device`, or with None where the data is."""
    if not is_array(data):
        array = array_of_numbers(data, dtype)
        return array if device in (None, HOST) else copy_to(array, as_device(device))
    memory = data._memory() if isinstance(data, Tensor) else memory_in(data)
    place = device or device_of(memory)
    if dtype in (None, as_dtype(memory.dtype)):
        return copy_to(memory, place)
    if isinstance(memory, np.ndarray):
        converted = copy_of_array(memory, dtype)
        return converted if place == HOST else copy_to(converted, place)
    with tracing(None):
        return stagec.functional.astype(concrete(memory), as_dtype(dtype))._placed(place)._memory()


def check_device(device: object) -> None:
    """Refuses what is no device, and in a capture a GPU other than that of the program."""
    if device is None:
        return
    scope, place = current_scope(), as_device(device).place
    if scope is not None and place not in (HOST, scope.capture.device.place):
        raise InvalidValueError(
            f"a tensor cannot be placed on {device} in a program that runs on "
            f"{scope.capture.device}, the device of its specs"
        )


def not_writable(tensor: Tensor, location: Location | None = None) -> CaptureError:
    """The error for a write that a capture cannot carry out."""
    kind = "concrete" if tensor._traced_value is None else "traced"
    return CaptureError(
        "of what comes from outside a capture, only a buffer can be written in it, and this is a "
        f"{'weight,' if tensor._is_weight else kind} {tensor.type}; stage it as a BufferType "
        "argument, or build a new tensor, as with x = x + y, F.where, F.scatter or F.concat",
        location,
    )


def _is_symbolic(data: object) -> bool:
    """Whether `data` holds something that only a capture can compute."""
    if isinstance(data, slice):
        return _is_symbolic((data.start, data.stop, data.step))
    if isinstance(data, tuple | list):
        return any(map(_is_symbolic, innermost_entries(data)))
    if isinstance(data, Tensor):
        return not data._is_concrete
    return not is_array(data) and is_symbolic_number(data)
