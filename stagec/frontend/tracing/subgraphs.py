"""`as_subgraph`: functions whose call sites share one traced body."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, ParamSpec, TypeVar, overload

from stagec.errors import CaptureError, InvalidTypeError
from stagec.frontend.tracing.bodies import Body, Site, trace_body
from stagec.frontend.tracing.callables import choose_name
from stagec.frontend.tracing.capture import current_scope
from stagec.frontend.tracing.keys import KeyReader, Wrapper, is_plain
from stagec.frontend.tracing.references import traced_values_behind
from stagec.frontend.tracing.weights import check_not_reserved
from stagec.ir import dims
from stagec.ir.graph import Value
from stagec.ir.ops import SNAPSHOT_PREFIX, DimValue, Weight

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

    `prefix` goes before the names of the placeholder weights that `fn` declares. A `key` promises
    that sites with equal keys and like arguments compute the same, so only the first is traced.
    With `key=None` each site is traced, and equal traces share a body. With no key, `fn` is traced
    once if all that it refers to is immutable, and otherwise at each site.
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
    """A body that later sites may reuse, and the traced values that its function could reach."""

    body: Body
    reachable: list[Value] | None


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
        bodies = scope.capture.bodies
        reader = self._key_reader()
        key = self._key_at(site, reader) if scope.capture.allow_subgraphs else None
        known: _Traced | None = bodies.get(key)
        if known is not None and self._sees_same_values(known, site):
            operands = known.body.operands_at(site)
            if operands is not None:
                self._note_reuse(known.body)
                return known.body.apply(site, operands)
        body, operands = trace_body(self._fn, self._name, site)
        is_promised = isinstance(self._key, str)
        if key is not None and (
            is_promised or (is_plain(body.outcome) and reader.finds_no_change())
        ):
            self._remember(key, body, site)
        return body.apply(site, operands)

    def _key_reader(self) -> KeyReader:
        return KeyReader()

    def _note_reuse(self, body: Body) -> None:
        """Lets a subclass do what tracing this site would have done besides making `body`."""

    def _key_at(self, site: Site, reader: KeyReader) -> Hashable | None:
        """What a site must have in common with this one to reuse its trace, if any may."""
        key = reader.infer(self._fn, site.tree) if self._key is _Default.INFERRED else self._key
        return None if key is None else (self._name, key, site.key)

    def _remember(self, key: Hashable, body: Body, site: Site) -> None:
        """Keeps `body`, unless it used a traced value that a later site could not check."""
        used = {value for _, value, _ in body.captured if not _is_fixed(value)}
        reachable = traced_values_behind(self._fn, site.tree) if used else None
        if used <= set(reachable or ()):
            site.scope.capture.bodies[key] = _Traced(body, reachable)

    def _sees_same_values(self, known: _Traced, site: Site) -> bool:
        """Whether the variables through which the body reached traced values still hold them."""
        if known.reachable is None:
            return True
        return known.reachable == traced_values_behind(self._fn, site.tree)


def _is_fixed(value: Value) -> bool:
    """Whether `value` was made outside a body for that body: a dim or an unnamed weight."""
    op = value.op
    return isinstance(op, DimValue) or (
        isinstance(op, Weight) and op.weight_name.startswith(SNAPSHOT_PREFIX)
    )
