"""Gives each parameter its weight's name while a program is traced.

The model is the outermost module whose attributes or methods the traced function has used.
`find_places` gives the attribute path of each of its modules and parameters. A weight's name is
that path. If the user calls a module through `as_subgraph`, the prefix goes into the name at that
module, unless it only repeats the module's path.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from types import NoneType
from typing import NamedTuple
from weakref import WeakKeyDictionary

from stagec.errors import InvalidValueError, WeightError
from stagec.frontend.tracing.capture import Capture, OpenSite, Scope, tracing
from stagec.frontend.tracing.emit import constant_external
from stagec.frontend.tracing.subgraphs import SharedFunction
from stagec.ir.graph import Graph, Value
from stagec.ir.limits import MAX_MODULE_DEPTH
from stagec.ir.types import TensorType

_SCALARS = frozenset({NoneType, bool, int, float, str})


class Part:
    """A module or a parameter."""

    def _members(self) -> Iterable[tuple[str, object]]:
        """What this holds, by name."""
        return ()

    def _layers(self) -> Iterable[object]:
        """The members whose calls become sites of shared bodies."""
        return ()


@dataclass
class Place:
    """Where a part lies in a model."""

    part: Part
    model: Part
    #: The names that lead to the part, each followed by a dot. Empty for the model itself.
    path: str
    #: Whether a list holds the part as one of its layers.
    is_layer: bool = False
    #: Whether a layer reaches the part by a second path.
    is_tied: bool = False


def find_places(model: Part, marks_layers: bool = True) -> dict[int, Place]:
    """The place of each part of `model` by its `id`, in the order in which they were assigned.

    Without `marks_layers`, only the paths are set. `Sequential` needs those to choose its layers.
    """
    places: dict[int, Place] = {}

    def visit(part: Part, path: str, in_layer: bool, ancestors: set[int]) -> None:
        if id(part) in ancestors:
            return
        if len(ancestors) > MAX_MODULE_DEPTH:
            raise InvalidValueError(f"modules nest more than {MAX_MODULE_DEPTH} deep")
        is_new = id(part) not in places
        place = places.setdefault(id(part), Place(part, model, path))
        if not is_new and (place.is_tied or not in_layer):
            return
        place.is_tied = not is_new
        members = list(_parts_in(part._members(), set()))
        if not members:
            return
        layers = set(map(id, part._layers() if marks_layers else ()))
        lineage = ancestors | {id(part)}
        for name, member in members:
            is_layer = id(member) in layers
            visit(member, f"{path}{name}.", in_layer or is_layer, lineage)
            places[id(member)].is_layer |= is_layer

    visit(model, "", False, set())
    return places


def _parts_in(
    members: Iterable[tuple[object, object]], containers: set[int]
) -> Iterator[tuple[str, Part]]:
    """The parts among `members`, also inside lists, tuples, dicts and `as_subgraph` wrappers."""
    for name, member in members:
        if type(member) in _SCALARS:
            continue
        while type(member) is SharedFunction:
            member = vars(member)["__wrapped__"]
        if isinstance(member, Part):
            yield str(name), member
        elif isinstance(member, list | tuple | dict) and id(member) not in containers:
            entries = member.items() if isinstance(member, dict) else enumerate(member)
            for inner_name, part in _parts_in(entries, containers | {id(member)}):
                yield f"{name}.{inner_name}", part


#: An unknown module may be one that a known model has gained. The models that were used since the
#: last search, and at least this many, are searched for it before it counts as a model itself.
_RECENT_MODELS = 8


class _Running(NamedTuple):
    """A module whose method is being traced, its full name, and how many sites enclose it."""

    place: Place
    name: str
    depth: int


class Naming:
    """What one capture knows of the modules that it has met."""

    def __init__(self) -> None:
        self._touched: dict[int, Part] = {}
        self._places: dict[int, Place] = {}
        #: The known models, the most recently used last.
        self._models: OrderedDict[int, Part] = OrderedDict()
        self._used_since_search: set[int] = set()
        self._running: list[_Running] = []
        self._owners: dict[str, Part] = {}
        self._values: dict[tuple[Graph, str], Value] = {}

    def touch(self, module: Part) -> None:
        """Notes a module that may turn out to be a model. It may still be under construction."""
        if id(module) not in self._places:
            self._touched[id(module)] = module
        else:
            model = id(self._places[id(module)].model)
            self._models.move_to_end(model)
            self._used_since_search.add(model)

    def place_of(self, part: Part) -> Place:
        """Where `part` lies in the first model that holds it."""
        for count in (max(_RECENT_MODELS, len(self._used_since_search)), None):
            if id(part) not in self._places:
                self._find_models(dict(islice(reversed(self._models.items()), count)))
        if id(part) not in self._places:
            raise WeightError(
                f"{part!r} has no name, since no module that the staged function uses holds it; "
                "assign it to an attribute of a module, and read it from there"
            )
        return self._places[id(part)]

    def _find_models(self, known: dict[int, Part]) -> None:
        """Adds each touched module that no other holds, and what the `known` models have gained."""
        models = dict(reversed(known.items()))
        trees = {key: find_places(module) for key, module in (models | self._touched).items()}
        self._used_since_search.clear()  # The search has touched them too.
        held = set[int]()
        for holder, tree in trees.items():
            # Modules that hold each other, as by a link to a parent, do not count as held.
            held.update(key for key in tree if key in trees and holder not in trees[key])
        for key, tree in trees.items():
            if key not in held and (key in models or key in self._touched):
                self._models.setdefault(key, tree[key].part)
                self._add_model(tree)

    def _add_model(self, places: dict[int, Place]) -> None:
        for key, place in places.items():
            known = self._places.setdefault(key, place)
            self._touched.pop(key, None)
            if place.path and not known.path:
                raise WeightError(
                    f"a {type(place.part).__name__} was used as a model of its own, and then as "
                    f"{place.path[:-1]!r} of a {type(place.model).__name__}; reach it through "
                    "that module inside the staged function, so that its weights have one name"
                )

    def name_of(self, place: Place, sites: Sequence[OpenSite]) -> str:
        """The full name of a part, followed by a dot unless it is empty."""
        depth = self._running[-1].depth if self._running else 0
        prefixes = [site.prefix for site in sites[depth:]]
        callers = [caller for caller in self._running if caller.place.model is place.model]
        if not callers:
            return _added_prefix(prefixes, place.path) + place.path
        caller = callers[-1]
        if not place.path.startswith(caller.place.path):
            outermost = callers[0]
            return outermost.name.removesuffix(outermost.place.path) + place.path
        rest = place.path.removeprefix(caller.place.path)
        return caller.name + _added_prefix(prefixes, rest, place.path) + rest

    def is_running(self, module: Part) -> bool:
        """Whether the innermost method being traced is one of `module`."""
        return bool(self._running) and self._running[-1].place.part is module

    @contextmanager
    def running(self, place: Place, name: str, depth: int) -> Iterator[None]:
        """Names the parts below `place` after `name`, while a method of its module is traced."""
        self._running.append(_Running(place, name, depth))
        try:
            yield
        finally:
            self._running.pop()

    def claim(self, name: str, parameter: Part) -> None:
        """Notes that a weight's name stands for `parameter`."""
        if self._owners.setdefault(name, parameter) is not parameter:
            raise WeightError(
                f"two different parameters are both named {name!r}; make their modules attributes "
                "of one nn.Module, or call each through as_subgraph with a prefix of its own"
            )

    def placeholder(self, parameter: Part, sites: Sequence[OpenSite]) -> str | None:
        """The name of a parameter after the prefixes of `sites`, if it is a placeholder there."""
        place = self._places.get(id(parameter))
        if place is None:
            return None
        return _placeholder_name(self.name_of(place, sites).removesuffix("."), place, sites)

    def weight(self, parameter: Part, type: TensorType, scope: Scope) -> Value:
        """The value of a parameter in the graph of `scope`."""
        place, sites = self.place_of(parameter), scope.sites
        name = self.name_of(place, sites).removesuffix(".")
        self.claim(name, parameter)
        relative = _placeholder_name(name, place, sites)
        is_placeholder = relative is not None
        owner = scope if is_placeholder else scope.capture.root
        if (owner.graph, name) not in self._values:
            with tracing(owner):
                weight = constant_external(relative or name, type, is_placeholder)
            self._values[owner.graph, name] = weight._value_in(owner)
        return scope.lift(self._values[owner.graph, name], owner)


def _placeholder_name(name: str, place: Place, sites: Sequence[OpenSite]) -> str | None:
    """The name of a weight after the prefixes of `sites`, if their body can declare it so.

    That needs prefixes which tell the sites of the body apart. Any other weight is declared by the
    entry and passed in, and equal bodies are still shared.
    """
    prefixes = [site.prefix for site in sites]
    prefix = "".join(prefixes)
    is_placeholder = prefix and all(prefixes) and name.startswith(prefix) and not place.is_tied
    return name.removeprefix(prefix) if is_placeholder else None


def _added_prefix(prefixes: Sequence[str], *paths: str) -> str:
    """The prefixes joined, without the innermost ones that repeat the start of one of `paths`."""
    for count in range(len(prefixes)):
        innermost = "".join(prefixes[count:])
        if innermost.endswith(".") and any(path.startswith(innermost) for path in paths):
            return "".join(prefixes[:count])
    return "".join(prefixes)


_namings: WeakKeyDictionary[Capture, Naming] = WeakKeyDictionary()


def naming_of(capture: Capture) -> Naming:
    """The naming of a capture, which lasts as long as it does."""
    naming = _namings.get(capture)
    if naming is None:
        naming = _namings[capture] = Naming()
    return naming
