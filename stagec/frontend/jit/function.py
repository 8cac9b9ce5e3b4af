"""`jit`: a function that is staged and compiled for each signature that it is called with."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from types import MethodType
from typing import Any, NamedTuple, overload

import numpy as np

from stagec.compiler.cache.memory import count_hit
from stagec.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from stagec.frontend.compiled import CompiledFunction
from stagec.frontend.jit.calls import Axes, Callee, JitCall, Which
from stagec.frontend.jit.effects import check_not_captured
from stagec.frontend.jit.reasons import MAX_SIGNATURES, StagingLog
from stagec.frontend.jit.scalars import NumberGuards, operand_dtype
from stagec.frontend.jit.tracing import Trace, Tracer, inline_with_weights
from stagec.frontend.staged import StagedGraph
from stagec.frontend.state.keys import Identity
from stagec.frontend.state.walk import State, Wrapper
from stagec.frontend.tables import ProgramTable
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.callables import check_accepts, choose_name
from stagec.frontend.tracing.capture import Scope, current_scope
from stagec.frontend.tracing.static_objects import is_plain
from stagec.ir import dims
from stagec.ir.quantization import Quantization, as_quantization
from stagec.runtime.host_calls import ExtensionCacheStore
from stagec.runtime.weights.checks import fixed
from stagec.support.process import lock_freed_by_fork

_PICKLED = ("_fn", "_callee", "_weights", "_allow_subgraphs", "_quantization", "_tf32")
#: How many states are kept for the same arguments, so that a switch between them needs no walk.
_MAX_STATES = 4


class _Program(NamedTuple):
    """What has been compiled for one signature in one state."""

    run: CompiledFunction
    trace: Trace
    #: The only state that it serves, if it depends on which of several equal objects it meets.
    owner: State | None
    #: The positions of the inputs that it writes.
    buffers: Sequence[int]


@overload
def jit(fn: Callable[..., Any], **options: Any) -> JitFunction: ...


@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], JitFunction]: ...


def jit(fn: Callable[..., Any] | None = None, **options: Any) -> Any:
    """`fn`, staged and compiled on its first call, and again for each new signature.

    Without `fn`, this returns a decorator, for functions and methods. A signature is the structure
    of the arguments, the dtypes and shapes of their arrays, and their static values. An int or a
    float is an operand of the program, unless `fn` needs its value. The function is also staged
    again when anything else that it reads has changed, such as a global. If it reads what cannot be
    watched, such as a clock or a file, the call raises `UnsupportedError`.

    An option gives an argument by name or by position, and a method's `self` counts.

    - `weights` are the weights of `fn`, and all signatures use one set. A dict's arrays are copied
      at once. A checkpoint or any other mapping raises `WeightError` if a later signature finds it
      changed.
    - `dims` gives the axes that stay symbolic, as in `{"x": {0: "batch"}}` or
      `{"x": ("batch", None)}`. They apply to each array in that argument.
    - `buffers` gives the arguments whose arrays `fn` updates in place. `jit` finds them by itself,
      so naming them only saves a second trace.
    - `static_argnums` and `static_argnames` give the arguments whose numbers are always static.
    - `name`, `allow_subgraphs`, `quantize` and `tf32` are as in `compilation.compile`.
    """
    for option in options.keys() - _OPTIONS.keys():
        raise InvalidTypeError(f"jit has no option {option!r}; it has {', '.join(_OPTIONS)}")
    return functools.partial(jit, **options) if fn is None else JitFunction(fn, **options)


class JitFunction(Wrapper):
    """What `jit` returns. In a class it is a method, and several threads may call it at once.

    It keeps the programs of as many signatures as the cache keeps in memory, and with them the
    objects among their arguments. `stagec.cache.clear()` drops them all.

    In a capture it is traced through, and its options do not apply. Its `weights` then become
    snapshots in the outer program, and its shared bodies are inlined. With both `weights` and
    `quantize`, such a call raises `UnsupportedError`.
    """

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
        functools.update_wrapper(self, fn, updated=())
        static = [static_argnums, static_argnames]
        self._fn, self._callee = fn, Callee(fn, choose_name(fn, name), static, buffers, dims or {})
        self._weights = None if weights is None else _fixed_weights(weights)
        self._allow_subgraphs, self._quantization = allow_subgraphs, as_quantization(quantize)
        self._tf32 = tf32
        self._reset()

    def _reset(self) -> None:
        self._lock = lock_freed_by_fork()
        #: By signature and by the key of the state.
        self._programs = ProgramTable[_Program]()
        #: The fast path: those programs that serve calls of arrays and numbers alone.
        self._fast = ProgramTable[tuple[CompiledFunction, NumberGuards, State, bool]]()
        #: The latest states, by the identities of the objects in the call, which they keep alive.
        self._states = ProgramTable[list[State]]()
        #: For each form of call, the numbers whose values a trace has used.
        self._specialized: dict[Hashable, set[int]] = {}
        self._log = StagingLog(self._callee.name)
        #: What the host references of all its programs have prepared.
        self.extension_cache = ExtensionCacheStore()

    def why_recompiled(self) -> str | None:
        """Why the function was last staged, or None if it has not been.

        It compares that signature with the most similar earlier one, and names what else has
        changed. The logger `stagec.jit` gives each such reason at the level `INFO`.
        """
        return self._log.latest

    def export_c(
        self, folder: str | os.PathLike[str], name: str = "model", target: str | None = None
    ) -> None:
        """Writes the one program that its calls have compiled, as `CompiledFunction.export_c` does.

        Axes vary in the library only if `dims` names them. It raises `UnsupportedError` if a call
        needs Python for more than running the program, as when it stores a tensor in a variable.
        """
        programs, called = self._programs.functions(), self._callee.name
        way_out = "export what compilation.compile gives for it instead"
        if len(programs) != 1:
            raise InvalidValueError(
                f"{called} holds {len(programs)} programs, and a C library is one; call it with "
                f"exactly one signature first, or {way_out}"
            )
        run, trace, _, _ = programs[0]
        if trace.effects is not None:
            raise UnsupportedError(
                f"{called} changes Python's variables or containers, which a C library cannot do; "
                "return those values instead"
            )
        if not trace.number_guards.always_hold:
            raise UnsupportedError(
                f"{called} computes with a Python number, which only Python can check at each "
                f"call; pass it as an array, or {way_out}"
            )
        run.export_c(folder, name, target)

    def _parts(self) -> tuple[object, ...]:
        return self._fn, None if self._weights is None else Identity(self._weights)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        scope = current_scope()
        if scope is not None:
            if self._weights is None:
                return self._fn(*args, **kwargs)
            return self._inline(self._weights, scope, args, kwargs)
        held = None
        if not kwargs and (latest := self._fast.latest):
            shortcut, nest, state = latest
            held = state if state.guards.hold() else None
            if held is not None and (outputs := shortcut(args)) is not None:
                count_hit()
                return outputs[0] if nest is None else nest(outputs)
        fast_key, inputs, numbers = _take_apart(args)
        if not kwargs and (fast := self._fast.peek(fast_key)):
            run, number_guards, state, takes_only_arrays = fast
            is_unchanged = state is held or state.guards.hold()
            if is_unchanged and (not numbers or number_guards.hold_for(numbers)):
                count_hit()
                shortcut = run._function.shortcut if takes_only_arrays else None
                self._fast.latest = shortcut and (shortcut, run._nest, state)
                return run(*inputs)
        call = JitCall(self._callee, args, kwargs)
        state = self._state_in(call)
        program = self._find(call, state, self._specialized_in(call))
        if program is None:
            program, state = self._stage(call)
        if not program.trace.number_guards.hold_for(call.numbers):
            program = self._for_these_numbers(call)
        elif len(inputs) == len(call.inputs) and self._suits_fast_path(call, program, state):
            # Then the program's own check of its arguments tells all that the key does.
            only_arrays = len(inputs) == len(args) and all(each.ndim for each in inputs)
            self._fast.add(fast_key, (program.run, program.trace.number_guards, state, only_arrays))
        run, trace, _, buffers = program
        for position in buffers:
            check_not_captured(call.inputs[position], trace.signature.paths[position], state)
        results = run(*call.inputs)
        return results if trace.effects is None else trace.effects.apply(results, call)

    def _suits_fast_path(self, call: JitCall, program: _Program, state: State) -> bool:
        """Whether it is enough for similar calls to check the guards and run the program."""
        has_effects = program.trace.has_changed_state or program.trace.effects is not None
        may_alias = program.buffers and state.arrays
        key_tells_all = call.is_flat and call.form not in self._specialized
        return key_tells_all and not has_effects and not may_alias

    def _state_in(self, call: JitCall) -> State:
        """What the function reads now. It takes a walk only if no recent state's guards hold."""
        identities = call.identities()
        recent = self._states.peek(identities) or []
        for state in recent:
            if state.guards.hold():
                return state
        new = call.read_state()
        # An array seldom gets its old contents back, and the programs for those hold a copy.
        obsolete = {state.key for state in recent if not state.key.arrays <= new.key.arrays}
        if obsolete:
            self._fast.clear()
            self._programs.discard(lambda key: key[1] in obsolete)
        kept = [state for state in recent if state.key not in obsolete]
        self._states.add(identities, [new, *kept][:_MAX_STATES])
        return new

    def _specialized_in(self, call: JitCall) -> Collection[int]:
        return self._specialized.get(call.form, ()) if call.numbers else ()

    def _find(self, call: JitCall, state: State, specialized: Collection[int]) -> _Program | None:
        program = self._programs.find((call.key(specialized), state.key))
        return program if program and program.owner in (None, state) else None

    def _stage(self, call: JitCall) -> tuple[_Program, State]:
        with self._lock:
            state, specialized = self._state_in(call), set(self._specialized_in(call))
            program = self._find(call, state, specialized)  # Another thread may have been quicker.
            program = program or self._compile(call, state, specialized)
            if specialized:
                self._specialized[call.form] = specialized
                if len(self._specialized) > MAX_SIGNATURES:
                    del self._specialized[next(iter(self._specialized))]
            return program, state

    def _for_these_numbers(self, call: JitCall) -> _Program:
        """A program traced with the plain numbers, so that it does or raises what they would."""
        with self._lock:
            state, specialized = self._state_in(call), set(call.numbers)
            return self._find(call, state, specialized) or self._compile(call, state, specialized)

    def _compile(self, call: JitCall, state: State, specialized: set[int]) -> _Program:
        check_accepts(self._fn, *call.arguments)
        trace = Tracer(call, state, specialized, self._allow_subgraphs).trace()
        run = StagedGraph(trace.module, trace.signature).compile(
            self._weights, quantize=self._quantization, tf32=self._tf32
        )
        run._function.check_is_bound()
        run._function.share_weights_with(each.run._function for each in self._programs.functions())
        run._function.share_extension_cache(self.extension_cache)
        self._log.note(call.describe(specialized), state.key, trace.has_changed_state)
        stores = trace.effects is not None and trace.effects.places
        tells_objects_apart = state.calls_id or stores or not is_plain(trace.signature.result)
        buffers = run._program.parameters.buffer_positions
        program = _Program(run, trace, state if tells_objects_apart else None, buffers)
        if not trace.has_changed_state:
            self._fast.clear()
            self._programs.add((call.key(specialized), state.key), program)
        return program

    @dims.by_form
    def _inline(
        self, weights: Mapping[str, object], scope: Scope, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Traces the call into a capture. The weights have no names there, so become snapshots."""
        if self._quantization is not None:
            raise UnsupportedError(
                f"{self._callee.name} is jitted with weights= and quantize=, which a capture "
                "cannot honour; give both to the outermost jit or compile, as in jit(vmap(fn), ...)"
            )
        call = JitCall(self._callee, args, kwargs)
        trace = Tracer(call, call.read_state(), set(call.numbers), is_inlined=True).trace()
        results = inline_with_weights(trace, weights, call.inputs, scope)
        return results if trace.effects is None else trace.effects.apply(results, call)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A decorated function is pickled by name. Any other is pickled without its programs."""
        name = getattr(self, "__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for attribute in name.split("."):
            found = getattr(found, attribute, None)
        if found is self:
            return name
        return object.__new__, (JitFunction,), {key: vars(self)[key] for key in _PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        functools.update_wrapper(self, state["_fn"], updated=())
        vars(self).update(state)
        self._reset()

    def __repr__(self) -> str:
        return f"<jit {self._callee.name}>"


# `jit` passes its options on, and shows them as its own.
_OPTIONS = {n: p for n, p in inspect.signature(JitFunction).parameters.items() if n != "fn"}
vars(jit)["__signature__"] = inspect.Signature(
    [inspect.signature(jit).parameters["fn"], *_OPTIONS.values()]
)


def _fixed_weights(weights: Mapping[str, object]) -> Mapping[str, object]:
    """One set of weights for all signatures. Those of a dict are copied now, by a lookup."""
    unchanging = fixed(weights)
    for name in weights if isinstance(weights, dict) else ():
        with suppress(InvalidTypeError):  # It is an error only if the function declares it.
            unchanging[name]
    return unchanging


def _take_apart(args: tuple[Any, ...]) -> tuple[Hashable, list[Any], dict[int, Any]]:
    """The key of a call for the fast path, its inputs, and the numbers among them.

    Any other argument counts by its `id`. That is safe, since the fast path holds no call with a
    container or a static value, and its state keeps every other object alive.
    """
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
        elif (dtype := operand_dtype(argument)) is not None:
            key.append(kind)
            numbers[len(inputs)] = argument
            argument = np.array(argument, dtype.dtype)
        else:
            key.append(id(argument))
            continue
        inputs.append(argument)
    return tuple(key), inputs, numbers
