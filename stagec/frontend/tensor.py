"""`Tensor`: concrete data, or a value or buffer of the program that is being traced.

`storage.py` has a tensor's state, and `conversions.py` the members that hand its values to others.
This module adds the members that make new tensors, and the quick constructors for stagec's own use.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from stagec.errors import CaptureError, InvalidTypeError, InvalidValueError, Location

# This is the one import of the front end that points upwards: `x + y` is `F.add(x, y)`, and F is
# built on `Tensor`. The package is still empty here, so its functions are looked up on each use.
from stagec.frontend import functions
from stagec.frontend.conversions import Conversions
from stagec.frontend.hints import explaining_calls, tensor_member_hint, unknown_name
from stagec.frontend.lazy.values import LazyValue
from stagec.frontend.storage import read
from stagec.frontend.tracing.capture import Scope, current_scope
from stagec.frontend.views import View
from stagec.ir.dtypes import Array, DType, DTypeLike, as_dtype
from stagec.ir.graph import Value
from stagec.ir.types import HOST, Accelerator, DeviceRef, as_device
from stagec.runtime.arrays.placement import Memory, copy_of, copy_to, memory_in
from stagec.support.process import importing


def function_named(name: str) -> Callable[..., Tensor]:
    """The function of F with this name."""
    function: Callable[..., Tensor] = getattr(functions, name)
    return function


def _binary(name: str) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: function_named(name)(self, other)


def _arithmetic(name: str) -> tuple[Callable[[Tensor, Any], Tensor], ...]:
    """The methods for `x + y`, `y + x` and `x += y`, or the like."""
    return (
        _binary(name),
        lambda self, other: function_named(name)(other, self),
        lambda self, other: functions.buffers.update(self, function_named(name)(self, other)),
    )


def _equality(name: str) -> Callable[[Any, Any], Any]:
    """Leaves `x == None` and the like to Python, so that `x in (None, "all")` works."""

    def compare(self: Tensor, other: Any) -> Any:
        if other is None or other is ... or isinstance(other, str):
            return NotImplemented
        return function_named(name)(self, other)

    return compare


def _method(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, /, *args: Any, **options: Any) -> Tensor:
        return function_named(name)(self, *args, **options)

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"`F.{name}` of this tensor."
    return method


def _gathered(entries: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, ...]:
    """Packs sizes that were given one by one, so that `x.reshape(2, 3)` is `x.reshape((2, 3))`."""
    is_by_keyword = options and not entries
    return entries if len(entries) == 1 or is_by_keyword else (entries,)


class Tensor(Conversions):
    """An array of numbers, either concrete or traced.

    `Tensor(data, dtype=None, device=None)` copies an array, a DLPack object or nested numbers.
    Python floats become float32, and Python ints int64.

    A concrete tensor has a value. Outside a capture, ops on it are recorded, and computed as one
    program when a value is read or `stagec.realize` is called. A traced tensor stands for a value
    of the function that is being staged: its type is known, but reading its value raises
    `CaptureError`. A concrete tensor or an array that a traced function uses enters the program as
    a snapshot.

    Python's operators are the functions of `F`. As in NumPy, subscripts, reshapes and transposes
    are views, and `x[key] = value` and `x += y` write in place.

    `np.asarray(x)` gives a copy, and NumPy's functions take tensors and give arrays.
    `np.from_dlpack(x)` shares the memory, as does `from_dlpack` in PyTorch and JAX. NumPy's cannot
    take bfloat16, for which `np.asarray(x, copy=False)` does the same. `bool(x)`, `int(x)` and
    `float(x)` read a tensor of one element.
    """

    __slots__ = ()

    #: The module `stagec.functional`, which sets this when it is imported.
    _namespace: ClassVar[ModuleType]

    @explaining_calls
    def __init__(
        self, data: Any, dtype: DTypeLike | None = None, device: DeviceRef | None = None
    ) -> None:
        self._traced_value = self._lazy = self._view = None
        self._writes, self._is_shared, self._is_number = 0, False, False
        functions.creation.fill_tensor(self, data, dtype, device)

    @staticmethod
    @explaining_calls
    def from_dlpack(source: object) -> Tensor:
        """A tensor over the memory of an array or another DLPack object, without a copy."""
        array = source._share() if isinstance(source, Tensor) else memory_in(source)
        as_dtype(array.dtype)  # Refuses a dtype that tensors lack.
        tensor = concrete(array.view() if isinstance(array, np.ndarray) else array)
        tensor._is_shared, tensor._is_number = True, False
        return tensor

    @staticmethod
    @explaining_calls
    def zeros(shape: Any, dtype: DTypeLike | None = None, device: Any = None) -> Tensor:
        """A tensor of zeros, float32 by default."""
        return functions.zeros(shape, dtype=dtype, device=device)

    @staticmethod
    @explaining_calls
    def ones(shape: Any, dtype: DTypeLike | None = None, device: Any = None) -> Tensor:
        """A tensor of ones, float32 by default."""
        return functions.ones(shape, dtype=dtype, device=device)

    @staticmethod
    @explaining_calls
    def full(
        shape: Any, fill_value: Any, dtype: DTypeLike | None = None, device: Any = None
    ) -> Tensor:
        """A tensor that holds `fill_value` everywhere."""
        return functions.full(shape, fill_value, dtype=dtype, device=device)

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
        return functions.arange(start, stop, step, dtype=dtype, device=device)

    @property
    def T(self) -> Tensor:
        """A view of the tensor with its axes in reverse order."""
        return self.permute(tuple(reversed(range(self.ndim))))

    @property
    def mT(self) -> Tensor:
        """A view of the tensor with its last two axes swapped."""
        return functions.matrix_transpose(self)

    @property
    def at(self) -> functions.updates.Positions:
        """`x.at[key].set(value)` is a copy of `x` in which `x[key]` is `value`, as in JAX.

        `add`, `multiply`, `min` and `max` combine `value` with what is there, once for each time
        that `key` names an element. After `set`, the last value for an element stays. `get()` is a
        copy of `x[key]`. An index that is out of range raises `IndexError`.
        """
        return functions.updates.Positions(self)

    @explaining_calls
    def to(self, device: DeviceRef) -> Tensor:
        """The value on `device`, as a tensor that later writes to this one do not change.

        A traced tensor cannot move, since a program runs on one device. `to_device` is the Array
        API's name for this method.
        """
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

        With None, it stays on its device. A value that has no device yet then goes to the host.
        """
        check_device(device)
        if self._traced_value is not None or current_scope() is not None:
            return self
        lazy = self._as_lazy()
        place = (device or lazy.device or HOST).place
        if lazy.device == place:
            return self
        operands = lazy.operands  # Another thread may compute the value, and so drop these.
        if lazy.device is not None or lazy.array is not None:
            return self._like(concrete(copy_to(self._memory(), place)))
        if isinstance(place, Accelerator):
            with importing:
                from stagec.runtime.cuda.devices import driver_for

            driver_for(place.id)  # A missing GPU is reported at this line.
        placed = LazyValue.pending(lazy.op, operands, lazy.fixed_type)
        placed.device, placed.location = place, lazy.location
        return self._like(lazy_tensor(placed))

    def reshape(self, /, *entries: Any, **options: Any) -> Tensor:
        """`F.reshape` of this tensor, given a shape or its sizes one by one."""
        return functions.reshape(self, *_gathered(entries, options), **options)

    def permute(self, /, *entries: Any, **options: Any) -> Tensor:
        """`F.permute_dims` of this tensor, given a sequence of axes or its entries one by one."""
        return functions.permute_dims(self, *_gathered(entries, options), **options)

    astype = _method("astype")
    broadcast_to = _method("broadcast_to")
    transpose = _method("transpose")
    swapaxes = _method("swapaxes")
    flatten = _method("flatten")
    squeeze = _method("squeeze")
    unsqueeze = _method("expand_dims")
    clip = _method("clip")

    all = _method("all")
    any = _method("any")
    argmax = _method("argmax")
    argmin = _method("argmin")
    max = _method("max")
    mean = _method("mean")
    min = _method("min")
    prod = _method("prod")
    std = _method("std")
    sum = _method("sum")
    var = _method("var")

    __neg__ = _method("negative")
    __pos__ = _method("positive")
    __abs__ = _method("abs")
    __invert__ = _method("bitwise_invert")

    __add__, __radd__, __iadd__ = _arithmetic("add")
    __sub__, __rsub__, __isub__ = _arithmetic("subtract")
    __mul__, __rmul__, __imul__ = _arithmetic("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic("floor_divide")
    __mod__, __rmod__, __imod__ = _arithmetic("remainder")
    __pow__, __rpow__, __ipow__ = _arithmetic("pow")
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic("matmul")
    __and__, __rand__, __iand__ = _arithmetic("bitwise_and")
    __or__, __ror__, __ior__ = _arithmetic("bitwise_or")
    __xor__, __rxor__, __ixor__ = _arithmetic("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _arithmetic("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _arithmetic("bitwise_right_shift")

    __lt__ = _binary("less")
    __le__ = _binary("less_equal")
    __gt__ = _binary("greater")
    __ge__ = _binary("greater_equal")
    __eq__ = _equality("equal")
    __ne__ = _equality("not_equal")
    __hash__ = object.__hash__

    def __contains__(self, value: Any) -> bool:
        return bool(functions.any(functions.equal(self, value)))

    def __getitem__(self, key: Any) -> Tensor:
        return functions.subscripts.get_item(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        functions.subscripts.assign_item(self, key, value)

    def __len__(self) -> int:
        if not self.shape:
            raise InvalidTypeError("a tensor of rank 0 has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        version = self._namespace.__array_api_version__
        if api_version not in (None, version):
            raise InvalidValueError(f"F follows the standard of {version}, not {api_version!r}")
        return self._namespace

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
            raise unknown_name("a tensor", name, tensor_member_hint(name, self._namespace.__all__))

    def _present_value(self) -> Tensor:
        """A tensor with the present value of this one. A later write to either misses the other."""
        scope = current_scope()
        if self._is_concrete:
            if not self.is_shared:
                return self._like(made_in(scope, lazy_tensor(self._as_lazy())))
            memory = self._frozen_memory() if self.device == HOST else copy_of(self._memory())
            return self._like(made_in(scope, concrete(memory)))
        if scope is None:
            return self  # Whatever reads it will raise.
        return self._like(traced(read(self, scope), scope))

    def _like(self, copy: Tensor) -> Tensor:
        """Makes a copy of this tensor behave as it does under `+=`."""
        copy._is_number = self._is_number
        return copy


def concrete(array: Memory) -> Tensor:
    """The tensor that takes over `array`, which nothing else may write."""
    tensor = object.__new__(Tensor)
    tensor._traced_value = tensor._lazy = tensor._view = None
    tensor._array, tensor._is_shared = array, False
    tensor._writes, tensor._is_number = 0, True
    return tensor


def lazy_tensor(lazy: LazyValue, kind: type[Tensor] = Tensor) -> Tensor:
    """A concrete tensor that holds a lazy value."""
    tensor = object.__new__(kind)
    tensor._traced_value = tensor._array = tensor._view = None
    tensor._lazy, tensor._is_shared = lazy, False
    tensor._writes, tensor._is_number = 0, True
    lazy.add_user(tensor)
    return tensor


def placeless(array: Array) -> Tensor:
    """Like `concrete`, for a host array that goes to the device of the tensors it meets."""
    lazy = LazyValue((as_dtype(array.dtype), array.shape), array)
    return made_in(current_scope(), lazy_tensor(lazy))


def made_in(scope: Scope | None, tensor: Tensor) -> Tensor:
    """Notes that `scope` has made a concrete tensor, so that its code may write the tensor."""
    if scope is not None:
        scope.note_concrete(tensor)
    return tensor


def traced(value: Value, scope: Scope) -> Tensor:
    """The tensor for a value in the graph of `scope`."""
    tensor = object.__new__(Tensor)
    tensor._traced_value, tensor._scope, tensor._view = value, scope, None
    tensor._writes, tensor._is_number = 0, True
    return tensor


def concrete_view(view: View[Tensor]) -> Tensor:
    """A view of a concrete base. It reads nothing until it is used."""
    tensor = object.__new__(Tensor)
    tensor._traced_value = tensor._array = tensor._lazy = None
    tensor._view, tensor._is_number = view, False
    return tensor


def traced_view(value: Value, scope: Scope, view: View[Tensor] | None) -> Tensor:
    """The tensor for `value`, which is what `view` holds now, or with None a copy."""
    tensor = traced(value, scope)
    if view is not None:
        tensor._view = View(view.base, view.steps, view.base._stamp_in(scope))
        tensor._is_number = False
    return tensor


def memory_of_buffers(leaves: Sequence[Any], buffers: Sequence[int]) -> list[Any]:
    """The arguments of a call, ready for it to write those at the positions `buffers`.

    Each tensor that shares its base with a buffer is replaced by one that lies directly over its
    part of the base's memory, so that the call can see which arguments overlap.
    """
    bases = {id(leaves[i]._base) for i in buffers if isinstance(leaves[i], Tensor)}
    return [
        concrete(leaf._writable_memory())
        if isinstance(leaf, Tensor) and id(leaf._base) in bases
        else leaf
        for leaf in leaves
    ]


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
