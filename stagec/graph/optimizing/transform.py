"""One step of the optimizer, and the options that choose among the built-in ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stagec.errors import InvalidTypeError
from stagec.frontend.tracing.callables import choose_name

if TYPE_CHECKING:
    from stagec.graph.model import ModelGraph


@dataclass(frozen=True)
class DefaultsOptions:
    """Which of the default transforms `optimize` runs. One that is off may not be listed."""

    outline_repeats: bool = True
    fold_constants: bool = True
    eliminate_common_subexpressions: bool = True
    #: Both `recognize_formulas` and `recognize_attention`, which may change the rounding.
    recognize: bool = True


class Transform:
    """A function that edits a `ModelGraph` in place. The optimizer sees whether it did.

    `after` and `before` hold transforms, or their names, that a list must place on that side of
    this one if it has them. With `each_body`, `fn` also gets every body of the model, once each.
    """

    def __init__(
        self,
        fn: Callable[[ModelGraph], object],
        name: str | None = None,
        *,
        after: Iterable[Transform | str] = (),
        before: Iterable[Transform | str] = (),
        each_body: bool = False,
    ) -> None:
        self.fn, self.name, self.each_body = fn, choose_name(fn, name), each_body
        self.after, self.before = _names(after, "after"), _names(before, "before")

    def __repr__(self) -> str:
        return f"<Transform {self.name}>"


def _names(others: Iterable[Transform | str], role: str) -> tuple[str, ...]:
    is_single = isinstance(others, str) or not isinstance(others, Iterable)
    names = [x.name if isinstance(x, Transform) else x for x in ([others] if is_single else others)]
    if not all(isinstance(name, str) for name in names):
        raise InvalidTypeError(f"{role} holds transforms or their names, not {others!r:.80}")
    return tuple(map(str, names))
