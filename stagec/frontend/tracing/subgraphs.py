"""`as_subgraph`: functions whose call sites share one traced body."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from operator import is_
from types import FunctionType
from typing import Any, NamedTuple, ParamSpec, TypeVar, overload

from stagec.errors import CaptureError, InvalidTypeError
from stagec.frontend.state.guards import Symbol
from stagec.frontend.state.keys import Entry, Identity
from stagec.frontend.state.walk import Policy, State, Wrapper
from stagec.frontend.state.walker import read_within_budget
from stagec.frontend.tracing.bodies import Body, Site, trace_body
from stagec.frontend.tracing.capture import OpenSite, Scope, current_scope, tracing
from stagec.frontend.tracing.emit import check_not_reserved
from stagec.frontend.tracing.staging import choose_name
from stagec.ir import dims
from stagec.ir.graph import Value
from stagec.ir.ops import SNAPSHOT_PREFIX, DimValue, Weight
from stagec.ir.weights import declared_weights
from stagec.runtime.calling import trees
from stagec.runtime.calling.statics import Static

P = ParamSpec("P")
R = TypeVar("R")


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
    """Makes each call of `fn` in a capture a call of a body that like sites share.

    `prefix` goes before the names of the placeholder weights that `fn` declares. Sites where all
    that `fn` reads is equal are traced once. If `fn` has effects, or reads what stagec cannot see,
    each site is traced, unless a `key` promises that this is needless. With `key=None` each site
    is traced in any case. Equal traces share a body.
    """
    if not isinstance(prefix, str):
        raise InvalidTypeError(f"a prefix must be a str, not {prefix!r}")
    if not isinstance(key, str | _Default | None):
        raise InvalidTypeError(f"a key must be a str or None, not {key!r}")
    check_not_reserved(prefix)
    if fn is None:
        return functools.partial(as_subgraph, name=name, prefix=prefix, key=key)
    return SharedFunction(fn, choose_name(fn, name), prefix, key)


class _Traced(NamedTuple):
    """A body that later sites may reuse."""

    body: Body
    #: After the site's prefixes: the names of its weights, and of those that its layers lack.
    weights: Collection[str]
    omitted: Collection[str]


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
        reached = self._state_at(site)
        known: _Traced | None = scope.capture.bodies.get(self._key_at(site, reached))
        if reached and known and (operands := known.body.operands_at(site)) is not None:
            _note_weights(known, reached, site)
            return known.body.apply(site, operands)
        body, operands = trace_body(self._fn, self._name, site)
        if reached and self._can_stand_in(body, reached):
            self._remember(body, self._state_at(site) if reached.has_unnamed else reached, site)
        return body.apply(site, operands)

    def _state_at(self, site: Site) -> SiteState | None:
        """What the function reads at this site. None if each site must be traced."""
        capture, is_promised = site.scope.capture, isinstance(self._key, str)
        if self._key is None or not capture.allow_subgraphs:
            return None
        slot = SiteState, id(self._fn), is_promised
        reached: SiteState | None = capture.bodies.get(slot)
        if reached is None or not reached.serves(self._fn, site.tree):
            may_recur = type(self._fn) is FunctionType  # Each lookup makes a new method.
            here = OpenSite(self._fn, self._prefix)
            reached = SiteState(here, site.tree, site.scope, is_promised, may_recur)
            if may_recur:
                capture.bodies[slot] = reached
        return reached if reached.state else None

    def _key_at(self, site: Site, reached: SiteState | None) -> Hashable:
        """What a site must have in common with this one to reuse its trace."""
        return reached and reached.state and (self._name, self._key, reached.state.key, site.key)

    def _can_stand_in(self, body: Body, reached: SiteState) -> bool:
        """Whether tracing again would do no more than make `body` again.

        It would if the trace changed what it read, or used a traced value that no key shows.
        """
        assert reached.state is not None
        shown = {value for tensor in reached.state.traced for value in tensor._traced_values()}
        return (
            all(value in shown or _is_fixed(value) for _, value, _ in body.captured)
            and (isinstance(self._key, str) or is_plain(body.outcome))
            and reached.is_unchanged()
        )

    def _remember(self, body: Body, reached: SiteState | None, site: Site) -> None:
        if reached is None:
            return
        capture, prefix = site.scope.capture, _full_prefix(site)
        names = (name for name in capture.omitted_weights if name.startswith(prefix))
        omitted = [name.removeprefix(prefix) for name in names] if reached.weights else []
        weights = declared_weights(body.graph) if reached.weights else ()
        capture.bodies[self._key_at(site, reached)] = _Traced(body, weights, omitted)


def _full_prefix(site: Site) -> str:
    return "".join([outer.prefix for outer in site.scope.sites]) + site.prefix


def _note_weights(known: _Traced, reached: SiteState, site: Site) -> None:
    """Does for the named weights what tracing at `site` would have done."""
    prefix = _full_prefix(site)
    for name, weight in reached.weights.items():
        if name in known.weights:
            weight._claim(site.scope, prefix + name)
    site.scope.capture.omitted_weights.update(prefix + name for name in known.omitted)


def _is_fixed(value: Value) -> bool:
    """Whether `value` was made outside a body for that body: a dim or an unnamed weight."""
    op = value.op
    return isinstance(op, DimValue) or (
        isinstance(op, Weight) and op.weight_name.startswith(SNAPSHOT_PREFIX)
    )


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
        is_unsure = self.state and (self.state.may_read_outside or self.state.has_effects)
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
