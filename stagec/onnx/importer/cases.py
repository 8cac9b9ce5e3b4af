"""The case that a model is traced for: what the trace assumes where ONNX leaves it to the run.

A graph needs to know each rank and axis, and which sizes are 1 and broadcast. A trace assumes the
usual answers, or else takes them from a run. The graph checks every answer that it relies on, so a
run of another case fails, and `specializations` then finds or makes a graph for that case.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

from stagec.errors import InvalidValueError, OutOfRangeError, ShapeError, UnsupportedError
from stagec.frontend.tensor import Tensor
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import Array
from stagec.ir.types import ShapedType
from stagec.runtime.calling.parameters import Parameters

T = TypeVar("T")

#: Where in the model a question about data is asked. It is the same in every trace.
Site: TypeAlias = tuple[Hashable, ...]
Shapes: TypeAlias = Mapping[str, tuple[int, ...]]

#: The errors of a trace or a run that may come from a wrong assumption.
MISFITS = (InvalidValueError, OutOfRangeError)
#: Each reversed guess costs a trace.
_MOST_REVERSALS = 8


class Caution(enum.IntEnum):
    """How little a trace assumes. A higher level serves runs that a lower one fails."""

    #: Sizes from data do not broadcast, slices fit their axes, and conditions are as guessed.
    USUAL = 0
    #: None of that is assumed.
    GENERAL = 1
    #: Besides, each dim that is 1 is fixed, so that every op can broadcast it.
    FIXED_ONES = 2


class Undecided(UnsupportedError):
    """A trace cannot go on without something that only a run tells."""

    #: The site and the tensor of a question about data. It is None if the inputs' shapes tell.
    question: tuple[Site, Tensor] | None = None


class Case:
    """What a trace is told about a run, and which of that it has relied on."""

    def __init__(
        self,
        shapes: Shapes | None = None,
        answers: Mapping[Site, Array] = {},
        caution: Caution = Caution.USUAL,
    ) -> None:
        self.shapes, self.answers, self.caution = shapes, answers, caution
        #: Whether the trace has assumed anything that `Caution.GENERAL` does not.
        self.can_generalize = False
        self.is_traced = False
        #: Why the model cannot be traced without a run. Its graph then only fails.
        self.stop: str | None = None
        #: The site of the question at which the trace has ended. Its graph gives the answer.
        self.question: Site | None = None
        #: The keys of the guesses of the latest trace, in order.
        self.guesses: list[Hashable] = []
        self._reversed: set[Hashable] = set()
        self._tests: dict[tuple[Callable[..., Any], tuple[Size, ...]], object] = {}
        self._inputs = Parameters([], [])
        self._dims: dict[str, int] | None = None
        self._path: list[Hashable] = []

    def set_inputs(self, types: Mapping[str, ShapedType]) -> None:
        """Gives the dims of these types their values in the run."""
        self._inputs = Parameters(list(types.values()), list(types))
        self._dims = None if self.shapes is None else self._solved(self.shapes)

    def _solved(self, shapes: Shapes) -> dict[str, int]:
        return self._inputs.solve_shapes([shapes[name] for name in self._inputs.paths])

    def ask(self, test: Callable[..., T], *sizes: Size, usual: T) -> T:
        """`test` of the values that `sizes` have in the run, or `usual` if there is no run."""
        answer = usual if self._dims is None else _outcome(test, sizes, self._dims, usual)
        self._tests[test, sizes] = answer
        return answer

    def covers(self, other: Case) -> bool:
        """Whether the graph of this case is the one that a trace of `other` would give."""
        assert other.shapes is not None
        is_complete = self.is_traced and self.stop is None
        if not is_complete or (self.caution, _keys(self)) != (other.caution, _keys(other)):
            return False
        if (values := self._dims_for(other.shapes)) is None:
            return False
        tests = self._tests.items()
        return all(_outcome(test, sizes, values, old) == old for (test, sizes), old in tests)

    def has_dims_of_one(self, shapes: Shapes) -> bool:
        return 1 in (self._dims_for(shapes) or {}).values()

    def _dims_for(self, shapes: Shapes) -> dict[str, int] | None:
        try:
            return self._solved(shapes)
        except ShapeError:
            return None

    def may_assume(self) -> bool:
        """Whether the trace may assume what is usual of data. It must then check that."""
        self.can_generalize = True
        return self.caution is Caution.USUAL

    def guess(self, key: Hashable, usual: bool) -> bool:
        """`usual`, unless an earlier trace has failed with it."""
        self.guesses.append(key)
        return usual != (key in self._reversed)

    def reversible_guesses(self, first: int = 0) -> list[Hashable]:
        """The guesses from the `first` on that another trace may make the other way."""
        if len(self._reversed) >= _MOST_REVERSALS:
            return []
        return [key for key in self.guesses[first:] if key not in self._reversed]

    def reverse_guess(self) -> bool:
        """Makes the next trace differ in the latest guess. False if none is left to reverse."""
        latest = self.reversible_guesses()[-1:]
        self._reversed.update(latest)
        return bool(latest)

    def site(self, *steps: Hashable) -> Site:
        return (*self._path, *steps)

    @contextmanager
    def within(self, step: Hashable) -> Iterator[None]:
        """Sets the sites of a node, a graph or a turn of a loop apart from all others."""
        self._path.append(step)
        try:
            yield
        finally:
            self._path.pop()

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Makes this the `current_case` for a block."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


def _keys(case: Case) -> dict[Site, Hashable]:
    return {site: (x.shape, x.tobytes()) for site, x in case.answers.items()}


def _outcome(
    test: Callable[..., T], sizes: tuple[Size, ...], values: Mapping[str, int], otherwise: T
) -> T:
    try:
        return test(*(dims.evaluate(size, values) for size in sizes))
    except ShapeError:  # A divisor is zero, so the run fails if it gets here.
        return otherwise


def is_one(size: int) -> bool:
    return size == 1


_current: ContextVar[Case] = ContextVar("stagec.onnx.case")

#: The case that this thread traces a model for.
current_case = _current.get
