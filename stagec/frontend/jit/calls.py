"""One call of a jitted function, taken apart into its signature and its data."""

from __future__ import annotations

import enum
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from types import NoneType
from typing import Any

import numpy as np

from stagec.errors import InvalidTypeError
from stagec.frontend.jit.options import ArgumentOptions
from stagec.frontend.jit.scalars import carrier_of
from stagec.frontend.state.arrays import is_jax
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.keys import objects_in
from stagec.frontend.tracing.staging import common_device
from stagec.ir.types import HOST, BufferType, DeviceRef, ShapedType, TensorType
from stagec.runtime.arrays import is_array
from stagec.runtime.calling import trees
from stagec.runtime.calling.signature import argument_paths
from stagec.runtime.calling.statics import Static, plain_text
from stagec.runtime.placement import memory_in

_SIMPLE = frozenset({NoneType, bool, int, float, str})
_BUILT_IN = _SIMPLE | {tuple, list, dict}


def _is_object(value: object) -> bool:
    """Whether a value that is no container is more than its type and its bits."""
    is_simple = type(value) in _SIMPLE or isinstance(value, enum.Enum)
    return not is_simple and plain_text(value) is None


def _is_immutable(array: object) -> bool:
    return array._is_number and not array.shape if isinstance(array, Tensor) else is_jax(array)


class JitCall:
    """The arrays and the numbers of a call are its *inputs*: the parameters of the program."""

    def __init__(
        self, options: ArgumentOptions, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self.arguments = tuple(args), dict(kwargs)
        self._by_position = [options.name_at(position) for position in range(len(args))]
        self._trees: dict[str, trees.Tree] = {}
        #: For each leaf: what the program gets, and the kind, dtype and shape that it is staged as.
        self.inputs: list[Any] = []
        self._layouts: list[tuple[type[ShapedType], Any, Any]] = []
        #: The leaves that are numbers, by position.
        self.numbers: dict[int, Any] = {}
        #: The positions of the arrays that `+=` replaces and does not write, such as JAX's.
        self.immutable: list[int] = []
        #: The leaves that are no data. They are a part of the function's state.
        self.objects: list[Any] = []
        self._is_object: list[bool] = []
        #: Whether a class or a key of a container may be a part of the state too.
        self._has_more = False
        #: Where the leaves are, by position. Numbers and host arrays go wherever the others are.
        self._devices: dict[int, DeviceRef] = {}
        for name, value in [*zip(self._by_position, args, strict=True), *kwargs.items()]:
            self._trees[name], _ = trees.flatten(value, partial(self._take, name, options))
        #: Whether each argument is one leaf, and is passed by position.
        self.is_flat = not kwargs and all(tree is None for tree in self._trees.values())
        #: All of the signature but the values of the pinned numbers.
        self.form: Hashable = (
            len(args),
            *self._trees.items(),
            *self._layouts,
            tuple(self._is_object),
            tuple(self.immutable),
            *set(self._devices.values()) - {HOST},
        )

    def _take(self, name: str, options: ArgumentOptions, value: Any) -> bool:
        """Notes a part of the argument `name`, and says whether it is a leaf."""
        count = len(self.objects)
        carrier = carrier_of(value)
        if carrier is None and is_array(value):
            self._add_array(value, name, options)
        elif carrier is not None and name not in options.static:
            self.numbers[len(self.inputs)] = value
            self.inputs.append(np.array(value, carrier.dtype))
            self._layouts.append((TensorType, type(value), None))
        elif trees.kind_of(value) is None and _is_object(value):
            self.objects.append(value)
        else:
            self._has_more |= type(value) not in _BUILT_IN or (
                type(value) is dict and not _SIMPLE.issuperset(map(type, value))
            )
            return False
        self._is_object.append(len(self.objects) > count)
        return True

    def _add_array(self, leaf: Any, name: str, options: ArgumentOptions) -> None:
        if name in options.static:
            raise InvalidTypeError(f"argument {name} is static, so it cannot hold an array")
        if name not in options.buffers and _is_immutable(leaf):
            self.immutable.append(len(self.inputs))
        array = leaf if isinstance(leaf, Tensor) else memory_in(leaf, f"argument {name}")
        if not isinstance(array, np.ndarray):
            self._devices[len(self.inputs)] = array.device
        dtype = array.dtype.dtype if isinstance(array, Tensor) else array.dtype
        shape = options.shape_of(array.shape, name) if name in options.dims else array.shape
        self.inputs.append(array)
        self._layouts.append((BufferType if name in options.buffers else TensorType, dtype, shape))

    def key(self, pinned: Collection[int]) -> Hashable:
        """The signature, if the numbers at these positions are a part of it."""
        return self.form, *[(i, Static(self.numbers[i])) for i in sorted(pinned)]

    def describe(self, pinned: Collection[int]) -> dict[str, str]:
        """The signature in words, by the path of each part of the arguments."""
        leaves = [
            repr(self.numbers[position])
            if position in pinned
            else f"any {type(self.numbers[position]).__name__}"
            if position in self.numbers
            else str(spec)
            for position, spec in enumerate(self.specs().values())
        ]
        remaining = self._merged(leaves, [f"a {type(each).__name__}" for each in self.objects])
        parts = (p for name, tree in self._trees.items() for p in _parts(tree, name, remaining))
        gpus = [str(device) for device in self._devices.values() if device != HOST]
        return dict(parts) | ({"the GPU": gpus[0]} if gpus else {})

    def specs(self, buffers: Collection[int] = ()) -> dict[str, ShapedType]:
        """The types of the inputs by their paths, with buffers at these further positions."""
        specs: dict[str, ShapedType] = {}
        every = zip(argument_paths(self._trees), self._is_object, strict=True)
        paths = [path for path, is_object in every if not is_object]
        device = common_device({paths[i]: device for i, device in self._devices.items()})
        for path, given, (kind, _, shape) in zip(paths, self.inputs, self._layouts, strict=True):
            unique_path = f"{path}#{len(specs)}" if path in specs else path
            kind = BufferType if len(specs) in buffers else kind
            try:
                specs[unique_path] = kind(given.dtype, shape or (), device)
            except InvalidTypeError as error:
                raise InvalidTypeError(f"argument {path}: {error.message}") from None
        return specs

    def rebuilt(self, leaves: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with `leaves` in place of their arrays and numbers."""
        remaining = self._merged(leaves, self.objects)
        values = {name: trees.unflatten(tree, remaining) for name, tree in self._trees.items()}
        return [values.pop(name) for name in self._by_position], values

    def identities(self) -> tuple[int, ...]:
        """Those of the `roots`."""
        values = [value for _, value in self.roots()] if self._has_more else self.objects
        return tuple(map(id, values))

    def roots(self) -> list[tuple[str, object]]:
        """The objects among the arguments, and the keys and classes of their containers."""
        paths = zip(argument_paths(self._trees), self._is_object, strict=True)
        named = zip((path for path, is_object in paths if is_object), self.objects, strict=True)
        rest = ((name, value) for name, tree in self._trees.items() for value in objects_in(tree))
        return [*named, *rest]

    def _merged(self, data: Iterable[Any], objects: Iterable[Any]) -> Iterator[Any]:
        sources = iter(data), iter(objects)
        return (next(sources[is_object]) for is_object in self._is_object)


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
