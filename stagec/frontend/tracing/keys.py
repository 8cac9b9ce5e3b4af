"""The key of a site: all that decides the trace of a shared body there."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from operator import is_

from stagec.frontend.state.bulk import Symbol
from stagec.frontend.state.keys import Entry, Identity
from stagec.frontend.state.walk import Policy, State
from stagec.frontend.state.walker import read_within_budget
from stagec.frontend.tracing.capture import OpenSite, Scope, tracing
from stagec.runtime.calling import trees
from stagec.runtime.calling.statics import Static

#: Reading more values than this would cost more than tracing.
_BUDGET = 4000


class NamedWeight(Symbol):
    """A weight whose name follows from where it lies, as that of an `nn.Parameter` does."""

    __slots__ = ()

    def _placeholder_at(self, scope: Scope, sites: Sequence[OpenSite]) -> tuple[str, str] | None:
        """Its name after the prefixes of `sites`, and its type, if it is a placeholder there."""
        raise NotImplementedError

    def _claim(self, scope: Scope, name: str) -> None:
        """Notes that a body which was not traced here uses it under this full name."""
        raise NotImplementedError


class SiteState:
    """The Python state that a shared function can reach from one site.

    With `is_promised`, the user vouches for what a walk cannot read, and for the effects. With
    `is_guarded`, it is quick to check again.
    """

    def __init__(
        self,
        site: OpenSite,
        arguments: trees.Tree,
        scope: Scope,
        is_promised: bool,
        is_guarded: bool,
    ) -> None:
        self._scope, self._sites = scope, (*scope.sites, site)
        #: The named weights that were met, by their names after the prefixes.
        self.weights: dict[str, NamedWeight] = {}
        #: Whether one of them had no such name, perhaps since its model has not been used yet.
        self.has_unnamed = False
        self._entries: dict[int, Entry] = {}
        self._values = [site.function, *objects_in(arguments)]
        self._policy = Policy(
            not is_promised, is_guarded=is_guarded, budget=_BUDGET, describe=self._describe
        )
        #: None if two sites could differ in a way that a key does not show.
        self.state = self._read()
        is_unsure = self.state and (self.state.is_exposed or self.state.has_effects)
        if self.state and (self.state.generators or (is_unsure and not is_promised)):
            self.state = None
        self._positions = self.state and self.state.positions()

    def _read(self) -> State | None:
        return read_within_budget([("", value) for value in self._values], self._policy)

    def _describe(self, weight: Symbol) -> Entry:
        """A second walk gives the same entry, although a trace may have found the model since."""
        assert isinstance(weight, NamedWeight)
        if id(weight) not in self._entries:
            placeholder = weight._placeholder_at(self._scope, self._sites)
            if placeholder is None:
                self.has_unnamed = True
            else:
                self.weights[placeholder[0]] = weight
            self._entries[id(weight)] = "weight", placeholder or Identity(weight)
        return self._entries[id(weight)]

    def serves(self, function: object, arguments: trees.Tree) -> bool:
        """Whether it is the state of another site too, which spares that a walk."""
        values = [function, *objects_in(arguments)]
        if self.weights or self.has_unnamed or len(values) != len(self._values):
            return False
        return all(map(is_, values, self._values)) and (self.state is None or self.is_unchanged())

    def is_unchanged(self) -> bool:
        assert self.state is not None
        if self.state.positions() != self._positions:
            return False
        if not self._policy.is_guarded:
            now = self._read()
            return now is not None and now.key == self.state.key
        with tracing(None):  # A guard may compare tensors.
            return self.state.guards.hold()


def objects_in(tree: trees.Tree) -> Iterator[object]:
    """What the structure of some arguments leaves out: their objects, and their classes' code."""
    for part in trees.walk(tree):
        if isinstance(part, Static) and not part.is_plain:
            yield part.value
        elif isinstance(part, trees.Branch) and part.cls not in (tuple, list, dict):
            yield part.cls


def is_plain(tree: trees.Tree) -> bool:
    """Whether every static value in `tree` is immutable, so that sites can share it."""
    statics = (part for part in trees.walk(tree) if isinstance(part, Static))
    return all(static.is_plain or isinstance(static.value, enum.Enum) for static in statics)
