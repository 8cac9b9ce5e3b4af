"""What a tensor holds: a traced value, or memory and the rules for reading and writing it."""

from __future__ import annotations

from typing import NoReturn

import numpy as np

from stagec.errors import CaptureError
from stagec.frontend.lazy.cells import Cell
from stagec.frontend.lazy.evaluation import compute, release
from stagec.frontend.tracing.capture import Scope, current_scope, escaped
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import Array, DType, as_dtype
from stagec.ir.graph import Value
from stagec.ir.types import HOST, BufferType, DeviceRef, ShapedType, TensorType
from stagec.runtime.arrays import aligned, dense_copy
from stagec.runtime.placement import Memory, copy_of, device_of, is_writable, mixed_devices, on_host
from stagec.support.forks import lock_freed_by_fork

#: Keeps two threads from giving one tensor two cells, of which a write would know only one.
_first_use = lock_freed_by_fork()


class Contents:
    """The state of a `Tensor`, and its type.

    A concrete tensor is *pending* until its value is read. Then its memory is its own, or *shared*
    with another library through DLPack, or *frozen*: read-only, so that snapshots can use it too,
    and copied before the next write.
    """

    __slots__ = (
        "__weakref__",
        "_array",
        "_cell",
        "_is_derived",
        "_is_shared",
        "_scope",
        "_traced_value",
    )

    #: The value in the graph, or None for a concrete tensor.
    _traced_value: Value | None
    _scope: Scope
    #: A concrete tensor has an array, or a cell, or both if the cell holds that same array.
    _array: Memory | None
    _cell: Cell | None
    _is_shared: bool
    #: Set only by `temporaries.derived`.
    _is_derived: bool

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
        cell = self._cell
        return self._memory().shape if cell is None else cell.layout[1]

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        if self._traced_value is not None:
            return self._traced_value.type.dtype
        cell = self._cell
        return as_dtype(self._memory().dtype) if cell is None else cell.layout[0]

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
        """Where the tensor lives."""
        if self._traced_value is not None:
            return self._scope.capture.device
        cell = self._cell
        return device_of(self._memory()) if cell is None else cell.device or HOST

    @property
    def is_buffer(self) -> bool:
        """Whether this is an argument that was staged as a `BufferType`."""
        return self._traced_value is not None and isinstance(self._traced_value.type, BufferType)

    @property
    def is_pending(self) -> bool:
        """Whether this is a concrete tensor whose value has not been computed yet."""
        cell = self._cell if self._traced_value is None else None
        return cell is not None and cell.array is None

    @property
    def is_shared(self) -> bool:
        """Whether another library or tensor may write this tensor's memory, through DLPack."""
        return self._traced_value is None and self._is_shared

    def _memory(self, use: str = "data") -> Memory:
        """The array behind a concrete tensor, for stagec to read at once and not to keep."""
        if self._traced_value is not None:
            self._refuse(self._traced_value, use)
        if self._array is None:
            cell = self._as_cell()
            if cell.array is None:
                compute([cell])
            assert cell.array is not None
            self._array = cell.array
        return self._array

    def _host_memory(self, use: str = "data") -> Array:
        """Like `_memory`, but a copy if the tensor is on a GPU."""
        return on_host(self._memory(use))

    def _writable_memory(self) -> Memory:
        """The array behind a concrete tensor, for stagec to write, unless its owner forbids it."""
        array, cell = self._memory(), self._cell
        is_frozen = not is_writable(array) and not self._is_shared
        if is_frozen or (cell is not None and not release(cell, self)):
            array = self._array = copy_of(array)
        self._cell = None
        return array

    def _frozen_memory(self) -> Array:
        """The present values of a concrete tensor, in a host array that never changes."""
        array = self._memory()
        if self._is_shared or not isinstance(array, np.ndarray):
            return snapshot_of(array)
        array.flags.writeable = False
        return array

    def _as_cell(self) -> Cell:
        """What stands for a concrete tensor's present value in pending ops.

        That of a shared tensor is good only until others get to run.
        """
        cell = self._cell if self._traced_value is None else None
        if cell is None:
            array = self._memory()
            cell = Cell((as_dtype(array.dtype), array.shape), array, device_of(array))
            if not self._is_shared:
                cell.add_user(self)
                with _first_use:
                    cell = self._cell = self._cell or cell
        return cell

    def _value_in(self, scope: Scope) -> Value:
        """What stands for this tensor in the graph of `scope`."""
        if self._traced_value is not None:
            return scope.lift(self._traced_value, self._scope)
        array, device = self._memory(), scope.capture.device
        if not isinstance(array, np.ndarray) and array.device != device.place:
            raise mixed_devices("the program", device, "a tensor that it uses", array.device)
        return scope.lift_array(self._frozen_memory())

    def _share(self) -> Memory:
        array = self._writable_memory()
        if not self._is_shared and isinstance(array, np.ndarray):
            array = self._array = aligned(array)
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


def snapshot_of(array: Memory) -> Array:
    """A copy of `array` on the host that nothing will write while others hold it."""
    as_dtype(array.dtype)
    scope = current_scope()
    if scope is not None:
        return scope.capture.snapshots.take(array)
    return dense_copy(array) if isinstance(array, np.ndarray) else array.to_host()
