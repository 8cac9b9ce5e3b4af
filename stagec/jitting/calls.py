"""One call of a jitted function, taken apart into its signature and its data."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stagec.errors import InvalidTypeError
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.staging import common_device, trace_entry
from stagec.ir.graph import Module
from stagec.ir.types import HOST, BufferType, DeviceRef, ShapedType, TensorType
from stagec.jitting.assumptions import Assumptions
from stagec.jitting.options import ArgumentOptions
from stagec.jitting.scalars import Scalar, carrier_of
from stagec.runtime.arrays import is_array
from stagec.runtime.calling import trees
from stagec.runtime.calling.signature import Signature, argument_paths
from stagec.runtime.calling.statics import Static
from stagec.runtime.placement import memory_in


def _is_data(value: object) -> bool:
    return is_array(value) or carrier_of(value) is not None


class JitCall:
    """The leaves of a call are its arrays and its numbers. Each is a parameter of the program."""

    def __init__(
        self, options: ArgumentOptions, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._by_position = [options.name_at(position) for position in range(len(args))]
        self._trees: dict[str, trees.Tree] = {}
        #: For each leaf: what the program gets, and the kind, dtype and shape that it is staged as.
        self.inputs: list[Any] = []
        self._layouts: list[tuple[type[ShapedType], Any, Any]] = []
        #: The leaves that are numbers, by position.
        self.numbers: dict[int, Any] = {}
        #: Where the leaves are, by position. Numbers and host arrays go wherever the others are.
        self._devices: dict[int, DeviceRef] = {}
        for name, value in [*zip(self._by_position, args, strict=True), *kwargs.items()]:
            self._trees[name], leaves = trees.flatten(
                value, is_array if name in options.static else _is_data
            )
            for leaf in leaves:
                self._add(leaf, name, options)
        #: All of the signature but the values of the pinned numbers.
        self.form: Hashable = (
            len(args),
            *self._trees.items(),
            *self._layouts,
            *set(self._devices.values()) - {HOST},
        )

    def _add(self, leaf: Any, name: str, options: ArgumentOptions) -> None:
        if (carrier := carrier_of(leaf)) is not None:
            self.numbers[len(self.inputs)] = leaf
            self.inputs.append(np.array(leaf, carrier.dtype))
            self._layouts.append((TensorType, type(leaf), None))
            return
        if name in options.static:
            raise InvalidTypeError(f"argument {name} is static, so it cannot hold an array")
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
            for position, spec in enumerate(self._specs().values())
        ]
        remaining = iter(leaves)
        parts = (p for name, tree in self._trees.items() for p in _parts(tree, name, remaining))
        gpus = [str(device) for device in self._devices.values() if device != HOST]
        return dict(parts) | ({"the GPU": gpus[0]} if gpus else {})

    def _specs(self) -> dict[str, ShapedType]:
        specs: dict[str, ShapedType] = {}
        paths = argument_paths(self._trees)
        device = common_device({paths[i]: device for i, device in self._devices.items()})
        for path, given, (kind, _, shape) in zip(paths, self.inputs, self._layouts, strict=True):
            unique_path = f"{path}#{len(specs)}" if path in specs else path
            try:
                specs[unique_path] = kind(given.dtype, shape or (), device)
            except InvalidTypeError as error:
                raise InvalidTypeError(f"argument {path}: {error.message}") from None
        return specs

    def trace(
        self, fn: Callable[..., Any], name: str, allow_subgraphs: bool, pinned: set[int]
    ) -> tuple[Module, Signature, Assumptions]:
        """The program, which takes `inputs`. Adds the numbers whose values it used to `pinned`.

        Code that refuses a traced number is tried again with the ints as they are, then with all.
        """
        integers = {i for i in self.numbers if self.inputs[i].dtype.kind == "i"}
        for fallback in (integers, set(self.numbers)):
            if not fallback <= pinned:
                try:
                    return self._trace_once(fn, name, allow_subgraphs, pinned)
                except Exception:  # If the numbers were not the cause, the last try raises it too.
                    pinned |= fallback
        return self._trace_once(fn, name, allow_subgraphs, pinned)

    def _trace_once(
        self, fn: Callable[..., Any], name: str, allow_subgraphs: bool, pinned: set[int]
    ) -> tuple[Module, Signature, Assumptions]:
        assumptions = Assumptions()

        def on_leaves(**parameters: Tensor) -> Any:
            leaves: list[Any] = list(parameters.values())
            for i, number in self.numbers.items():
                if i in pinned:
                    leaves[i] = number
                else:
                    leaves[i] = Scalar.of_argument(leaves[i], number, i, pinned, assumptions)
            remaining = iter(leaves)
            values = {key: trees.unflatten(tree, remaining) for key, tree in self._trees.items()}
            args = [values.pop(key) for key in self._by_position]
            return fn(*args, **values)

        module, by_keyword = trace_entry(on_leaves, name, allow_subgraphs, (), self._specs())
        signature = replace(by_keyword, positional_count=len(self.inputs))
        return replace(module, signature=signature.to_json()), signature, assumptions


def _parts(tree: trees.Tree, path: str, leaves: Iterator[str]) -> Iterator[tuple[str, str]]:
    if tree is None:
        yield path, next(leaves)
    elif isinstance(tree, Static):
        yield path, repr(tree) if tree.is_plain else f"{tree.text} at {id(tree.value):#x}"
    else:
        entries = list(tree.keys) if tree.keys else len(tree.children)
        yield path, f"a {tree.cls.__name__} of {entries}"
        for position, child in enumerate(tree.children):
            yield from _parts(child, path + trees.step_to(tree, position), leaves)


def explain(new: Mapping[str, str], earlier: Collection[Mapping[str, str]]) -> str:
    """How a described signature differs from the most similar of the `earlier` ones."""
    if not earlier:
        return "it is the first call"
    changes = min((_changes(old, new) for old in reversed(list(earlier))), key=len)
    return "; ".join(changes) or "its program was dropped, or the arguments are passed differently"


def _changes(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [
        f"{path} is {new.get(path, 'absent')}, and was {old.get(path, 'absent')}"
        for path in {**new, **old}
        if new.get(path) != old.get(path)
    ]
