"""The state of a tensor, and the rules for reading and writing its memory."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import Any, NoReturn, Self

import numpy as np

from stagec.errors import CaptureError, user_location
from stagec.frontend.lazy import pending
from stagec.frontend.lazy.evaluation import compute, release
from stagec.frontend.lazy.values import LazyValue
from stagec.frontend.tracing.capture import Scope, current_scope, escaped
from stagec.frontend.views import Step, View, part_of
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import Array, DType, as_dtype
from stagec.ir.graph import Value
from stagec.ir.ops import BufferLoad
from stagec.ir.types import HOST, BufferType, DeviceRef, ShapedType, TensorType
from stagec.runtime.arrays.host import dense_copy, on_cache_line
from stagec.runtime.arrays.placement import (
    Memory,
    copy_of,
    device_of,
    is_writable,
    mixed_devices,
    on_host,
)
from stagec.support.process import lock_freed_by_fork

#: Held while a tensor gets its lazy value or its hidden base. If two threads each gave it one, a
#: later write would reach only one of them.
first_use = lock_freed_by_fork()
_write_numbers = itertools.count(1)


class TensorStorage:
    """The state of a `Tensor`, and its type.

    A concrete tensor is *pending* until its value is read. Then its memory is its own, or *shared*
    with another library through DLPack, or *frozen*: read-only, so that snapshots can use it too,
    and copied before the next write.

    A *view* caches what it has last read from its base. A write to a concrete base clears the
    caches of its views. A traced view notices a write by the stamp of its base: see `_stamp_in`.
    """

    __slots__ = (
        "__weakref__",
        "_array",
        "_is_number",
        "_is_shared",
        "_lazy",
        "_scope",
        "_traced_value",
        "_view",
        "_writes",
    )

    #: The value in the graph, or None for a concrete tensor.
    _traced_value: Value | None
    _scope: Scope
    #: A concrete base has an array, a lazy value, or both if the latter holds that same array.
    _array: Memory | None
    _lazy: LazyValue | None
    _is_shared: bool
    _view: View[Self] | None
    #: The number of the latest write to a base. No two writes have the same number.
    _writes: int
    #: At rank 0, whether NumPy would have given a scalar, which `+=` replaces and does not write.
    _is_number: bool
    #: Whether this is a weight that a module declares, or a base that only its views can reach.
    _is_weight = _is_hidden = False

    @property
    def type(self) -> ShapedType:
        """A `TensorType`, or a `BufferType` for a buffer."""
        if self._traced_value is None:
            return TensorType(self.dtype, self.shape, self.device)
        known = self._traced_value.type
        return known if self.device == HOST else type(known)(known.dtype, known.shape, self.device)

    @property
    def shape(self) -> Shape:
        """The size of each axis: an `int`, or a `Dim` if only the call decides it."""
        if self._traced_value is not None:
            return self._traced_value.type.shape
        lazy = self._lazy
        if lazy is not None:
            return lazy.fixed_type[1]
        view = self._view
        if view is None:
            return self._memory().shape
        return view.steps[-1].shape if view.steps else view.base.shape

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        if self._traced_value is not None:
            return self._traced_value.type.dtype
        lazy = self._lazy
        if lazy is not None:
            return lazy.fixed_type[0]
        return self._view.base.dtype if self._view else as_dtype(self._memory().dtype)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> Size:
        """The number of elements."""
        return dims.product(self.shape)

    @property
    def device(self) -> DeviceRef:
        """The device that holds the tensor. For a traced one, that of its program."""
        if self._traced_value is not None:
            return self._scope.capture.device
        lazy = self._lazy
        if lazy is not None:
            return lazy.device or HOST
        return self._view.base.device if self._view else device_of(self._memory())

    @property
    def is_buffer(self) -> bool:
        """Whether this is an argument that was staged as a `BufferType`."""
        return self._traced_value is not None and isinstance(self._traced_value.type, BufferType)

    @property
    def is_pending(self) -> bool:
        """Whether this is a concrete tensor whose value has not been computed yet."""
        if self._traced_value is not None:
            return False
        lazy, view = self._lazy, self._view
        if lazy is not None or view is None:
            return lazy is not None and lazy.array is None
        return not self.is_shared and (bool(view.steps) or view.base.is_pending)

    @property
    def is_shared(self) -> bool:
        """Whether another library or tensor may write this tensor's memory, through DLPack."""
        if self._traced_value is not None:
            return False
        return self._is_shared if self._view is None else self._view.base.is_shared

    @property
    def _base(self) -> Self:
        """The tensor that a write to this one changes."""
        return self if self._view is None else self._view.base

    @property
    def _steps(self) -> tuple[Step, ...]:
        return () if self._view is None else self._view.steps

    @property
    def _version(self) -> int:
        """Changes when a concrete tensor is written or shared, itself or through an alias."""
        return self._writes if self._view is None else self._view.base._writes

    @property
    def _is_concrete(self) -> bool:
        """Whether it holds data. A view no longer does once its base has got a traced value."""
        view = self._view
        return self._traced_value is None and (view is None or view.base._traced_value is None)

    def _traced_values(self) -> list[Value]:
        """The traced values that a read of this tensor depends on."""
        starts = (start for step in self._steps for start in step.starts)
        tensors = (self, self._base, *starts) if self._view else (self,)
        return [tensor._traced_value for tensor in tensors if tensor._traced_value is not None]

    def _memory(self, use: str = "data") -> Memory:
        """The array behind a concrete tensor, for stagec to read at once and not to keep."""
        if self._traced_value is not None:
            self._refuse(self._traced_value, use)
        array = self._array
        if array is None:
            if self.is_shared:
                return part_of(self._base._memory(), self._steps)
            lazy = self._as_lazy()
            if lazy.array is None:
                compute([lazy])
            assert lazy.array is not None
            array = self._array = lazy.array
        return array

    def _host_memory(self, use: str = "data") -> Array:
        """Like `_memory`, but a copy if the tensor is on a GPU."""
        return on_host(self._memory(use))

    def _writable_memory(self) -> Memory:
        """The array behind a concrete tensor, to be written. Shared memory may be read-only."""
        if self._view is not None and self._traced_value is None:
            return part_of(self._view.base._writable_memory(), self._view.steps)
        array, lazy = self._memory(), self._lazy
        self._note_write()
        is_frozen = not is_writable(array) and not self._is_shared
        if is_frozen or (lazy is not None and not release(lazy, self)):
            array = self._array = copy_of(array)
        self._lazy = None
        return array

    def _hold(self, lazy: LazyValue) -> None:
        """Replaces the value of a concrete base that is not shared, without computing anything."""
        self._note_write()
        self._array, self._lazy = None, lazy
        lazy.add_user(self)

    def _take_over(self, other: TensorStorage) -> None:
        """Stops being traced or a view, and becomes a base with the value of a concrete tensor."""
        self._traced_value = self._view = self._lazy = None
        self._is_shared = False
        self._hold(other._as_lazy())

    def _become(self, value: Value, scope: Scope) -> None:
        """Replaces the value of a base by a traced one."""
        self._note_write()
        self._traced_value, self._scope = value, scope

    def _note_write(self) -> None:
        """Changes the version, and clears the caches of the views of a concrete base."""
        self._writes = next(_write_numbers)
        if self._traced_value is None and self._lazy is not None:
            for view in self._lazy.views_of(self):
                view._array = view._lazy = None

    def _frozen_memory(self) -> Array:
        """The present values of a concrete tensor, in a host array that never changes."""
        array = self._memory()
        if self.is_shared or not isinstance(array, np.ndarray):
            return snapshot_of(array)
        array.flags.writeable = False
        return array

    def _as_lazy(self) -> LazyValue:
        """The lazy value that stands for a concrete tensor's present contents in pending ops.

        That of a shared tensor is valid only until other code gets to run, which may write its
        memory.
        """
        lazy = self._lazy if self._traced_value is None else None
        if lazy is not None:
            return lazy
        if self._view is not None and self._traced_value is None and not self.is_shared:
            source = self._view.base._as_lazy()
            source.add_user(self)
            lazy = pending.follow(source, self._view.steps)
        else:
            array = self._memory()
            lazy = LazyValue((as_dtype(array.dtype), array.shape), array, device_of(array))
            if self.is_shared:
                return lazy
        lazy.add_user(self)
        with first_use:
            lazy = self._lazy = self._lazy or lazy
        return lazy

    def _value_in(self, scope: Scope) -> Value:
        """The value or the buffer that stands for this tensor in the graph of `scope`."""
        value, view = self._traced_value, self._view
        if view is not None and (value is not None or view.base._traced_value is not None):
            stamp = view.base._stamp_in(scope)
            if value is None or view.stamp != stamp or not scope.is_within(self._scope):
                return self._read_again(view._replace(stamp=stamp), scope)
            if self._scope is not scope:
                scope.capture.captured_views[value] = view
        if value is not None:
            return scope.lift(value, self._scope)
        array, device = self._memory(), scope.capture.device
        if not isinstance(array, np.ndarray) and array.device != device.place:
            raise mixed_devices("the program", device, "a tensor that it uses", array.device)
        return scope.lift_array(self._frozen_memory())

    def _stamp_in(self, scope: Scope) -> Hashable:
        """A value that is equal for two reads of this base only if they give the same result.

        A buffer can be written under other names too, and by a later step of a loop, so its stamp
        is the number of stores so far and the loop.
        """
        return (scope.count_stores(), scope.loop) if self.is_buffer else self._writes

    def _read_again(self, view: View[Any], scope: Scope) -> Value:
        """Reads a view from what its base holds now."""
        if self._traced_value is not None and self._scope.capture is not scope.capture:
            raise escaped(self._traced_value, self._scope)
        value, location = read(view.base, scope), user_location()
        for step in view.steps:
            starts = [start._value_in(scope) for start in step.starts]
            value = scope.graph.add(step.op, [value, *starts], location).output
        if self._traced_value is not None:
            self._traced_value, self._scope, self._view = value, scope, view
        return value

    def _share(self) -> Memory:
        """The array behind a concrete tensor, for others to read and write from now on."""
        if self._view is not None and self._traced_value is None:
            return part_of(self._view.base._share(), self._view.steps)
        array = self._writable_memory()
        if not self._is_shared and isinstance(array, np.ndarray):
            array = self._array = on_cache_line(array)
        self._is_shared = True
        return array

    def _refuse(self, value: Value, use: str) -> NoReturn:
        scope = current_scope()
        if scope is None or not scope.is_within(self._scope):
            raise escaped(value, self._scope)
        is_index = value.type.dtype.is_integer and use == "a NumPy array"
        hint = "; to index a NumPy array with it, write F.asarray(array)[index]"
        raise CaptureError(
            f"a traced {value.type} has no value until the compiled function is called, so it "
            f"cannot be used as {use}; compute with F, branch with F.where or F.cond, loop with "
            f"F.while_loop, or return it{hint if is_index else ''}"
        )


def read(tensor: TensorStorage, scope: Scope) -> Value:
    """The value of `tensor` in the graph of `scope`; for a buffer, what it holds now."""
    value = tensor._value_in(scope)
    if isinstance(value.type, BufferType):
        return scope.graph.add(BufferLoad(), (value,), user_location()).output
    return value


def snapshot_of(array: Memory) -> Array:
    """A copy of `array` on the host that nothing will write while others hold it."""
    as_dtype(array.dtype)
    scope = current_scope()
    if scope is not None:
        return scope.capture.snapshot(array)
    return dense_copy(array) if isinstance(array, np.ndarray) else array.to_host()
