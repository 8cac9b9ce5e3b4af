"""What a jitted function does besides returning, which each call must do again with real data.

It may change the containers among its arguments, or store a tensor in a variable. The program gives
the tensors of such effects as further results.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import CellType
from typing import Any, NamedTuple

from stagec.errors import InvalidValueError, UnsupportedError
from stagec.frontend.jit.calls import JitCall
from stagec.frontend.jit.scalars import Scalar
from stagec.frontend.operands import WeakExpression
from stagec.frontend.state.functions import contents_of
from stagec.frontend.state.guards import UNSET
from stagec.frontend.state.walk import State
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.capture import current_scope
from stagec.frontend.tracing.containers import ContainerCopies, Contents
from stagec.ir.dims import Dim
from stagec.runtime.arrays.placement import Memory, overlap
from stagec.runtime.calling import trees


class Outcome(NamedTuple):
    """What the program of a function with effects gives."""

    result: Any
    #: Each list, dict or dataclass among the arguments that it changed, with keys and entries.
    changes: Any
    #: The traced tensors that it left in the state which it reads.
    kept: Sequence[Tensor]
    #: The traced values that it assigned to variables which it does not read.
    stored: Sequence[Any]
    #: The final values of the inputs that it wrote and that are no buffers, by position.
    finals: Mapping[int, Tensor]


class _ArgumentPart:
    """Stands for the container or the leaf of a call at this index, counting containers first."""

    def __init__(self, index: int) -> None:
        self.index = index


def container_changes(copies: ContainerCopies, leaves: Sequence[Any]) -> list[Contents]:
    """The changes to `copies`, with an `_ArgumentPart` for each copy and each of the `leaves`."""
    indices = {
        id(part): index
        for index, part in enumerate([*copies.containers, *leaves])
        if part in copies or isinstance(part, Tensor)
    }
    tree, found = trees.flatten(
        copies.changes(), lambda x: id(x) in indices or _is_traced_number(x)
    )
    parts = (_ArgumentPart(indices[id(x)]) if id(x) in indices else x for x in found)
    return list(trees.unflatten(tree, parts))


def _is_traced_number(value: object) -> bool:
    """This avoids `isinstance`, to which a `Scalar` may pass for the number that it stands for."""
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
    for holder, names in state.stores:
        for place in (Place(holder, name) for name in names):
            value = place.get()
            entries = value if isinstance(value, tuple | list) else [value]
            leaves = [entry for entry in entries if _is_symbolic(entry)]
            if leaves and all(type(x) is not Tensor or x._scope is scope for x in leaves):
                places.append(place)
    return places


def _is_symbolic(value: object) -> bool:
    if type(value) is Tensor:
        return value._traced_value is not None
    return _is_traced_number(value) or type(value) is Dim


class Effects(NamedTuple):
    """Where the `kept` and the `stored` values of each `Outcome` go."""

    kept: Sequence[Tensor]
    places: Sequence[Place]

    def apply(self, outcome: Outcome, call: JitCall) -> Any:
        """Changes the caller's arguments and the kept tensors, and gives the result."""
        for position, final in outcome.finals.items():
            given = call.inputs[position]
            target = given if isinstance(given, Tensor) else Tensor.from_dlpack(given)
            target[...] = final
        parts = [*call.containers, *call.leaves]
        tree, found = trees.flatten(outcome.changes, lambda x: type(x) is _ArgumentPart)
        for change in trees.unflatten(tree, (parts[each.index] for each in found)):
            trees.fill(*change)
        for tensor, value in zip(self.kept, outcome.kept, strict=True):
            tensor._take_over(value)
        for place, value in zip(self.places, outcome.stored, strict=True):
            place.set(value)
        return outcome.result


def check_not_captured(written: Tensor | Memory, argument: str, state: State) -> None:
    """Refuses to write an argument that the function also reads as a constant."""
    for path, array in state.arrays:
        if isinstance(array, Tensor) and not array.is_shared:
            is_alias = isinstance(written, Tensor) and written._base is array._base
        elif isinstance(written, Tensor) and not written.is_shared:
            is_alias = False
        else:
            first, second = (x._memory() if isinstance(x, Tensor) else x for x in (written, array))
            is_alias = overlap(first, second)
        if is_alias:
            raise InvalidValueError(
                f"argument {argument} is written in place, but the function also reaches it as "
                f"{path}, which would not see the write; use the argument alone"
            )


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
        return now.specialize()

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
