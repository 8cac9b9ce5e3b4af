"""Lists of layers. Layers that trace alike share one body, each with its own weights."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, SupportsIndex, TypeAlias, TypeGuard, cast, overload

from stagec.errors import InvalidTypeError, OutOfRangeError
from stagec.frontend.hints import MODULE_HINTS, unknown_name
from stagec.frontend.tensor import Tensor
from stagec.nn.module import Module
from stagec.nn.weightless import Weightless

Layer: TypeAlias = Callable[..., Any]


class _LayerList(Module):
    """Layers in order, each named by its position unless it was given a name."""

    def __init__(self, layers: Mapping[str, Layer]) -> None:
        self._by_name = {name: _checked(layer) for name, layer in layers.items()}

    def append(self, layer: Layer) -> Self:
        """Adds a layer at the end."""
        number = len(self)
        while str(number) in self._by_name:
            number += 1
        self._by_name[str(number)] = _checked(layer)
        return self

    def extend(self, layers: Iterable[Layer]) -> Self:
        """Adds layers at the end."""
        for layer in list(layers):
            self.append(layer)
        return self

    def __len__(self) -> int:
        return len(self._by_name)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._by_name.values())

    @overload
    def __getitem__(self, index: slice) -> Self: ...

    @overload
    def __getitem__(self, index: SupportsIndex) -> Any: ...

    def __getitem__(self, index: slice | SupportsIndex) -> Any:
        if isinstance(index, slice):
            return self._with_layers(dict(list(self._by_name.items())[index]))
        return self._by_name[self._name_at(index)]

    def __setitem__(self, index: SupportsIndex, layer: Layer) -> None:
        self._by_name[self._name_at(index)] = _checked(layer)

    def _name_at(self, index: SupportsIndex) -> str:
        try:
            return list(self._by_name)[operator.index(index)]
        except TypeError:
            raise InvalidTypeError(f"a layer is chosen by a Python int, not by {index!r}") from None
        except IndexError:
            raise OutOfRangeError(f"there is no layer {index} in a list of {len(self)}") from None

    def _with_layers(self, layers: dict[str, Layer]) -> Any:
        """The list that a slice gives."""
        raise NotImplementedError

    def _members(self) -> Iterable[tuple[str, object]]:
        others = [(name, value) for name, value in vars(self).items() if name != "_by_name"]
        return [*self._by_name.items(), *others]


class ModuleList(_LayerList):
    """A list of modules, in which those that trace alike share one compiled body.

    It supports `len`, iteration, indexing, slicing, assignment to an index, `append` and `extend`.

    Each call of a listed module is a site of a shared body, with the module's path as its prefix.
    That holds for `forward`, and for any other method that is given a tensor. The built-in layers
    that never have weights, such as `ReLU`, stay inline.
    """

    def __init__(self, modules: Iterable[Layer] | None = None) -> None:
        if not isinstance(modules, Iterable | None):
            raise InvalidTypeError(f"ModuleList takes a list of modules, not {modules!r}")
        super().__init__({})
        self.extend(() if modules is None else modules)

    def _with_layers(self, layers: dict[str, Layer]) -> ModuleList:
        return ModuleList(layers.values())

    def _layers(self) -> Iterable[object]:
        return [layer for layer in self if _may_be_site(layer)]


class Sequential(_LayerList):
    """Applies modules or plain functions in turn, and is otherwise a list like `ModuleList`.

    It takes the layers one by one, or one dict of named layers, which are then its attributes. A
    module shares a body only if another has its class and weight shapes. Otherwise it stays inline,
    where it can fuse with its neighbours.
    """

    def __init__(self, *layers: Layer | Mapping[str, Layer]) -> None:
        if len(layers) == 1 and isinstance(layers[0], Mapping):
            super().__init__(layers[0])
        else:
            super().__init__({str(i): _checked(layer) for i, layer in enumerate(layers)})

    def forward(self, x: Any) -> Tensor:
        for layer in self:
            x = layer(x)
        return cast(Tensor, x)  # Layers may pass on anything, but nearly all end in a tensor.

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["_by_name"][name]
        except KeyError:
            raise unknown_name(type(self).__name__, name, MODULE_HINTS.get(name)) from None

    def _with_layers(self, layers: dict[str, Layer]) -> Sequential:
        return Sequential(layers)

    def _layers(self) -> Iterable[object]:
        """Only layers with a like one. A unique layer stays inline, to fuse with its neighbours."""
        classes = Counter(map(type, self))
        repeated = [layer for layer in self if _may_be_site(layer) and classes[type(layer)] > 1]
        structures = [(layer, _structure(layer)) for layer in repeated]
        counts = Counter(structure for _, structure in structures)
        return [layer for layer, structure in structures if counts[structure] > 1]


def _may_be_site(layer: object) -> TypeGuard[Module]:
    return isinstance(layer, Module) and not isinstance(layer, Weightless)


def _structure(layer: Module) -> tuple[object, ...]:
    """What two layers must have in common to be worth tracing as bodies."""
    return type(layer), tuple((name, weight.type) for name, weight in layer.named_parameters())


def _checked(layer: object) -> Layer:
    if isinstance(layer, type):
        raise InvalidTypeError(f"a layer is an instance, not the class {layer.__name__} itself")
    if not callable(layer):
        raise InvalidTypeError(f"a layer is a module or a function, not {layer!r}")
    return layer
