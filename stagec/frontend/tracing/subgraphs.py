"""`as_subgraph`: functions whose call sites share one traced body.

A site reuses an earlier trace if its key is the same. The key holds the types of the arguments, and
all the Python state that the function can read there.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from operator import is_
from types import FunctionType
from typing import Any, NamedTuple, ParamSpec, TypeVar, overload

from stagec.errors import CaptureError, InvalidTypeError
from stagec.frontend.state.guards import Symbol
from stagec.frontend.state.keys import Entry, Identity, Key, exact_text
from stagec.frontend.state.walk import Policy, State, Wrapper
from stagec.frontend.state.walker import read_within_budget
from stagec.frontend.tracing.bodies import Body, Site, trace_body
from stagec.frontend.tracing.callables import choose_name
from stagec.frontend.tracing.capture import OpenSite, Scope, current_scope, tracing
from stagec.frontend.tracing.emit import check_not_reserved
from stagec.frontend.tracing.late_values import late_sizes_in
from stagec.frontend.tracing.static_objects import is_plain, objects_in
from stagec.ir import dims
from stagec.ir.caching import computed_once
from stagec.ir.dims import Dim
from stagec.ir.graph import Value
from stagec.ir.ops import SNAPSHOT_PREFIX, DimValue, Weight
from stagec.ir.weights import declared_weights
from stagec.runtime.calling import trees

P = ParamSpec("P")
R = TypeVar("R")

#: Reading more values than this would cost more than tracing.
_BUDGET = 4000


class _Default(enum.Enum):
    INFERRED = "inferred"

    def __repr__(self) -> str:
        return "<inferred>"


@overload
def as_subgraph(
    fn: Callable[P, R], *, name: str | None = ..., prefix: str = ..., key: str | None = ...
) -> Callable[P, R]: ...


@overload
def as_subgraph(
    *, name: str | None = ..., prefix: str = ..., key: str | None = ...
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...


def as_subgraph(
    fn: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    prefix: str = "",
    key: str | _Default | None = _Default.INFERRED,
) -> Any:
    """Makes `fn` a shared body, which is compiled once and called from each site.

    `fn` is a function, a method or any other callable. Without it, this returns a decorator. The
    result can be called only while a function is being staged, and raises `CaptureError` elsewhere.

    `name` names the body, and is that of `fn` by default. A second body of the same name gets a
    suffix. `prefix` goes before the names of the placeholder weights that `fn` declares.

    Sites can share a body if they agree in name, argument structure, static values and operand
    types, and equal traces always do. `key` decides how often Python runs `fn`:

    - By default, once for each state of what it reads, such as its closure, its globals and `self`.
      It runs at each site if it has effects, or reads what stagec cannot see.
    - With a string, once for each state even then. The key promises that the effects need no
      repeating, and that what stagec cannot see stays the same. Sites with different keys are
      traced apart.
    - With None, at each site.

    Whatever the key, `fn` runs at each site if it changes what it reads, or if it reaches more than
    4,000 values or 4 MB of arrays.
    """
    if not isinstance(prefix, str):
        raise InvalidTypeError(f"a prefix must be a str, not {prefix!r}")
    if not isinstance(key, str | _Default | None):
        raise InvalidTypeError(f"a key must be a str or None, not {key!r}")
    check_not_reserved(prefix)
    if fn is None:
        return functools.partial(as_subgraph, name=name, prefix=prefix, key=key)
    return SharedFunction(fn, choose_name(fn, name), prefix, key)


class SharedFunction(Wrapper):
    """What `as_subgraph` returns. In a class, it is a method."""

    def __init__(
        self,
        fn: Callable[..., Any],
        name: str,
        prefix: str,
        key: str | _Default | None = _Default.INFERRED,
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._name, self._prefix, self._key = fn, name, prefix, key

    def _parts(self) -> tuple[object, ...]:
        is_inferred = self._key is _Default.INFERRED
        return self._fn, self._name, self._prefix, ... if is_inferred else self._key

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        bind = getattr(type(self._fn), "__get__", None)
        bound = self._fn if bind is None else bind(self._fn, instance, owner)
        if bound is self._fn:
            return self
        return SharedFunction(bound, self._name, self._prefix, self._key)

    @dims.by_form
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        scope = current_scope()
        if scope is None:
            raise CaptureError(
                f"the shared body {self._name!r} was called outside a capture; call it in a "
                "function that is given to compilation.stage or compilation.compile, or call the "
                "plain function to compute at once"
            )
        site = Site(scope, self._prefix, args, kwargs)
        bodies, state = scope.capture.bodies, self._state_at(site)
        known = state and bodies.get(self._key_at(site, state))
        if state and known and (operands := known.body.operands_at(site)) is not None:
            known.note_weights(state, site)
            return known.body.apply(site, operands)
        body, operands = trace_body(self._fn, self._name, site)
        if state and state.allows_reuse_of(body):
            if state.has_unnamed:  # Tracing may have found the model, and so the weights' names.
                state = self._state_at(site)
            if state:
                bodies[self._key_at(site, state)] = _Traced.at(site, body, state)
        return body.apply(site, operands)

    def _key_at(self, site: Site, state: _SiteState) -> Hashable:
        """A late size that the function also reads from its state keeps its name in the key."""
        named = [size.name if size in state.late_sizes else None for size in site.sizes]
        return self._name, self._key, state.key, site.key, *named

    def _state_at(self, site: Site) -> _SiteState | None:
        """What the function reads at this site. None if each site must be traced."""
        capture, has_key = site.scope.capture, isinstance(self._key, str)
        if self._key is None or not capture.allow_subgraphs:
            return None
        values = [self._fn, *objects_in(site.tree)]
        state: _SiteState | None = capture.site_states.get((id(self._fn), has_key))
        if state is None or not state.serves(values):
            may_recur = type(self._fn) is FunctionType  # Each lookup of a method makes a new one.
            state = _SiteState(values, site, has_key, is_guarded=may_recur)
            if may_recur:
                capture.site_states[id(self._fn), has_key] = state
        return state if state.key else None


class _Traced(NamedTuple):
    """A body that later sites may reuse."""

    body: Body
    #: The names of its weights, and of those that its layers lack, without the site's prefixes.
    weights: Collection[str] = ()
    omitted: Collection[str] = ()

    @staticmethod
    def at(site: Site, body: Body, state: _SiteState) -> _Traced:
        if not state.weights:
            return _Traced(body)
        prefix, omitted = site.scope.prefix + site.prefix, site.scope.capture.omitted_weights
        relative_names = [name.removeprefix(prefix) for name in omitted if name.startswith(prefix)]
        return _Traced(body, declared_weights(body.graph), relative_names)

    def note_weights(self, state: _SiteState, site: Site) -> None:
        """Does for the named weights what tracing at `site` would have done."""
        prefix = site.scope.prefix + site.prefix
        for name, weight in state.weights.items():
            if name in self.weights:
                weight._claim(site.scope, prefix + name)
        site.scope.capture.omitted_weights.update(prefix + name for name in self.omitted)


def _is_fixed(value: Value) -> bool:
    """Whether `value` was made outside a body for that body: a dim or an unnamed weight."""
    op = value.op
    return isinstance(op, DimValue) or (
        isinstance(op, Weight) and op.weight_name.startswith(SNAPSHOT_PREFIX)
    )


class NamedWeight(Symbol):
    """A weight whose name follows from where it lies, as that of an `nn.Parameter` does."""

    __slots__ = ()

    def _placeholder_at(self, scope: Scope, sites: Sequence[OpenSite]) -> tuple[str, str] | None:
        """Its name after the prefixes of `sites`, and its type, if it is a placeholder there."""
        raise NotImplementedError

    def _claim(self, scope: Scope, name: str) -> None:
        """Notes that a body which was not traced here uses it under this full name."""
        raise NotImplementedError


class _SiteState:
    """The Python state that `values` lead to: a shared function, and the objects passed to it.

    With `has_key`, the user vouches for the function's effects, and for what a walk cannot read.
    With `is_guarded`, it is quick to check again.
    """

    def __init__(self, values: list[object], site: Site, has_key: bool, is_guarded: bool) -> None:
        self._values, self._has_key = values, has_key
        self._scope, self._sites = site.scope, (*site.scope.sites, OpenSite(values[0], site.prefix))
        #: The named weights that were met, by their names after the prefixes.
        self.weights: dict[str, NamedWeight] = {}
        #: Whether one of them had no such name, perhaps since its model has not been used yet.
        self.has_unnamed = False
        self._entries: dict[int, Entry] = {}
        self._policy = Policy(
            counts_effects=not has_key,
            is_guarded=is_guarded,
            budget=_BUDGET,
            describe=self._describe,
        )
        #: None if two sites could differ in a way that a key does not show.
        self.key: Key | None = None
        found = self._read()
        needs_key = found and (found.may_read_outside or found.has_effects)
        if found and not found.generators and (has_key or not needs_key):
            self.key, self._found, self._positions = found.key, found, found.positions()

    @computed_once
    def late_sizes(self) -> list[Dim]:
        """The late sizes that the state names, itself or in the types of its tensors."""
        values = [value for _, value in self._found.key.found if exact_text(value) is not None]
        types = [x.type for tensor in self._found.traced for x in tensor._traced_values()]
        tree, _ = trees.flatten(values, lambda _: False, wrappers=1)
        return late_sizes_in(types, tree)

    def _read(self) -> State | None:
        return read_within_budget([("", value) for value in self._values], self._policy)

    def _describe(self, weight: Symbol) -> Entry:
        """The entry of a weight. It is kept, as a second walk must not see a name found since."""
        assert isinstance(weight, NamedWeight)
        if id(weight) not in self._entries:
            placeholder = weight._placeholder_at(self._scope, self._sites)
            if placeholder is None:
                self.has_unnamed = True
            else:
                self.weights[placeholder[0]] = weight
            self._entries[id(weight)] = "weight", placeholder or Identity(weight)
        return self._entries[id(weight)]

    def serves(self, values: Sequence[object]) -> bool:
        """Whether this is also the state of a site with these values, which then needs no walk."""
        if self.weights or self.has_unnamed or len(values) != len(self._values):
            return False
        return all(map(is_, values, self._values)) and (self.key is None or self._is_unchanged())

    def allows_reuse_of(self, body: Body) -> bool:
        """Whether tracing again in this state would do no more than make `body` again.

        It would do more if the trace changed what it read, used a traced value that is not in the
        key, or returned a mutable object.
        """
        in_key = {value for tensor in self._found.traced for value in tensor._traced_values()}
        return (
            all(value in in_key or _is_fixed(value) for _, value, _ in body.captured)
            and (self._has_key or is_plain(body.outcome))
            and self._is_unchanged()
        )

    def _is_unchanged(self) -> bool:
        if self._found.positions() != self._positions:
            return False
        if not self._policy.is_guarded:
            now = self._read()
            return now is not None and now.key == self.key
        with tracing(None):  # A guard may compare tensors.
            return self._found.guards.hold()
