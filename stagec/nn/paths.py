"""The attribute path from a model to each of its modules and parameters."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import NoneType

from stagec.errors import InvalidValueError
from stagec.frontend.tracing.subgraphs import SharedFunction
from stagec.ir.limits import MAX_MODULE_DEPTH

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

    Without `marks_layers`, only the paths are right. A list needs those to choose its layers.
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
