"""Traces a jitted function on the arguments of one call."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from stagec.errors import CaptureError, Location, StagecError, UnsupportedError
from stagec.frontend.jit.calls import JitCall
from stagec.frontend.jit.effects import (
    Containers,
    Effects,
    Outcome,
    forget_traced,
    kept_tensors,
    traced_places,
)
from stagec.frontend.jit.scalars import Assumptions, Scalar
from stagec.frontend.jit.states import roots_of, state_of
from stagec.frontend.state.libraries import Origin, origin_of, reads_outside
from stagec.frontend.state.walk import State
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.capture import current_scope, tracing
from stagec.frontend.tracing.staging import trace_entry
from stagec.frontend.tracing.writes import check_no_array_is_updated
from stagec.ir import dims
from stagec.ir.graph import Module
from stagec.runtime.calling.signature import Signature

_OF_TRACED_NUMBERS = (TypeError, AttributeError, StagecError)


class Trace(NamedTuple):
    """A program that takes the inputs of a call."""

    module: Module
    signature: Signature
    assumptions: Assumptions
    #: Not None if the program gives an `Outcome`.
    effects: Effects | None
    #: Whether tracing changed what the function reads. The program then serves this call alone.
    has_changed_state: bool


@dataclass
class Tracer:
    """Traces `fn` on `call` in `state`, and adds the numbers whose values it uses to `pinned`."""

    fn: Callable[..., Any]
    name: str
    allow_subgraphs: bool
    call: JitCall
    state: State
    pinned: set[int]
    #: Whether the inputs that `fn` writes become buffers. Otherwise it gives their final values.
    finds_buffers: bool = True
    #: The state after the latest attempt, if that changed it.
    _changed: State | None = field(default=None, init=False)

    def trace(self) -> Trace:
        """Code that refuses a traced number is tried again with the ints as they are, then all."""
        numbers = set(self.call.numbers)
        if self.state.calls_type:
            self.pinned |= numbers
        has_changed = False
        for fallback in ({i for i in numbers if self.call.inputs[i].dtype.kind == "i"}, numbers):
            if not fallback <= self.pinned:
                try:
                    return self._with_buffers(has_changed)
                except Exception as error:  # If the numbers are not the cause, it comes again.
                    if self._changed and not isinstance(error, _OF_TRACED_NUMBERS):
                        raise
                    self.pinned |= fallback
                    if self._changed:
                        self.state, has_changed = self._changed, True
        return self._with_buffers(has_changed)

    def _with_buffers(self, has_changed: bool) -> Trace:
        """The arguments that the function turns out to write become buffers."""
        written: set[int] = set()
        while True:
            buffers = set(written)
            try:
                trace = self._attempt(buffers, written)
                break
            except CaptureError:  # A loop writes no argument but a buffer.
                if written == buffers or not self.finds_buffers or self._changed:
                    raise
        if trace.has_changed_state and has_changed:
            raise UnsupportedError(
                f"{self.name} needs the values of its numbers, so it has run twice, and it changes "
                "what it reads each time; name those arguments in static_argnames"
            )
        if written != buffers and self.finds_buffers and not trace.has_changed_state:
            return self._attempt(written, set())
        return trace._replace(has_changed_state=trace.has_changed_state or has_changed)

    def _attempt(self, buffers: Collection[int], written: set[int]) -> Trace:
        assumptions, call = Assumptions(), self.call
        effects: Effects | None = None

        @dims.by_form
        def on_inputs(**parameters: Tensor) -> Any:
            nonlocal effects
            leaves: list[Any] = list(parameters.values())
            for i in call.immutable:
                leaves[i] = Tensor(leaves[i])
            inputs = dict(enumerate(parameters.values()))
            for i, number in call.numbers.items():
                traced = Scalar.of_argument(leaves[i], number, i, self.pinned, assumptions)
                leaves[i] = number if i in self.pinned else traced
            args, kwargs = call.rebuilt(leaves)
            containers = Containers((tuple(args), kwargs), call)
            result = self._run(args, kwargs)
            changes = containers.changes(self.name)
            changed, kept = self._changed, []
            if changed is not None:
                kept = kept_tensors(self.state, changed, self.name)
            # A second trace, with buffers, would change the state once more.
            is_last = changed is not None or not self.finds_buffers
            finals = {i: tensor for i, tensor in inputs.items() if is_last and tensor._writes}
            places = traced_places(self.state)
            if not (changes or kept or places or finals):
                return result
            effects = Effects(kept, places)
            return Outcome(result, changes, kept, [place.get() for place in places], finals)

        module, by_keyword = trace_entry(
            on_inputs, self.name, self.allow_subgraphs, (), call.specs(buffers), written
        )
        signature = replace(by_keyword, positional_count=len(call.inputs))
        module = replace(module, signature=signature.to_json())
        return Trace(module, signature, assumptions, effects, self._changed is not None)

    def _run(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Calls the function, and notes whether that changes its state, even if it fails."""
        state, self._changed = self.state, None
        outside, positions = OutsideReads(state, self.name), state.positions()
        try:
            with outside.watching():
                result = dims.by_value(self.fn)(*args, **kwargs)
        except BaseException:
            forget_traced(state)
            raise
        finally:
            has_drawn = outside.draws or state.positions() != positions
            with tracing(None):
                if has_drawn or state.has_counters or not state.guards.hold():
                    now = state_of(self.fn, self.name, self.call)
                    self._changed = now if has_drawn or now.key != state.key else None
        if scope := current_scope():
            check_no_array_is_updated(scope.capture, roots_of(self.fn, self.name, self.call))
        if self._changed is None:  # Otherwise the next call runs the function again in any case.
            outside.refuse_any()
        return result


_WAY_OUT = "read it outside the jitted function, and pass what it gives as an argument"


class OutsideReads:
    """Those that the function `name` makes while it is traced in this state."""

    def __init__(self, state: State, name: str) -> None:
        for path, value in state.opaque.items():
            raise UnsupportedError(
                f"{name} uses {path}, a {type(value).__name__}, and jit cannot tell when that "
                f"changes; {_WAY_OUT}"
            )
        self._state, self._name = state, name
        self._reads: list[tuple[str, Location]] = []
        #: Whether it has seeded a generator from the system, or resumed one of Python's. It gives
        #: the right result if it is traced at each call.
        self.draws = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        if not self._state.may_read_outside:
            yield
            return
        profiler: Any = sys.getprofile()
        sys.setprofile(self._watch)
        try:
            yield
        finally:
            sys.setprofile(profiler if callable(profiler) else None)
            if hasattr(profiler, "enable"):  # cProfile's is no function, and installs itself.
                profiler.enable()

    def refuse_any(self) -> None:
        for callee, location in self._reads:
            raise UnsupportedError(
                f"{self._name} calls {callee}, and jit cannot tell when that gives another result; "
                f"{_WAY_OUT}",
                location,
            )

    def _watch(self, frame: FrameType, event: str, callee: Any) -> None:
        caller = frame.f_back if event == "call" else frame
        self.draws |= frame in self._state.generators
        if (
            event in ("call", "c_call")
            and caller is not None
            and caller.f_code in self._state.codes
        ):
            home = _python_home(frame) if event == "call" else _native_home(callee)
            if home is not None and home[1].startswith("SystemRandom."):
                self.draws = True
            elif home is not None and reads_outside(*home):
                location = Location(caller.f_code.co_filename, caller.f_lineno)
                self._reads.append((".".join(home), location))


def _python_home(frame: FrameType) -> tuple[str, str] | None:
    """The module and the name of a library's function that runs in `frame`."""
    if origin_of(frame.f_globals) is Origin.USER:
        return None
    return str(frame.f_globals.get("__name__")), frame.f_code.co_qualname


def _native_home(function: Any) -> tuple[str, str]:
    owner = function.__self__
    if function.__module__ or isinstance(owner, ModuleType):
        return function.__module__ or owner.__name__, function.__qualname__
    return (owner if isinstance(owner, type) else type(owner)).__module__, function.__qualname__
