"""Traces a jitted function on the arguments of one call."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from stagec.errors import CaptureError, UnsupportedError
from stagec.frontend.state.walk import Policy, State
from stagec.frontend.state.walker import read_state
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.capture import tracing
from stagec.frontend.tracing.staging import trace_entry
from stagec.ir import dims
from stagec.ir.graph import Module
from stagec.jitting.assumptions import Assumptions
from stagec.jitting.calls import JitCall
from stagec.jitting.effects import Containers, Effects, Outcome, kept_tensors
from stagec.jitting.outside import refusing_unwatched_reads
from stagec.jitting.scalars import Scalar
from stagec.runtime.calling.signature import Signature


class Trace(NamedTuple):
    """A program that takes the inputs of a call."""

    module: Module
    signature: Signature
    assumptions: Assumptions
    #: Not None if the program gives an `Outcome`.
    effects: Effects | None
    #: Whether tracing changed what the function reads. The program then serves this call alone.
    has_changed_state: bool


def state_of(fn: Callable[..., Any], name: str, call: JitCall) -> State:
    """All that `fn` can read in `call`, besides the inputs."""
    return read_state([(name if hasattr(fn, "__name__") else "self", fn), *call.roots()], Policy())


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
        if self.state.asks_types:
            self.pinned |= numbers
        has_changed = False
        for fallback in ({i for i in numbers if self.call.inputs[i].dtype.kind == "i"}, numbers):
            if not fallback <= self.pinned:
                try:
                    return self._with_buffers(has_changed)
                except Exception:  # If the numbers were not the cause, the last try raises it too.
                    self.pinned |= fallback
                    if changed := self._changed_state():
                        self.state, has_changed = changed, True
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
                if written == buffers or not self.finds_buffers or self._changed_state():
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
            with refusing_unwatched_reads(self.state, self.name):
                result = dims.by_value(self.fn)(*args, **kwargs)
            changes = containers.changes(self.name)
            self._changed = self._changed_state()
            changed, kept = self._changed, []
            if changed is not None:
                kept = kept_tensors(self.state, changed, self.name)
            # A second trace, with buffers, would change the state once more.
            is_last = changed is not None or not self.finds_buffers
            finals = {i: tensor for i, tensor in inputs.items() if is_last and tensor._writes}
            if not (changes or kept or finals):
                return result
            effects = Effects(kept)
            return Outcome(result, changes, kept, finals)

        module, by_keyword = trace_entry(
            on_inputs, self.name, self.allow_subgraphs, (), call.specs(buffers), written
        )
        signature = replace(by_keyword, positional_count=len(call.inputs))
        module = replace(module, signature=signature.to_json())
        return Trace(module, signature, assumptions, effects, self._changed is not None)

    def _changed_state(self) -> State | None:
        with tracing(None):
            has_advanced = self.state.has_advanced()
            if not has_advanced and self.state.guards.hold():
                return None
            now = state_of(self.fn, self.name, self.call)
        return now if has_advanced or now.key != self.state.key else None
