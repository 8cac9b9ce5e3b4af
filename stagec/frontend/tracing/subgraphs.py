"""`as_subgraph`: functions whose call sites share one traced body."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Collection, Hashable
from types import FunctionType
from typing import Any, NamedTuple, ParamSpec, TypeVar, overload

from stagec.errors import CaptureError, InvalidTypeError
from stagec.frontend.state.walk import Wrapper
from stagec.frontend.tracing.bodies import Body, Site, trace_body
from stagec.frontend.tracing.callables import choose_name
from stagec.frontend.tracing.capture import OpenSite, current_scope
from stagec.frontend.tracing.keys import SiteState, is_plain
from stagec.frontend.tracing.weights import check_not_reserved
from stagec.ir import dims
from stagec.ir.graph import Value
from stagec.ir.ops import SNAPSHOT_PREFIX, DimValue, Weight
from stagec.ir.weights import declared_weights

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
