"""Traces a jitted function on the arguments of one call.

That may take several attempts, since only a trace shows which arguments the function writes, and
whether it can compute with traced numbers.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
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
from stagec.frontend.state.libraries import Origin, origin_of, reads_outside
from stagec.frontend.state.walk import State
from stagec.frontend.storage import read
from stagec.frontend.tensor import Tensor, concrete, traced
from stagec.frontend.tracing.capture import Scope, tracing
from stagec.frontend.tracing.containers import ContainerCopies
from stagec.frontend.tracing.emit import as_tensor
from stagec.frontend.tracing.staging import begin_program, end_program
from stagec.frontend.tracing.writes import check_no_array_is_updated
from stagec.ir import dims
from stagec.ir.graph import Module, Value
from stagec.ir.ops import Weight
from stagec.ir.scopes import Renaming, made_in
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
    """Traces the function of `call` in `state`."""

    call: JitCall
    state: State
    #: The positions of the numbers that it gets untraced. Those whose values it uses are added.
    specialized: set[int]
    allow_subgraphs: bool = False
    #: Whether the program goes into a capture. The inputs that are written then do not become
    #: buffers. The program returns their final values instead.
    is_inlined: bool = False
    #: The state after the latest attempt, if that changed it.
    _changed: State | None = field(default=None, init=False)

    def trace(self) -> Trace:
        """If the function fails on traced numbers, it gets plain ints, then plain floats too."""
        numbers = set(self.call.numbers)
        if self.state.calls_type:
            self.specialized |= numbers
        ints = {i for i in numbers if self.call.inputs[i].dtype.kind == "i"}
        has_changed = False
        for fallback in (ints, numbers):
            if not fallback <= self.specialized:
                try:
                    return self._with_buffers(has_changed)
                except Exception as error:  # An error with another cause will be raised again.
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
            except CaptureError:  # A loop refuses to write an argument that is no buffer.
                if written == buffers or self.is_inlined or self._changed:
                    raise
        if trace.has_changed_state and has_changed:
            raise UnsupportedError(
                f"{self.call.callee.name} needs the values of its numbers, so it has run twice, "
                "and it changes what it reads each time; name those arguments in static_argnames"
            )
        if written != buffers and not self.is_inlined and not trace.has_changed_state:
            return self._attempt(written, set())
        return trace._replace(has_changed_state=trace.has_changed_state or has_changed)

    @dims.by_form
    def _attempt(self, buffers: set[int], written: set[int]) -> Trace:
        """One trace. Even if it fails, it adds the positions of the `written` inputs."""
        call, name, guards = self.call, self.call.callee.name, NumberGuards(self.specialized)
        specs = call.specs(buffers)
        scope, inputs = begin_program(name, [*specs], [*specs.values()], self.allow_subgraphs)
        scope.capture.number_parameters.update(scope.graph.parameters[i] for i in call.numbers)
        with tracing(scope):
            leaves = call.leaves_with(self._arguments_for(inputs, guards))
            copies = ContainerCopies(call.containers)
            try:
                result = self._run(*call.rebuilt(leaves, copies))
            finally:
                targets = scope.writes.keys() | scope.capture.refused_writes
                written.update(i for i, tensor in enumerate(inputs) if tensor in targets)
            check_no_array_is_updated(scope.capture, call.roots())

            changes, changed = container_changes(copies, leaves), self._changed
            kept = [] if changed is None else kept_tensors(self.state, changed, name)
            # A second trace, with buffers, would change the state once more.
            is_last = changed is not None or self.is_inlined
            finals = {i: tensor for i, tensor in enumerate(inputs) if is_last and tensor._writes}
            places, effects = traced_places(self.state), None
            if changes or kept or places or finals:
                effects = Effects(kept, places)
                result = Outcome(result, changes, kept, [place.get() for place in places], finals)
        module, signature = end_program(scope, result, dict.fromkeys(specs), len(specs))
        return Trace(module, signature, guards, effects, changed is not None)

    def _arguments_for(self, inputs: Sequence[Tensor], guards: NumberGuards) -> list[Any]:
        """What the function gets for each parameter of the program."""
        for tensor in inputs:
            tensor._is_number = False  # Even at rank 0, `+=` writes it.
        arguments: list[Any] = list(inputs)
        for i in self.call.immutable:
            arguments[i] = Tensor(inputs[i])
        for i, number in self.call.numbers.items():
            is_plain = i in self.specialized
            arguments[i] = number if is_plain else Scalar.of_argument(inputs[i], number, i, guards)
        return arguments

    def _run(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Calls the function, and notes whether that changes its state, even if it fails."""
        state, callee, self._changed = self.state, self.call.callee, None
        outside, positions = OutsideReads(state, callee.name), state.positions()
        try:
            with outside.watching():
                result = dims.by_value(callee.fn)(*args, **kwargs)
        except BaseException:
            forget_traced(state)
            raise
        finally:
            has_drawn = outside.draws or state.positions() != positions
            with tracing(None):
                if has_drawn or state.has_counters or not state.guards.hold():
                    now = self.call.read_state()
                    self._changed = now if has_drawn or now.key != state.key else None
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
        #: Whether the function has seeded a generator from the system, or resumed one of Python's.
        #: That is no error, but it must then be traced at each call.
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
    given_sizes = dims.late_dims(*(size for value in values.values() for size in value.shape))
    renaming = Renaming().pass_in(entry.size_parameters, given_sizes)
    renaming.update((str(size.name), scope.new_size(*dims.bounds(size))) for size in made_in(entry))
    for node in entry.nodes:
        if isinstance(node.op, Weight):
            values[node.output] = as_tensor(data[node.op.weight_name])._value_in(scope)
        else:
            operands = [values[value] for value in node.inputs]
            copy = scope.graph.add(
                renaming.op(node.op.with_graphs(interned)), operands, node.location
            )
            values.update(zip(node.outputs, copy.outputs, strict=True))
    results = (traced(values[value], scope) for value in entry.results)
    return trees.unflatten(trace.signature.result, results)
