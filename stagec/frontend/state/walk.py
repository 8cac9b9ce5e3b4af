"""A walk over Python state: what its caller asks for, what it has found, and what is left to do."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

from stagec.frontend.state.guards import Guards, Symbol
from stagec.frontend.state.keys import Entry, Identity, Key
from stagec.frontend.state.libraries import is_pure, package_of, settings_behind, torch_rng_state
from stagec.frontend.state.names import REFLECTED, Names, Namespace
from stagec.frontend.tensor import Tensor
from stagec.ir.dtypes import Array


class Wrapper:
    """A callable of stagec's, such as a jitted function, whose caches are no part of any state."""

    def _parts(self) -> tuple[object, ...]:
        """The function and the options that decide what it computes."""
        raise NotImplementedError


class Policy(NamedTuple):
    """What the reader of a state needs from it."""

    #: Whether a variable counts as read even if the code only assigns it or adds to it.
    counts_effects: bool = False
    #: Whether the key must mean the same in another process.
    is_portable: bool = False
    #: Whether the state's guards and stores will be used. Otherwise they are incomplete.
    is_guarded: bool = True
    #: How many values may be read. A kilobyte of an array counts as one.
    budget: float = math.inf
    #: Whether every attribute of the user's objects is read, whatever the code names.
    reads_all: bool = False
    #: The entry of a symbol, such as a parameter of a module.
    describe: Callable[[Symbol], Entry] = lambda symbol: ("object", Identity(symbol))


class TooMuchState(Exception):
    """A walk has used up its budget."""


@dataclass(eq=False)
class State:
    """What a walk found."""

    key: Key = field(init=False)
    guards: Guards = field(default_factory=Guards)
    #: The objects that the code uses and that can be neither read nor copied, by their paths.
    opaque: dict[str, object] = field(default_factory=dict)
    #: Whether the code can get to a library that is not known to be pure, such as `os`.
    may_read_outside: bool = False
    #: Whether it can print or log.
    has_effects: bool = False
    #: Whether it has updates such as `calls += 1`. No guard watches a counter that is never read,
    #: but a trace may have made a tensor of it.
    has_counters: bool = False
    #: Whether it calls `id`, and so may tell apart objects whose states are equal.
    calls_id: bool = False
    #: Whether it calls `type`, and so may tell a traced number from a plain one.
    calls_type: bool = False
    #: The user's code that was followed.
    codes: set[CodeType] = field(default_factory=set)
    #: The traced tensors that were met.
    traced: list[Tensor] = field(default_factory=list)
    #: The other tensors and arrays, with their paths.
    arrays: list[tuple[str, Tensor | Array]] = field(default_factory=list)
    #: Iterators, files and generators of random numbers, each as a function that tells how far it
    #: has got. They matter only to code that advances them, so they are no part of the key.
    streams: list[Callable[[], object]] = field(default_factory=list)
    #: The frames of Python's own generators, whose position cannot be asked for.
    generators: set[FrameType] = field(default_factory=set)
    #: The variables that the code may assign and never reads: a dict or a cell, and their names.
    stores: list[tuple[Any, Collection[str]]] = field(default_factory=list)

    def positions(self) -> list[object]:
        """How far the streams have got."""
        return [position() for position in self.streams]


class Walk:
    """One walk in progress. It goes breadth first, so neither cycles nor depth matter."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.state = policy, State()
        self.guards = self.state.guards
        self.names = Names(policy.counts_effects)
        self.names.read_all_of(REFLECTED if policy.reads_all else ())
        #: The `id` of each class whose members have been opened, and whether it may be called.
        self.open_classes: set[tuple[int, bool]] = set()
        self.queue: deque[tuple[object, str, bool]] = deque()
        #: Whether the user's code names the way to the current value. If only a library's code or
        #: reflection leads to it, a value that cannot be read is no reason for an error.
        self.is_direct = True
        #: The position of the entry of each object that has been met, by its `id`.
        self.numbers: dict[int, int] = {}
        self.entries: list[Entry] = []
        self.found: list[tuple[str, object]] = []
        self._settings: set[str] = set()
        self._budget = policy.budget

    def follow(self, value: object, path: str, is_direct: bool = True) -> None:
        """Puts `value` in the queue. `path` is its name in messages."""
        self.queue.append((value, path, is_direct and self.is_direct))

    def follow_all(self, values: Iterable[object], path: str, is_direct: bool = True) -> int:
        """Follows each of `values`, and gives their number."""
        count = len(self.queue)
        for value in values:
            self.follow(value, path, is_direct)
        return len(self.queue) - count

    def open(self, namespace: Namespace) -> None:
        """Notes the members of the current value. Each is followed once some code names it."""
        namespace.number, namespace.is_direct = len(self.entries), self.is_direct
        self.names.namespaces.append(namespace)

    def note(self, entry: Entry, path: str, value: object) -> None:
        self.spend(1)
        self.entries.append(entry)
        self.found.append((path, value))

    def note_library(self, module: str, name: str = "") -> None:
        """Notes that the code can get to a library's module, or to its member `name`."""
        self.state.may_read_outside |= not is_pure(module, name)
        for path, spell in settings_behind(module, name).items():
            if path not in self._settings:
                self._settings.add(path)
                self.follow(self.guards.probe(spell), path)
        if package_of(module) == "torch" and torch_rng_state not in self.state.streams:
            self.state.streams.append(torch_rng_state)

    def spend(self, count: int) -> None:
        self._budget -= count
        if self._budget < 0:
            raise TooMuchState
