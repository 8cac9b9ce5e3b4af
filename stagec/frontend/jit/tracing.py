"""Traces a jitted function on the arguments of one call.

That may take several attempts, since only a trace shows which arguments the function writes, and
whether it can compute with traced numbers.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from stagec.errors import CaptureError, Location, StagecError, UnsupportedError
from stagec.frontend.jit.calls import JitCall
from stagec.frontend.jit.effects import (
    Effects,
    Outcome,
    container_changes,
    forget_traced,
    kept_tensors,
    traced_places,
)
from stagec.frontend.jit.scalars import NumberGuards, Scalar
from stagec.frontend.jit.states import roots_of, state_of
from stagec.frontend.state.libraries import Origin, origin_of, reads_outside
from stagec.frontend.state.walk import State
from stagec.frontend.tensor import Tensor, concrete, traced
from stagec.frontend.tracing.capture import Scope, current_scope, tracing
from stagec.frontend.tracing.containers import ContainerCopies
from stagec.frontend.tracing.emit import as_tensor, read
from stagec.frontend.tracing.staging import trace_entry
from stagec.frontend.tracing.writes import check_no_array_is_updated
from stagec.ir import dims
from stagec.ir.graph import Module, Value
from stagec.ir.ops import Weight
from stagec.ir.types import BufferType
from stagec.ir.weights import declared_weights
from stagec.runtime.arrays.host import is_array
from stagec.runtime.calling import trees
from stagec.runtime.calling.signature import Signature
from stagec.runtime.weights.checks import check_weights

#: What code may raise because a number is traced.
_OF_TRACED_NUMBERS = (TypeError, AttributeError, StagecError)
_WAY_OUT = "read it outside the jitted function, and pass what it gives as an argument"


class Trace(NamedTuple):
    """A program that takes the inputs of a call."""

    module: Module
    signature: Signature
    number_guards: NumberGuards
    #: Not None if the program gives an `Outcome`.
    effects: Effects | None
    #: Whether tracing changed what the function reads. The program then serves this call alone.
    has_changed_state: bool


@dataclass
class Tracer:
    """Traces `fn` on `call` in `state`."""

    fn: Callable[..., Any]
    name: str
    call: JitCall
    state: State
    #: The numbers that `fn` gets as they are. Those whose values it uses are added.
    specialized: set[int]
    allow_subgraphs: bool = False
    #: Whether the program goes into a capture. The inputs that `fn` writes then become no buffers,
    #: and the program gives their final values.
    is_inlined: bool = False
    #: The state after the latest attempt, if that changed it.
    _changed: State | None = field(default=None, init=False)

    def trace(self) -> Trace:
        """Code that refuses a traced number gets the plain ints, and then all plain numbers."""
        numbers = set(self.call.numbers)
        if self.state.calls_type:
            self.specialized |= numbers
        ints = {i for i in numbers if self.call.inputs[i].dtype.kind == "i"}
        has_changed = False
        for fallback in (ints, numbers):
            if not fallback <= self.specialized:
                try:
                    return self._with_buffers(has_changed)
                except Exception as error:  # If the numbers are not the cause, it comes again.
                    if self._changed and not isinstance(error, _OF_TRACED_NUMBERS):
                        raise
                    self.specialized |= fallback
                    if self._changed:
                        self.state, has_changed = self._changed, True
        return self._with_buffers(has_changed)

    def _with_buffers(self, has_changed: bool) -> Trace:
        """Traces until all the arguments that the function writes are buffers.

        `has_changed` says whether a failed attempt has changed the function's state already.
        """
        written: set[int] = set()
        while True:
            buffers = set(written)
            try:
                trace = self._attempt(buffers, written)
                break
            except CaptureError:  # A loop writes no argument but a buffer.
                if written == buffers or self.is_inlined or self._changed:
                    raise
        if trace.has_changed_state and has_changed:
            raise UnsupportedError(
                f"{self.name} needs the values of its numbers, so it has run twice, and it changes "
                "what it reads each time; name those arguments in static_argnames"
            )
        if written != buffers and not self.is_inlined and not trace.has_changed_state:
            return self._attempt(written, set())
        return trace._replace(has_changed_state=trace.has_changed_state or has_changed)

    def _attempt(self, buffers: Collection[int], written: set[int]) -> Trace:
        guards, call = NumberGuards(), self.call
        effects: Effects | None = None

        @dims.by_form
        def on_inputs(**parameters: Tensor) -> Any:
            nonlocal effects
            inputs = list(parameters.values())
            leaves = list(call.merged(self._arguments_for(inputs, guards), call.objects))
            copies = ContainerCopies(call.containers)
            result = self._run(*call.rebuilt(leaves, copies))
            changes = container_changes(copies, leaves)
            changed = self._changed
            kept = [] if changed is None else kept_tensors(self.state, changed, self.name)
            # A second trace, with buffers, would change the state once more.
            is_last = changed is not None or self.is_inlined
            finals = {i: tensor for i, tensor in enumerate(inputs) if is_last and tensor._writes}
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
        return Trace(module, signature, guards, effects, self._changed is not None)

    def _arguments_for(self, inputs: Sequence[Tensor], guards: NumberGuards) -> list[Any]:
        """What the function gets for each parameter of the program."""
        arguments: list[Any] = list(inputs)
        for i in self.call.immutable:
            arguments[i] = Tensor(inputs[i])
        for i, number in self.call.numbers.items():
            scalar = Scalar.of_argument(inputs[i], number, i, self.specialized, guards)
            arguments[i] = number if i in self.specialized else scalar
        return arguments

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


class OutsideReads:
    """Finds the calls in a trace that read what no guard can watch, such as a file or a clock.

    A walk cannot tell whether a line will run, so it only says that such a call is possible. The
    trace is then watched for one, with Python's profiling hook.
    """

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
        if event not in ("call", "c_call") or not caller or caller.f_code not in self._state.codes:
            return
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


def inline_with_weights(
    trace: Trace, weights: Mapping[str, object], inputs: Sequence[Any], scope: Scope
) -> Any:
    """Adds a program without calls to the graph of `scope`, with snapshots for its weights."""
    module, entry = trace.module, trace.module.entry
    declared = {n: t for n, t in declared_weights(entry).items() if n not in module.snapshots}
    data = {**check_weights(declared, weights, module.omitted_weights), **module.snapshots}
    if any(declared_weights(graph) for node in entry.nodes for graph in node.op.graphs):
        raise UnsupportedError(
            "a function that is jitted with weights= and called in a capture must declare them "
            "outside its branches and loops"
        )
    values: dict[Value, Value] = {}
    for parameter, given in zip(entry.parameters, inputs, strict=True):
        tensor = as_tensor(given) if is_array(given) else concrete(given.copy())
        is_buffer = isinstance(parameter.type, BufferType)
        values[parameter] = tensor._value_in(scope) if is_buffer else read(tensor, scope)
    *inner_graphs, _ = entry.reachable()
    interned = {graph: scope.capture.intern(graph) for graph in inner_graphs}
    for node in entry.nodes:
        if isinstance(node.op, Weight):
            values[node.output] = as_tensor(data[node.op.weight_name])._value_in(scope)
        else:
            operands = [values[value] for value in node.inputs]
            copy = scope.graph.add(node.op.with_graphs(interned), operands, node.location)
            values.update(zip(node.outputs, copy.outputs, strict=True))
    results = (traced(values[value], scope) for value in entry.results)
    return trees.unflatten(trace.signature.result, results)
