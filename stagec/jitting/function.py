"""`jit`: a function that is staged and compiled for each signature that it is called with."""

from __future__ import annotations

import functools
import inspect
import logging
import sys
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from types import MethodType
from typing import Any, NamedTuple, overload

import numpy as np

from stagec.errors import InvalidTypeError
from stagec.frontend.programs.compiled import CompiledFunction
from stagec.frontend.programs.reuse import keep_extension_state, sharing_weights
from stagec.frontend.programs.staged import StagedGraph
from stagec.frontend.tables import ProgramTable
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.callables import check_accepts, choose_name
from stagec.frontend.tracing.capture import Scope, current_scope
from stagec.frontend.tracing.keys import Wrapper
from stagec.ir.quantization import Quantization, as_quantization
from stagec.jitting.assumptions import Assumptions
from stagec.jitting.calls import JitCall, explain
from stagec.jitting.options import ArgumentOptions, Axes, Which
from stagec.jitting.scalars import carrier_of
from stagec.jitting.weights import fixed_weights, inline_with_weights
from stagec.runtime.extension_cache import ExtensionCacheStore
from stagec.support.forks import lock_freed_by_fork

#: For how many of the latest signatures a function remembers more than the program.
_REMEMBERED = 1024

_log = logging.getLogger("stagec.jit")


class _Program(NamedTuple):
    run: CompiledFunction
    assumptions: Assumptions


@overload
def jit(fn: Callable[..., Any], **options: Any) -> JitFunction: ...


@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], JitFunction]: ...


def jit(fn: Callable[..., Any] | None = None, **options: Any) -> Any:
    """`fn`, compiled on its first call and again for each new signature.

    A signature is the structure of the arguments, the dtypes and shapes of their arrays, and their
    static values. An int or a float is an operand of the program, unless `fn` needs its value.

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
        self._programs = ProgramTable[_Program]()
        #: Some of the same programs, for calls that have nothing nested and nothing static.
        self._quick = ProgramTable[_Program]()
        #: For each form of call, the numbers whose values a trace has used.
        self._pinned: dict[Hashable, set[int]] = {}
        self._described: deque[dict[str, str]] = deque(maxlen=_REMEMBERED)
        self._reason: str | None = None
        #: What the host references of all its programs have prepared.
        self.extension_cache = ExtensionCacheStore()

    def why_recompiled(self) -> str | None:
        """Why the function was last staged. None if it has not been."""
        return self._reason

    def _parts(self) -> tuple[object, ...]:
        return "jit", self._fn, self._weights

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        scope = current_scope()
        if scope is not None:
            return self._trace_through(scope, args, kwargs)
        quick_key, inputs = _take_apart(args)
        quick = None if kwargs else self._quick.find(quick_key)
        if quick is not None and quick.assumptions.hold_for(args):
            return quick.run(*inputs)
        call = JitCall(self._options, args, kwargs)
        program = self._find(call) or self._stage(call, args, kwargs)
        is_flat = quick_key is not None and not kwargs and len(call.inputs) == len(args)
        if is_flat and call.form not in self._pinned:
            self._quick.add(quick_key, program)
        if not program.assumptions.hold_for(call.numbers):
            program = self._for_these_numbers(call)
        return program.run(*call.inputs)

    def _find(self, call: JitCall) -> _Program | None:
        return self._programs.find(
            call.key(self._pinned.get(call.form, ()) if call.numbers else ())
        )

    def _stage(self, call: JitCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Program:
        with self._lock:
            if (program := self._find(call)) is not None:  # Another thread was quicker.
                return program
            check_accepts(self._fn, args, kwargs)
            pinned = set(self._pinned.get(call.form, ()))
            program = self._compile(call, pinned)
            if pinned:
                self._pinned[call.form] = set(pinned)
                if len(self._pinned) > _REMEMBERED:
                    del self._pinned[next(iter(self._pinned))]
            return program

    def _for_these_numbers(self, call: JitCall) -> _Program:
        """A program traced with the plain numbers, so that it does or raises what they would."""
        pinned = set(call.numbers)
        with self._lock:
            return self._programs.find(call.key(pinned)) or self._compile(call, pinned)

    def _compile(self, call: JitCall, pinned: set[int]) -> _Program:
        module, signature, assumptions = call.trace(
            self._fn, self._name, self._allow_subgraphs, pinned
        )
        run = StagedGraph(module, signature).compile(
            self._weights, quantize=self._quantization, tf32=self._tf32
        )
        run = sharing_weights(run, [program.run for program in self._programs.functions()])
        keep_extension_state(run, self.extension_cache)
        self._note(call, pinned)
        self._quick.clear()
        return self._programs.add(call.key(pinned), _Program(run, assumptions))

    def _note(self, call: JitCall, pinned: set[int]) -> None:
        description = call.describe(pinned)
        self._reason = explain(description, self._described)
        self._described.append(description)
        _log.info("staged %s, since %s", self._name, self._reason)

    def _trace_through(self, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Its own weights have no names in the outer program, so there they are snapshots."""
        if self._weights is None:
            return self._fn(*args, **kwargs)
        call = JitCall(self._options.without_dims(), args, kwargs)
        module, signature, _ = call.trace(self._fn, self._name, False, set(call.numbers))
        return inline_with_weights(module, signature, self._weights, call.inputs, scope)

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


def _take_apart(args: tuple[Any, ...]) -> tuple[Hashable | None, list[Any]]:
    """A quick key and the program's inputs, if each argument is an array, a tensor or a number."""
    key: list[object] = []
    inputs = list(args)
    for position, argument in enumerate(args):
        kind = type(argument)
        if kind is np.ndarray:
            key += argument.shape, argument.dtype
        elif kind is Tensor:
            array = argument._memory("an argument of a compiled function")
            key += array.shape, array.dtype
            if not isinstance(array, np.ndarray):
                key.append(array.device)
        elif (carrier := carrier_of(argument)) is not None:
            key.append(kind)
            inputs[position] = np.array(argument, carrier.dtype)
        else:
            return None, inputs
    return tuple(key), inputs
