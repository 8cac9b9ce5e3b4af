"""Traces only the first of several layers that are provably alike."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from types import FunctionType
from typing import Any

from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.bodies import Body
from stagec.frontend.tracing.classes import keeps_state_in_dict
from stagec.frontend.tracing.keys import Doubt, KeyReader
from stagec.frontend.tracing.subgraphs import SharedFunction, as_subgraph
from stagec.ir import dims
from stagec.ir.types import TensorType
from stagec.nn.naming import Naming
from stagec.nn.paths import Part, Place
from stagec.nn.state import StateReader


class SharedLayer(SharedFunction):
    """One call of a layer's method. `name` is the layer's full name, which its prefixes spell."""

    def __init__(
        self,
        method: Callable[..., Any],
        body_name: str,
        prefix: str,
        naming: Naming,
        place: Place,
        name: str,
    ) -> None:
        super().__init__(method, body_name, prefix)
        self._naming, self._layer_name = naming, name
        self._reader = _LayerKeyReader(naming, place)

    def _key_reader(self) -> KeyReader:
        return self._reader

    def _note_reuse(self, body: Body) -> None:
        for path in self._naming.weights_of(body.graph):
            if path in self._reader.parameters:
                self._naming.claim(self._layer_name + path, self._reader.parameters[path])


class _LayerKeyReader(StateReader):
    """Also reads the modules and parameters that lie below one layer, and nowhere else."""

    def __init__(self, naming: Naming, layer: Place) -> None:
        super().__init__()
        self._naming, self._layer = naming, layer
        #: The layer's parameters, by their paths from it.
        self.parameters: dict[str, Part] = {}

    def key(self, value: Any, attributes: Sequence[str] = ()) -> Hashable:
        kind: Any = type(value)
        if kind is TensorType:
            return kind, value.dtype, tuple(map(dims.key_of, value.shape)), value.device
        if issubclass(kind, Part):
            return self._part(value)
        if value is as_subgraph or kind is SharedFunction:
            raise Doubt  # What a user's prefix does to a name depends on the layer's own path.
        if kind is FunctionType and _is_tracked(value):
            return self.key(value.__wrapped__)
        return super().key(value, attributes)

    def _part(self, part: Part) -> Hashable:
        place, layer = self._naming.known_place(part), self._layer
        if place is None or place.is_tied or not self._is_new(part):
            raise Doubt
        kind: Any = type(part)
        is_parameter = issubclass(kind, Tensor)
        if not is_parameter and not keeps_state_in_dict(kind):
            raise Doubt
        if place.model is not layer.model or not place.path.startswith(layer.path):
            raise Doubt
        path = place.path.removeprefix(layer.path)
        if is_parameter:
            self.parameters[path.removesuffix(".")] = part
        variables = object.__getattribute__(part, "__dict__")
        return self._class(kind), path, place.is_layer, self._variables(variables)


def _is_tracked(fn: FunctionType) -> bool:
    """Whether `fn` is the wrapper that `Module` puts around a method, and no user's around that."""
    return "is_tracked" in vars(fn) and fn.__globals__.get("__name__") == "stagec.nn.module"
