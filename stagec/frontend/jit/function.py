"""`jit`: a function that is staged and compiled for each signature that it is called with."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Hashable, Mapping
from types import MethodType
from typing import Any, NamedTuple, overload

import numpy as np

from stagec.compiler.cache.memory import count_hit
from stagec.errors import InvalidTypeError, UnsupportedError
from stagec.frontend.compiled import CompiledFunction
from stagec.frontend.jit.calls import ArgumentOptions, Axes, JitCall, Which
from stagec.frontend.jit.effects import Effects
from stagec.frontend.jit.scalars import Assumptions, carrier_of
from stagec.frontend.jit.states import REMEMBERED, Reasons, States, check_not_captured, state_of
from stagec.frontend.jit.tracing import Tracer
from stagec.frontend.jit.weights import fixed_weights, inline_with_weights
from stagec.frontend.staged import StagedGraph
from stagec.frontend.state.keys import Identity, Key
from stagec.frontend.state.walk import State, Wrapper
from stagec.frontend.tables import ProgramTable
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.capture import Scope, current_scope
from stagec.frontend.tracing.staging import check_accepts, choose_name
from stagec.frontend.tracing.subgraphs import is_plain
from stagec.ir import dims
from stagec.ir.quantization import Quantization, as_quantization
from stagec.runtime.host_calls import ExtensionCacheStore
from stagec.support.process import lock_freed_by_fork


class _Program(NamedTuple):
    run: CompiledFunction
    assumptions: Assumptions
    effects: Effects | None
    #: The only state that it serves, if it can tell the objects of equal states apart.
    owner: State | None
    #: False if its trace changed the state, so that it serves one call alone.
    is_lasting: bool
    #: The paths of its buffers, by position.
    written: Mapping[int, str]


@overload
def jit(fn: Callable[..., Any], **options: Any) -> JitFunction: ...


@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], JitFunction]: ...


def jit(fn: Callable[..., Any] | None = None, **options: Any) -> Any:
    """`fn`, compiled on its first call and again for each new signature.

    A signature is the structure of the arguments, the dtypes and shapes of their arrays, and their
    static values. An int or a float is an operand of the program, unless `fn` needs its value.
    It is also staged again when anything else that it reads has changed, such as a global.

    - `weights`, `name`, `allow_subgraphs`, `quantize` and `tf32` are as in `compilation.compile`.
    - `static_argnums` and `static_argnames` mark arguments whose numbers are always static.
    - `buffers` marks, by position or by name, the arguments that `fn` updates in place.
    - `dims`, such as `{"x": {0: "batch"}}`, marks the axes that stay symbolic.
    """
    for option in options.keys() - _OPTIONS.keys():
        raise InvalidTypeError(f"jit has no option {option!r}; it has {', '.join(_OPTIONS)}")
    return functools.partial(jit, **options) if fn is None else JitFunction(fn, **options)


class JitFunction(Wrapper):
    """What `jit` returns. In a class it is a method, and in a capture it is traced through."""

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        weights: Mapping[str, object] | None = None,
        dims: Mapping[Any, Axes] | None = None,
        buffers: Which = (),
        static_argnums: Which = (),
        static_argnames: Which = (),
        name: str | None = None,
        allow_subgraphs: bool = True,
        quantize: str | Quantization | None = None,
        tf32: bool = False,
    ) -> None:
        self._fn, self._name = fn, choose_name(fn, name)
        functools.update_wrapper(self, fn, updated=())
        self._options = ArgumentOptions(fn, [static_argnums, static_argnames], buffers, dims or {})
        self._weights = None if weights is None else fixed_weights(weights)
        self._allow_subgraphs, self._quantization = allow_subgraphs, as_quantization(quantize)
        self._tf32 = tf32
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._lock = lock_freed_by_fork()
        #: By signature and by the key of the state.
        self._programs = ProgramTable[_Program]()
        #: Some of the same programs with their guards, for calls that have nothing nested.
        self._quick = ProgramTable[tuple[CompiledFunction, Assumptions, State]]()
        self._states = States(self._fn, self._name)
        #: For each form of call, the numbers whose values a trace has used.
        self._pinned: dict[Hashable, set[int]] = {}
        self._reasons = Reasons(self._name)
        #: What the host references of all its programs have prepared.
        self.extension_cache = ExtensionCacheStore()

    def why_recompiled(self) -> str | None:
        """Why the function was last staged. None if it has not been."""
        return self._reasons.latest

    def _parts(self) -> tuple[object, ...]:
        return self._fn, None if self._weights is None else Identity(self._weights)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        scope = current_scope()
        if scope is not None:
            return self._trace_through(scope, args, kwargs)
        quick_key, inputs, numbers = _take_apart(args)
        if not kwargs and (quick := self._quick.peek(quick_key)):
            run, assumptions, state = quick
            if state.guards.hold() and (not numbers or assumptions.hold_for(numbers)):
                count_hit()
                return run(*inputs)
        call = JitCall(self._options, args, kwargs)
        state = self._state_in(call)
        program = self._find(call, state, self._pinned_in(call))
        if program is None:
            program, state = self._stage(call)
        if not program.assumptions.hold_for(call.numbers):
            program = self._for_these_numbers(call)
        elif len(inputs) == len(call.inputs) and self._is_simple(call, program, state):
            self._quick.add(quick_key, (program.run, program.assumptions, state))
        for position, argument in program.written.items():
            check_not_captured(call.inputs[position], argument, state)
        results = program.run(*call.inputs)
        return results if program.effects is None else program.effects.apply(results, call)

    def _is_simple(self, call: JitCall, program: _Program, state: State) -> bool:
        """Whether like calls need no more than their quick key, the guards and the program."""
        is_whole = program.is_lasting and program.effects is None
        may_alias = program.written and state.arrays
        return is_whole and not may_alias and call.is_flat and call.form not in self._pinned

    def _state_in(self, call: JitCall) -> State:
        """What the function reads now. Programs for arrays that have since changed are dropped."""
        return self._states.present(call, self._drop)

    def _drop(self, obsolete: Key) -> None:
        self._quick.clear()
        self._programs.discard(lambda key: key[1] == obsolete)

    def _pinned_in(self, call: JitCall) -> Collection[int]:
        return self._pinned.get(call.form, ()) if call.numbers else ()

    def _find(self, call: JitCall, state: State, pinned: Collection[int]) -> _Program | None:
        program = self._programs.find((call.key(pinned), state.key))
        return program if program and program.owner in (None, state) else None

    def _stage(self, call: JitCall) -> tuple[_Program, State]:
        with self._lock:
            state, pinned = self._state_in(call), set(self._pinned_in(call))
            if (program := self._find(call, state, pinned)) is not None:
                return program, state  # Another thread was quicker.
            check_accepts(self._fn, *call.arguments)
            program = self._compile(call, state, pinned)
            if pinned:
                self._pinned[call.form] = pinned
                if len(self._pinned) > REMEMBERED:
                    del self._pinned[next(iter(self._pinned))]
            return program, state

    def _for_these_numbers(self, call: JitCall) -> _Program:
        """A program traced with the plain numbers, so that it does or raises what they would."""
        with self._lock:
            state, pinned = self._state_in(call), set(call.numbers)
            return self._find(call, state, pinned) or self._compile(call, state, pinned)

    def _compile(self, call: JitCall, state: State, pinned: set[int]) -> _Program:
        trace = Tracer(self._fn, self._name, self._allow_subgraphs, call, state, pinned).trace()
        run = StagedGraph(trace.module, trace.signature).compile(
            self._weights, quantize=self._quantization, tf32=self._tf32
        )
        run._function.share_weights_with(each.run._function for each in self._programs.functions())
        run._function.share_extension_cache(self.extension_cache)
        self._reasons.note(call.describe(pinned), state.key, trace.has_changed_state)
        has_places = trace.effects is not None and trace.effects.places
        is_bound = state.calls_id or has_places or not is_plain(trace.signature.result)
        owner = state if is_bound else None
        buffers = run._program.parameters.buffer_positions
        written = {position: trace.signature.paths[position] for position in buffers}
        is_lasting = not trace.has_changed_state
        program = _Program(run, trace.assumptions, trace.effects, owner, is_lasting, written)
        if program.is_lasting:
            self._quick.clear()
            self._programs.add((call.key(pinned), state.key), program)
        return program

    def _trace_through(self, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._weights is None:
            return self._fn(*args, **kwargs)
        return self._inline(self._weights, scope, args, kwargs)

    @dims.by_form
    def _inline(
        self, weights: Mapping[str, object], scope: Scope, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Its own weights have no names in the outer program, so there they are snapshots."""
        if self._quantization is not None:
            raise UnsupportedError(
                f"{self._name} is jitted with weights= and quantize=, which a capture cannot "
                "honour; give both to the outermost jit or compile, as in jit(vmap(fn), ...)"
            )
        call = JitCall(self._options.without_dims(), args, kwargs)
        state = state_of(self._fn, self._name, call)
        pinned = set(call.numbers)
        trace = Tracer(
            self._fn, self._name, False, call, state, pinned, finds_buffers=False
        ).trace()
        results = inline_with_weights(trace.module, trace.signature, weights, call.inputs, scope)
        return results if trace.effects is None else trace.effects.apply(results, call)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A decorated function goes by its name, and any other without its programs."""
        name = getattr(self, "__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for attribute in name.split("."):
            found = getattr(found, attribute, None)
        if found is self:
            return name
        kept = ("_fn", "_name", "_options", "_weights", "_allow_subgraphs", "_quantization")
        return object.__new__, (JitFunction,), {key: vars(self)[key] for key in (*kept, "_tf32")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        functools.update_wrapper(self, state["_fn"], updated=())
        vars(self).update(state)
        self._start_afresh()

    def __repr__(self) -> str:
        return f"<jit {self._name}>"


# `jit` passes its options on, and shows them as its own.
_OPTIONS = {n: p for n, p in inspect.signature(JitFunction).parameters.items() if n != "fn"}
vars(jit)["__signature__"] = inspect.Signature(
    [inspect.signature(jit).parameters["fn"], *_OPTIONS.values()]
)


def _take_apart(args: tuple[Any, ...]) -> tuple[Hashable, list[Any], dict[int, Any]]:
    """A quick key, the inputs and the numbers among them, if no argument is a container."""
    key: list[object] = []
    inputs: list[Any] = []
    numbers = {}
    for argument in args:
        kind = type(argument)
        if kind is np.ndarray:
            key += argument.shape, argument.dtype
        elif kind is Tensor:
            array = argument._array if argument._traced_value is None else None
            if type(array) is np.ndarray and array.shape:
                key += array.shape, array.dtype
            else:
                key += argument.shape, argument.dtype.dtype, argument._is_number, argument.device
        elif (carrier := carrier_of(argument)) is not None:
            key.append(kind)
            numbers[len(inputs)] = argument
            argument = np.array(argument, carrier.dtype)
        else:
            key.append(id(argument))
            continue
        inputs.append(argument)
    return tuple(key), inputs, numbers
