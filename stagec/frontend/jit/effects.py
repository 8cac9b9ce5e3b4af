"""What a jitted function does besides giving its result: a call does it again, with real data.

The program gives the tensors of these effects as further results.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from types import CellType
from typing import Any, NamedTuple

from stagec.errors import UnsupportedError
from stagec.frontend.jit.calls import JitCall
from stagec.frontend.jit.scalars import Scalar
from stagec.frontend.operands import WeakExpression
from stagec.frontend.state.functions import contents_of
from stagec.frontend.state.guards import UNSET
from stagec.frontend.state.walk import State
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.capture import current_scope
from stagec.ir.dims import Dim
from stagec.runtime.calling import trees


class Outcome(NamedTuple):
    """What the program of a function with effects gives."""

    result: Any
    #: Each list, dict or dataclass among the arguments that it changed, with keys and entries.
    changes: Any
    #: The traced tensors that it left in the state which it reads.
    kept: Sequence[Tensor]
    #: What it assigned to variables that it does not read, where that is traced.
    stored: Sequence[Any]
    #: The final values of the inputs that it wrote and that are no buffers, by position.
    finals: Mapping[int, Tensor]


class Original:
    """Stands for a part of the call's arguments, by its position in `parts_of` them."""

    def __init__(self, position: int) -> None:
        self.position = position


def _contents(value: object) -> tuple[Sequence[Any], Sequence[Any]]:
    kind = None if _is_traced_number(value) else trees.kind_of(value)
    return trees.contents(value, kind) if kind else ((), ())


def parts_of(arguments: Any) -> list[Any]:
    """The containers in `arguments` and all that they hold, parents first."""
    return [arguments, *(part for entry in _contents(arguments)[1] for part in parts_of(entry))]


class Containers:
    """The lists, dicts and dataclasses that a traced function gets in place of its caller's."""

    def __init__(self, copies: Any, call: JitCall) -> None:
        self._parts, self._originals = parts_of(copies), parts_of(call.arguments)
        self._before = [_contents(part) for part in self._parts]

    def changes(self, name: str) -> list[tuple[Original, Sequence[Any], Sequence[Any]]]:
        """Each that has changed, with its keys and entries, in terms of the caller's objects."""
        changes = []
        for position, (part, before) in enumerate(zip(self._parts, self._before, strict=True)):
            now = _contents(part)
            if list(map(id, chain(*now))) != list(map(id, chain(*before))):
                if sum(each is self._originals[position] for each in self._originals) > 1:
                    raise UnsupportedError(
                        f"{name} changes a {type(part).__name__} that it is given twice; pass it "
                        "once"
                    )
                changes.append((part, *now))
        positions = {
            id(part): position
            for position, part in enumerate(self._parts)
            if isinstance(part, Tensor) or (trees.kind_of(part) and not isinstance(part, tuple))
        }
        tree, found = trees.flatten(
            changes, lambda value: id(value) in positions or _is_traced_number(value)
        )
        leaves = (Original(positions[id(v)]) if id(v) in positions else v for v in found)
        return list(trees.unflatten(tree, leaves))


def _is_traced_number(value: object) -> bool:
    return issubclass(type(value), WeakExpression)


class Place(NamedTuple):
    """A variable: an entry of a dict, or the contents of a cell."""

    holder: dict[str, Any] | CellType
    name: str

    def get(self) -> object:
        holder = self.holder
        return holder.get(self.name) if isinstance(holder, dict) else contents_of(holder)

    def set(self, value: object) -> None:
        if isinstance(self.holder, dict):
            self.holder[self.name] = value
        else:
            self.holder.cell_contents = value


def traced_places(state: State) -> list[Place]:
    """Where the trace has stored its own tensors or numbers, as with `self.last = y`."""
    scope, places = current_scope(), []

    def is_symbolic(value: object) -> bool:
        is_tensor = type(value) is Tensor and value._traced_value is not None
        return is_tensor or _is_traced_number(value) or type(value) is Dim

    for holder, names in state.stores:
        for place in (Place(holder, name) for name in names):
            value = place.get()
            entries = value if isinstance(value, tuple | list) else [value]
            leaves = [entry for entry in entries if is_symbolic(entry)]
            if leaves and all(type(x) is not Tensor or x._scope is scope for x in leaves):
                places.append(place)
    return places


class Effects(NamedTuple):
    """What a call needs to act on an `Outcome`."""

    kept: Sequence[Tensor]
    places: Sequence[Place]

    def apply(self, outcome: Outcome, call: JitCall) -> Any:
        """Changes the caller's arguments and the kept tensors, and gives the result."""
        for position, final in outcome.finals.items():
            given = call.inputs[position]
            target = given if isinstance(given, Tensor) else Tensor.from_dlpack(given)
            target[...] = final
        parts = parts_of(call.arguments)
        tree, originals = trees.flatten(outcome.changes, lambda value: type(value) is Original)
        changes = trees.unflatten(tree, (parts[each.position] for each in originals))
        for container, keys, entries in changes:
            trees.fill(container, keys, entries)
        for tensor, value in zip(self.kept, outcome.kept, strict=True):
            tensor._take_over(value)
        for place, value in zip(self.places, outcome.stored, strict=True):
            place.set(value)
        return outcome.result


def forget_traced(before: State) -> None:
    """After a failed trace, gives each variable that holds a traced value its earlier one."""

    def choose(now: object, then: object) -> object:
        is_traced = _is_traced_number(now) or (type(now) is Tensor and bool(now._traced_values()))
        return then if is_traced and then is not UNSET else now

    before.guards.rebind(choose)


def kept_tensors(before: State, after: State, name: str) -> list[Tensor]:
    """The tensors that a trace has left in its state. Its traced numbers become plain ones."""
    known = {id(value) for _, value in before.key.found}

    def as_plain(now: object, then: object) -> object:
        if type(now) is not Scalar:
            return now
        known.add(id(now))
        return now.pin()

    after.guards.rebind(as_plain)
    for _, value in after.key.found:
        if isinstance(value, list | dict):
            for key in list(value if isinstance(value, dict) else range(len(value))):
                if type(value[key]) is Scalar:
                    value[key] = as_plain(value[key], None)
    for path, value in after.key.found:
        if issubclass(type(value), Dim | WeakExpression) and id(value) not in known:
            raise UnsupportedError(
                f"{name} keeps a number in {path} that is known only at the call; return it, and "
                "store it outside the jitted function"
            )
    return [tensor for tensor in after.traced if tensor._base._scope is current_scope()]
