"""Takes a call of a jitted function apart into its signature and its data, by `jit`'s options."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from types import NoneType
from typing import Any, TypeAlias

import numpy as np

from stagec.errors import AxisError, InvalidTypeError, InvalidValueError
from stagec.frontend.jit.scalars import operand_dtype
from stagec.frontend.state.objects import is_jax
from stagec.frontend.state.walk import Policy, State
from stagec.frontend.state.walker import read_state
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.callables import choose_name, positional_parameters
from stagec.frontend.tracing.capture import current_scope
from stagec.frontend.tracing.containers import MUTABLE_KINDS, ContainerCopies, first_positions
from stagec.frontend.tracing.staging import common_device
from stagec.frontend.tracing.static_objects import objects_in
from stagec.ir.dims import Shape, Size
from stagec.ir.types import HOST, BufferType, DeviceRef, ShapedType, SizeLike, TensorType, as_size
from stagec.runtime.arrays.host import is_array
from stagec.runtime.arrays.placement import memory_in
from stagec.runtime.calling import trees
from stagec.runtime.calling.signature import argument_paths, unnamed_argument
from stagec.runtime.calling.statics import Static, plain_text

#: Arguments, by position or by name.
Which: TypeAlias = int | str | Iterable[int | str]
#: The sizes of some axes: by the axis's number, or one for each axis with None for a fixed size.
Axes: TypeAlias = Mapping[int, SizeLike] | Sequence[SizeLike | None]
_SIMPLE = frozenset({NoneType, bool, int, float, str})
_BUILT_IN = _SIMPLE | {tuple, list, dict}


class Callee:
    """A jitted function and its options, by argument name so that keywords match positions."""

    def __init__(
        self,
        fn: Callable[..., Any],
        name: str,
        static: Sequence[Which],
        buffers: Which,
        dims: Mapping[Any, Axes],
    ) -> None:
        self.fn, self.name, self._positional = fn, name, positional_parameters(fn)
        self.static = {name for which in static for name in self._names_of(which)}
        self.buffers = set(self._names_of(buffers))
        if not isinstance(dims, Mapping):
            raise InvalidTypeError(
                f"dims maps arguments to axes, as {{'x': {{0: 'batch'}}}} does, not {dims!r}"
            )
        self.dims = {self._name_of(which): _as_axes(axes) for which, axes in dims.items()}
        for name in sorted(self.static & {*self.buffers, *self.dims}):
            raise InvalidValueError(
                f"argument {name} is static, so it is no buffer and has no dims"
            )

    def name_at(self, position: int) -> str:
        """The name of a positional argument."""
        names = self._positional
        return names[position] if position < len(names) else unnamed_argument(position)

    def shape_of(self, shape: Shape, name: str) -> Shape:
        """The shape that an array in the argument `name` is staged with."""
        if current_scope() is not None:
            return shape  # The tensors of a capture have their dims already.
        sizes = list(shape)
        for axis, size in self.dims[name].items():
            if not -len(shape) <= axis < len(shape):
                raise AxisError(f"dims names axis {axis} of {name}, whose rank is {len(shape)}")
            sizes[axis] = size
        return tuple(sizes)

    def _names_of(self, which: Which) -> list[str]:
        if isinstance(which, str) or not isinstance(which, Iterable):
            return [self._name_of(which)]
        return [self._name_of(entry) for entry in which]

    def _name_of(self, which: object) -> str:
        if type(which) not in (int, str):
            raise InvalidTypeError(f"an argument is given by position or by name, not by {which!r}")
        if isinstance(which, str) and self._accepts(**{which: None}):
            return which
        if isinstance(which, int) and which >= 0 and self._accepts(*[None] * (which + 1)):
            return self.name_at(which)
        if which in self._positional:
            return str(which)
        raise InvalidValueError(f"{choose_name(self.fn, None)} has no argument {which!r}")

    def _accepts(self, /, *args: None, **kwargs: None) -> bool:
        try:
            inspect.signature(self.fn, follow_wrapped=False).bind_partial(*args, **kwargs)
        except TypeError:
            return False
        except ValueError:  # It does not tell its parameters.
            pass
        return True


def _as_axes(axes: object) -> dict[int, Size]:
    sizes = dict(enumerate(axes)) if isinstance(axes, list | tuple) else axes
    if not isinstance(sizes, Mapping) or any(type(axis) is not int for axis in sizes):
        raise InvalidTypeError(
            f"the dims of an argument are like {{0: 'batch'}} or ('batch', None), not {axes!r}"
        )
    return {axis: as_size(size) for axis, size in sizes.items() if size is not None}


def _is_object(value: object) -> bool:
    """Whether a value that is no container may hold state, unlike a number or a string."""
    is_simple = type(value) in _SIMPLE or isinstance(value, enum.Enum)
    return not is_simple and plain_text(value) is None


def _is_immutable(array: object) -> bool:
    if isinstance(array, Tensor):
        return array._is_number and not array.shape
    return is_jax(array)


class JitCall:
    """The arrays and the numbers of a call are its *inputs*: the parameters of the program."""

    def __init__(self, callee: Callee, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.callee, self.arguments = callee, (args, kwargs)
        self._by_position = [callee.name_at(position) for position in range(len(args))]
        self._trees: dict[str, trees.Tree] = {}
        #: The caller's own arrays, numbers and other objects, and its mutable containers.
        self.leaves: list[Any] = []
        self.containers: list[Any] = []
        #: What the program gets, and the kind, dtype and shape that each is staged as.
        self.inputs: list[Any] = []
        self._layouts: list[tuple[type[ShapedType], Any, Any]] = []
        #: The inputs that are numbers, by position.
        self.numbers: dict[int, Any] = {}
        #: The positions of the arrays that `+=` replaces and does not write, such as JAX's.
        self.immutable: list[int] = []
        #: The leaves that are no inputs, by their index. They are a part of the function's state.
        self._objects: dict[int, Any] = {}
        #: Whether the state may have further roots, such as the class or a key of a container.
        self._has_more_roots = False
        #: Where the tensors and a GPU's arrays are, by position. Other inputs go where those are.
        self._devices: dict[int, DeviceRef] = {}
        for name, value in [*zip(self._by_position, args, strict=True), *kwargs.items()]:
            self._trees[name], _ = trees.flatten(value, partial(self._take, name))
        #: Whether each argument is one leaf, and is passed by position.
        self.is_flat = not kwargs and not any(self._trees.values())
        #: All of the signature but the values of the specialized numbers.
        self.form: Hashable = (
            len(args),
            *self._trees.items(),
            *self._layouts,
            tuple(self._objects),
            tuple(self.immutable),
            first_positions(self.containers),
            *{device for device in self._devices.values() if device != HOST},
        )

    def _take(self, name: str, value: Any) -> bool:
        """Notes a part of the argument `name`, and says whether it is a leaf."""
        dtype = operand_dtype(value)
        if dtype is None and is_array(value):
            self._add_array(value, name)
        elif dtype is not None and name not in self.callee.static:
            self.numbers[len(self.inputs)] = value
            self.inputs.append(np.array(value, dtype.dtype))
            self._layouts.append((TensorType, type(value), None))
        elif (kind := trees.kind_of(value)) is None and _is_object(value):
            self._objects[len(self.leaves)] = value
        else:
            if kind in MUTABLE_KINDS:
                self.containers.append(value)
            has_odd_keys = type(value) is dict and not _SIMPLE.issuperset(map(type, value))
            self._has_more_roots |= has_odd_keys or type(value) not in _BUILT_IN
            return False
        self.leaves.append(value)
        return True

    def _add_array(self, leaf: Any, name: str) -> None:
        callee = self.callee
        if name in callee.static:
            raise InvalidTypeError(f"argument {name} is static, so it cannot hold an array")
        if name not in callee.buffers and _is_immutable(leaf):
            self.immutable.append(len(self.inputs))
        array = leaf if isinstance(leaf, Tensor) else memory_in(leaf, f"argument {name}")
        if not isinstance(array, np.ndarray):
            self._devices[len(self.inputs)] = array.device
        dtype = array.dtype.dtype if isinstance(array, Tensor) else array.dtype
        shape = callee.shape_of(array.shape, name) if name in callee.dims else array.shape
        self.inputs.append(array)
        self._layouts.append((BufferType if name in callee.buffers else TensorType, dtype, shape))

    def key(self, specialized: Collection[int]) -> Hashable:
        """The signature, if the numbers at these positions are a part of it."""
        if not specialized:
            return self.form
        return self.form, *[(i, Static(self.numbers[i])) for i in sorted(specialized)]

    def describe(self, specialized: Collection[int]) -> dict[str, str]:
        """The signature in words, by the path of each part of the arguments."""
        inputs = [str(spec) for spec in self.specs().values()]
        for position, number in self.numbers.items():
            is_static = position in specialized
            inputs[position] = repr(number) if is_static else f"any {type(number).__name__}"
        remaining = iter(self.leaves_with(inputs, lambda each: f"a {type(each).__name__}"))
        parts = (p for name, tree in self._trees.items() for p in _parts(tree, name, remaining))
        gpus = [str(device) for device in self._devices.values() if device != HOST]
        return dict(parts) | ({"the GPU": gpus[0]} if gpus else {})

    def specs(self, buffers: Collection[int] = ()) -> dict[str, ShapedType]:
        """The types of the inputs by their paths, with buffers at these further positions."""
        specs: dict[str, ShapedType] = {}
        leaf_paths = argument_paths(self._trees)
        paths = [path for index, path in enumerate(leaf_paths) if index not in self._objects]
        device = common_device({paths[i]: device for i, device in self._devices.items()})
        for path, given, (kind, _, shape) in zip(paths, self.inputs, self._layouts, strict=True):
            unique_path = f"{path}#{len(specs)}" if path in specs else path
            kind = BufferType if len(specs) in buffers else kind
            try:
                specs[unique_path] = kind(given.dtype, shape or (), device)
            except InvalidTypeError as error:
                raise InvalidTypeError(f"argument {path}: {error.message}") from None
        return specs

    def rebuilt(
        self, leaves: Iterable[Any], copies: ContainerCopies
    ) -> tuple[list[Any], dict[str, Any]]:
        """The positional and the keyword arguments, with these leaves in these containers."""
        remaining = iter(leaves)
        values = {name: copies.unflatten(tree, remaining) for name, tree in self._trees.items()}
        return [values.pop(name) for name in self._by_position], values

    def leaves_with(
        self, inputs: Iterable[Any], convert: Callable[[Any], Any] = lambda each: each
    ) -> list[Any]:
        """The leaves, with `inputs` in the place of the call's own, and each object converted."""
        remaining, leaves = iter(inputs), enumerate(self.leaves)
        return [convert(leaf) if i in self._objects else next(remaining) for i, leaf in leaves]

    def roots(self) -> list[tuple[str, object]]:
        """The function, the objects among the arguments, and their containers' keys and classes."""
        fn, paths = self.callee.fn, argument_paths(self._trees)
        return [
            (self.callee.name if hasattr(fn, "__name__") else "self", fn),
            *((paths[index], each) for index, each in self._objects.items()),
            *((name, each) for name, tree in self._trees.items() for each in objects_in(tree)),
        ]

    def identities(self) -> tuple[int, ...]:
        """Equal for two calls of one function that have the same `roots`."""
        if self._has_more_roots:
            return tuple([id(value) for _, value in self.roots()])
        return tuple(map(id, self._objects.values()))

    def read_state(self) -> State:
        """All that the function can read in this call, besides the inputs."""
        return read_state(self.roots(), Policy())


def _parts(tree: trees.Tree, path: str, leaves: Iterator[str]) -> Iterator[tuple[str, str]]:
    if tree is None:
        yield path, next(leaves)
    elif isinstance(tree, Static):
        yield path, repr(tree)
    else:
        entries = list(tree.keys) if tree.keys else len(tree.children)
        yield path, f"a {tree.cls.__name__} of {entries}"
        for position, child in enumerate(tree.children):
            yield from _parts(child, path + trees.step_to(tree, position), leaves)
