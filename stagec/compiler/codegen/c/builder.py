"""A builder for code that reads like C: it has results, early exits, strings and the C library."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

from mlir import ir

from stagec.compiler.codegen.builder.builder import Builder, Parameters, Unit
from stagec.compiler.codegen.builder.pointers import PointerTo, Ptr
from stagec.compiler.codegen.builder.values import Handle, Operand, Val
from stagec.ir.dtypes import DType
from stagec.runtime.target import CpuTarget

#: An int is passed in 64 bits, which also serves C's `int`. A str is passed as a C string.
Argument: TypeAlias = Handle | int | str
WORDS = PointerTo(DType.int64)
#: The room for a thread's last failure. A longer message is cut.
_MESSAGE_BYTES = 2048
#: How many parameters stand before the `...`, in the functions that have one.
_VARIADIC = {"fcntl": 2, "fscanf": 2, "open": 2, "snprintf": 3, "syscall": 1}


def literal(text: str) -> str:
    """`text` as a part of a format of `printf`, in which it stands for itself."""
    return text.replace("%", "%%")


class CUnit(Unit):
    """A module of such code."""

    target: CpuTarget

    def __init__(self, target: CpuTarget) -> None:
        super().__init__(target)
        self._constants: dict[tuple[bytes, int], str] = {}

    def new_builder(self) -> CBuilder:
        return CBuilder(self)

    def constant(self, data: bytes, alignment: int) -> str:
        """The name of read-only data."""
        if (data, alignment) not in self._constants:
            name = self._constants[data, alignment] = f"constant{len(self._constants)}"
            value = "".join(f"\\{byte:02X}" for byte in data)
            self._add_global(f'private constant @{name}("{value}") {{alignment = {alignment}}}')
        return self._constants[data, alignment]

    def variable(self, name: str, words: int, is_thread_local: bool) -> str:
        """Defines words that start as zeros, once. Gives the name."""
        if name not in self._functions:
            self._functions.add(name)
            kind = "internal thread_local" if is_thread_local else "internal"
            value = f"dense<0> : tensor<{words}xi64>"
            self._add_global(f"{kind} @{name}({value}) : !llvm.array<{words} x i64>")
        return name

    def declare(self, name: str, type: str) -> None:
        """Declares a function that is defined elsewhere, with a type such as `i32 (!llvm.ptr)`."""
        if name not in self._functions:
            self._functions.add(name)
            self.body.append(self.function(name, type))

    def function(self, name: str, type: str) -> Any:
        """An `llvm.func` without a body, which is in no module yet."""
        function = ir.Operation.create("llvm.func", regions=1, ip=False)
        function.attributes["sym_name"] = ir.StringAttr.get(name)
        function.attributes["function_type"] = self.attribute(f"!llvm.func<{type}>")
        return function

    def _add_global(self, text: str) -> None:
        self.body.append(ir.Operation.parse(f"llvm.mlir.global {text}"))


class CBuilder(Builder):
    """Builds a function that returns a 64-bit word: what its body gives, or 0 if it exits early.

    C's callers may take that word as a pointer or as an `int`, or ignore it.
    """

    unit: CUnit
    target: CpuTarget

    def __init__(self, unit: CUnit) -> None:
        super().__init__(unit)
        #: For each open attempt, the branches that its early exits have opened.
        self._attempts: list[ExitStack] = []

    def define(
        self, name: str, parameters: Parameters, body: Callable[..., Any], exported: bool
    ) -> None:
        types = ["!llvm.ptr" if isinstance(p, PointerTo) else self.type_name(p) for p in parameters]
        function = self.unit.function(name, f"i64 ({', '.join(types)})")
        linkage = "external" if exported else "internal"
        function.attributes["linkage"] = self.unit.attribute(f"#llvm.linkage<{linkage}>")
        function.attributes["no_unwind"] = self.unit.attribute("unit")
        arguments = self._enter(function, parameters)
        result = self.stack(DType.int64, 1)
        result.store(0)
        with self.attempt():
            if (value := body(self, *arguments)) is not None:
                result.store(value.to_integer() if isinstance(value, Ptr) else self.index(value))
        self.emit("llvm.return", [result.load()])
        self.unit.body.append(function)

    # Early exits

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """A block that `go_on_if` and `require` leave early. A function's body is one."""
        self._attempts.append(ExitStack())
        yield
        self._attempts.pop().close()

    def go_on_if(self, condition: Val) -> None:
        """Skips the rest of the attempt unless `condition` holds. No loop or branch may be open."""
        self._attempts[-1].enter_context(self.when(condition))

    def go_on_if_all(self, count: int, test: Callable[[Val], Val]) -> None:
        """Skips the rest of the attempt at the first `i` below `count` whose `test(i)` gives 0."""

        def goes_on(carried: list[Val]) -> Val:
            (i,), no = carried, self.constant(0, DType.bool)
            return self.choose(i < count, lambda: [test(i).ne(0)], lambda: [no])[0]

        (passed,) = self.repeat([self.index(0)], goes_on, lambda carried: [carried[0] + 1])
        self.go_on_if(passed.eq(count))

    def require(self, condition: Val, format: str, *arguments: Argument) -> None:
        """Like `go_on_if`, but it also says why the attempt has failed."""
        with self.when(~condition):
            self.report(format, *arguments)
        self.go_on_if(condition)

    def report(self, format: str, *arguments: Argument) -> None:
        """Sets the thread's message as `printf` would, where `%m` is the text for `errno`."""
        self.call_c("snprintf", self.message, _MESSAGE_BYTES, format, *arguments)

    def report_more(self, format: str, *arguments: Argument) -> None:
        """Like `report`, but it adds to the message."""
        length = self.call_c("strlen", self.message, result=DType.int64)
        self.call_c("snprintf", self.message + length, _MESSAGE_BYTES - length, format, *arguments)

    # Data

    @property
    def message(self) -> Ptr:
        """The text of the running thread's last failure."""
        name = self.unit.variable("message", _MESSAGE_BYTES // 8, is_thread_local=True)
        address = self.emit(
            "llvm.intr.threadlocal.address", [self.address_of(name)], [self.pointer_type()]
        )
        return Ptr(self, address.result, self.scope, DType.uint8)

    @property
    def null(self) -> Ptr:
        return self.pointer(0)

    def pointer(self, address: Operand, dtype: DType = DType.int64) -> Ptr:
        """The inverse of `Ptr.to_integer`."""
        value, scope = self.place("llvm.inttoptr", [self.index(address)], self.pointer_type(), {})
        return Ptr(self, value, scope, dtype)

    def text(self, text: str) -> Ptr:
        """A constant string, in UTF-8."""
        return self.address_of(self.unit.constant(_encode(text), alignment=1))

    def words(self, numbers: Sequence[int]) -> Ptr:
        """A constant table of 64-bit words."""
        data = b"".join((int(number) % 2**64).to_bytes(8, "little") for number in [*numbers, 0])
        return self.address_of(self.unit.constant(data, alignment=8)).cast(DType.int64)

    def texts(self, texts: Sequence[str], position: Val) -> Ptr:
        """The constant string `texts[position]`."""
        encoded = [_encode(text) for text in texts]
        starts = itertools.accumulate(map(len, encoded), initial=0)
        joined = self.address_of(self.unit.constant(b"".join(encoded), alignment=1))
        return joined + self.words(list(starts))[position]

    def shared_words(self, name: str, count: int) -> Ptr:
        """Words that all threads share, and that start as zeros."""
        variable = self.unit.variable(name, count, is_thread_local=False)
        return self.address_of(variable).cast(DType.int64)

    def copy_words(self, target: Ptr, source: Ptr, count: Operand) -> None:
        with self.loop(0, count) as word:
            target[word] = source[word]

    # Calls

    def call_c(self, name: str, *arguments: Argument, result: DType = DType.int32) -> Val:
        """Calls a function of another file. An `int` comes back widened to 64 bits."""
        operands = list(map(self._operand, arguments))
        types = [str(operand.ir.type) for operand in operands]
        if name in _VARIADIC:
            types[_VARIADIC[name] :] = ["..."]
        type = f"{self.type_name(result)} ({', '.join(types)})"
        self.unit.declare(name, type)
        variadic = {"var_callee_type": f"!llvm.func<{type}>"} if name in _VARIADIC else {}
        return self.index(self._call(name, operands, result, variadic))

    def pointer_from_c(self, name: str, *arguments: Argument) -> Ptr:
        """Calls a function of another file that gives an address."""
        return self.pointer(self.call_c(name, *arguments, result=DType.int64))

    def invoke(self, name: str, body: Callable[..., object], *arguments: Argument) -> Val:
        """Runs `body(builder, *arguments)` as a function, which all calls with this name share."""
        operands = list(map(self._operand, arguments))
        types = [PointerTo(x.dtype) if isinstance(x, Ptr) else x.dtype for x in operands]
        return self._call(self.unit.routine(name, types, body), operands, DType.int64, {})

    def _operand(self, argument: Argument) -> Handle:
        if isinstance(argument, str):
            return self.text(argument)
        return self.index(argument) if isinstance(argument, int) else argument

    def _call(
        self, name: str, operands: Sequence[Handle], result: DType, attributes: dict[str, str]
    ) -> Val:
        attributes = attributes | {
            "callee": f"@{name}",
            "op_bundle_sizes": "array<i32>",
            "operandSegmentSizes": f"array<i32: {len(operands)}, 0>",
        }
        value = self.emit("llvm.call", operands, [self.type(result)], attributes).result
        return Val(self, value, self.scope, result, 1)


def is_set(pointer: Ptr) -> Val:
    """Whether `pointer` is not null."""
    return pointer.to_integer().ne(0)


def _encode(text: str) -> bytes:
    """A C string in UTF-8. What it cannot hold is written as Python's escapes."""
    return text.replace("\0", "\\x00").encode(errors="backslashreplace") + b"\0"
