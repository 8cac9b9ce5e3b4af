"""Builds MLIR modules and their functions: constants, ops, loops, branches and calls.

An op without effects is placed in the outermost loop that has its operands, and is reused if it
exists already. Emitters can thus compute an address where they need it, and the result still needs
neither loop-invariant code motion nor CSE. Nothing is moved out of a conditional.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias, TypeVar

from mlir import ir

from stagec.compiler.codegen.builder.pointers import PointerTo, Ptr
from stagec.compiler.codegen.builder.values import Handle, Operand, Val
from stagec.errors import InternalError
from stagec.ir.dtypes import DType
from stagec.runtime.target import Target

#: Attributes by name, each in MLIR's syntax.
Attributes = Mapping[str, str]
H = TypeVar("H", bound=Handle)
Parameters: TypeAlias = "Sequence[DType | PointerTo]"


class Unit:
    """An MLIR module in the making. Its context and a location must be active."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.module = ir.Module.create()
        #: The block that holds the functions.
        self.body = self.module.body
        #: These parse MLIR's syntax.
        self.type, self.attribute = cache(ir.Type.parse), cache(ir.Attribute.parse)
        #: How many ops have been added, which tells how long LLVM will take.
        self.op_count = 0
        self._functions: set[str] = set()

    def new_builder(self) -> Builder:
        return Builder(self)

    def routine(
        self, name: str, parameters: Parameters, body: Callable[..., object], exported: bool = False
    ) -> str:
        """Defines the function `name` by `body(builder, *parameters)`, once. Gives the name."""
        if name not in self._functions:
            self._functions.add(name)
            self.new_builder().define(name, parameters, body, exported)
        return name

    def external(self, name: str, parameters: str) -> str:
        """Declares a function of the C library, with parameters in MLIR's syntax."""
        if name not in self._functions:
            self._functions.add(name)
            self.body.append(ir.Operation.parse(f"llvm.func @{name}({parameters})"))
        return name


class Scope:
    """A block that is being filled, and how far out of it an op may move."""

    def __init__(
        self, block: Any, parent: Scope | None = None, is_loop: bool = False, runs: bool = False
    ) -> None:
        self.block, self.point, self.is_open = block, ir.InsertionPoint(block), True
        self.depth: int = parent.depth + 1 if parent else 0
        self.is_in_loop: bool = is_loop or (parent is not None and parent.is_in_loop)
        #: The outermost scope that arithmetic may move to, and the one that a load may move to.
        self.pure_limit: Scope = parent.pure_limit if parent and is_loop else self
        self.read_limit: Scope = parent.read_limit if parent and is_loop and runs else self


class Builder:
    """Adds ops to one function."""

    #: The block that ops are being added to.
    scope: Scope
    #: Whether a user's code builds a part of the function. MLIR would crash on a stray value.
    checks_operands = False

    def __init__(self, unit: Unit) -> None:
        self.unit, self.target = unit, unit.target
        #: The attributes of a load from memory that the function never writes.
        self.constant_load: Attributes = {}
        self._placed: dict[Hashable, tuple[Any, Scope]] = {}
        self._constants: dict[Hashable, Val] = {}
        self._some_slot: Ptr | None = None

    def define(
        self, name: str, parameters: Parameters, body: Callable[..., object], exported: bool
    ) -> None:
        """Builds this builder's function, which returns nothing. `Unit.routine` calls this."""
        function = ir.Operation.create("llvm.func", regions=1, ip=False)
        arguments = self._enter(function, parameters)
        body(self, *arguments)
        self.emit("llvm.return")
        self._entry.is_open = False
        types = ", ".join(str(argument.ir.type) for argument in arguments)
        linkage = "external" if exported else "internal"
        function.attributes["sym_name"] = ir.StringAttr.get(name)
        function.attributes["function_type"] = self.unit.attribute(f"!llvm.func<void ({types})>")
        function.attributes["linkage"] = self.unit.attribute(f"#llvm.linkage<{linkage}>")
        function.attributes["no_unwind"] = self.unit.attribute("unit")
        self.unit.body.append(function)

    def _enter(self, function: Any, parameters: Parameters) -> list[Any]:
        """Starts the body of `function`, and gives its arguments."""
        types = [
            self.pointer_type() if isinstance(p, PointerTo) else self.type(p) for p in parameters
        ]
        block = function.regions[0].blocks.append(*types)
        self.scope = self._entry = Scope(block)
        return [
            Ptr(self, value, self.scope, kind.dtype)
            if isinstance(kind, PointerTo)
            else Val(self, value, self.scope, kind, 1)
            for kind, value in zip(parameters, block.arguments, strict=True)
        ]

    # Types

    def type_name(self, dtype: DType, lanes: int = 1) -> str:
        letter = "f" if dtype.is_float and not dtype.is_half else "i"
        element = "i1" if dtype.is_bool else f"{letter}{dtype.bits}"
        return element if lanes == 1 else f"vector<{lanes}x{element}>"

    def type(self, dtype: DType, lanes: int = 1) -> Any:
        return self.unit.type(self.type_name(dtype, lanes))

    def pointer_type(self, lanes: int = 1) -> Any:
        return self.unit.type("!llvm.ptr" if lanes == 1 else f"vector<{lanes}x!llvm.ptr>")

    # Where ops stand

    def emit(
        self,
        name: str,
        operands: Sequence[Handle] = (),
        results: Sequence[Any] = (),
        attributes: Attributes | None = None,
        regions: int = 0,
        scope: Scope | None = None,
    ) -> Any:
        """Adds an op at the current position, or at that of an enclosing `scope`."""
        if self.checks_operands:
            self.check_operands(operands)
        parsed = attributes and {key: self.unit.attribute(text) for key, text in attributes.items()}
        values = [operand.ir for operand in operands]
        point = (scope or self.scope).point
        self.unit.op_count += 1
        return ir.Operation.create(name, results, values, parsed, None, regions, None, point)

    def check_operands(self, operands: Sequence[Handle]) -> None:
        """Demands values that are defined at the current position."""
        if not self.scope.is_open or any(x.builder is not self for x in operands):
            raise InternalError("a value is used outside the kernel that made it")
        if not all(operand.scope.is_open for operand in operands):
            raise InternalError("a value is used after the loop or the branch that made it")

    def place(
        self,
        name: str,
        operands: Sequence[Handle],
        result: Any,
        attributes: Attributes,
        reads: bool = False,
    ) -> tuple[Any, Scope]:
        """Finds or adds an op without effects. One that `reads` leaves only loops that run."""
        key = (name, result, *[operand.ir for operand in operands], *attributes.values())
        found = self._placed.get(key)
        if found is None or not found[1].is_open:
            scope = self.scope.read_limit if reads else self.scope.pure_limit
            for operand in operands:
                if operand.scope.depth > scope.depth:
                    scope = operand.scope
            operation = self.emit(name, operands, [result], attributes, scope=scope)
            found = self._placed[key] = operation.result, scope
        return found

    @contextmanager
    def _inside(
        self, operation: Any, region: int, types: Sequence[Any] = (), **kind: bool
    ) -> Iterator[Scope]:
        """Fills a region of `operation`. What moves out of it lands ahead of that op."""
        outer, outer_point = self.scope, self.scope.point
        outer.point = ir.InsertionPoint(operation)
        self.scope = Scope(operation.regions[region].blocks.append(*types), outer, **kind)
        yield self.scope
        self.scope.is_open = False
        self.scope, outer.point = outer, outer_point

    @contextmanager
    def back_in(self, outer: Scope) -> Iterator[None]:
        """Adds ops to an enclosing scope, ahead of the loops and branches that are open in it."""
        current, self.scope = self.scope, outer
        yield
        self.scope = current

    # Values and calls

    def pure(
        self, name: str, operands: Sequence[Handle], dtype: DType, lanes: int, **attributes: str
    ) -> Val:
        """The result of an op without effects."""
        value, scope = self.place(name, operands, self.type(dtype, lanes), attributes)
        return Val(self, value, scope, dtype, lanes)

    def constant(self, number: float, dtype: DType, lanes: int = 1) -> Val:
        """`number` in each lane. For a 16-bit float, it gives the bits."""
        constant = self._literal(_spell(number, dtype), dtype, lanes)
        constant.known = number
        return constant

    def vector(self, numbers: Sequence[float], dtype: DType) -> Val:
        """A constant with one number for each lane."""
        if len(numbers) == 1:
            return self.constant(numbers[0], dtype)
        spelled = ", ".join([_spell(number, dtype) for number in numbers])
        return self._literal(f"[{spelled}]", dtype, len(numbers))

    def opaque_false(self) -> Val:
        """A false that LLVM cannot fold: whether an address on the stack is negative."""
        self._some_slot = self._some_slot or self.stack(DType.uint8, 1)
        return self._some_slot.to_integer() < 0

    def opaque(self, pointer: Ptr) -> Ptr:
        """The same address, by way of the stack, so that LLVM cannot tell how it was computed."""
        slot = self.stack(DType.int64, 1)
        slot.store_pointer(pointer)
        return slot.load_pointer(pointer.dtype)

    def _literal(self, text: str, dtype: DType, lanes: int) -> Val:
        key = text, dtype, lanes
        if key not in self._constants:
            type_name = self.type_name(dtype, lanes)
            value = {"value": f"{text if lanes == 1 else f'dense<{text}>'} : {type_name}"}
            types = [self.unit.type(type_name)]
            operation = self.emit("arith.constant", [], types, value, scope=self._entry)
            self._constants[key] = Val(self, operation.result, self._entry, dtype, lanes)
        return self._constants[key]

    def index(self, number: Operand) -> Val:
        if isinstance(number, Val):
            return number.to(DType.int64)
        return self.constant(number, DType.int64)

    def unify(self, *operands: Operand, lanes: int = 1) -> list[Val]:
        """`operands` as values of one type: that of the widest `Val`, or else int64."""
        dtype = None
        for operand in operands:
            if isinstance(operand, Val):
                if dtype not in (None, operand.dtype):
                    raise InternalError(f"{dtype} and {operand.dtype} meet in a kernel")
                dtype, lanes = operand.dtype, max(lanes, operand.lanes)
        return [
            x.spread(lanes) if isinstance(x, Val) else self.constant(x, dtype or DType.int64, lanes)
            for x in operands
        ]

    def join(self, lanes: Sequence[Val]) -> Val:
        """Scalars as the lanes of one value."""
        if len(lanes) == 1:
            return lanes[0]
        return self.pure("vector.from_elements", lanes, lanes[0].dtype, len(lanes))

    def reinterpret(self, x: Val, dtype: DType) -> Val:
        """The bits of `x` as lanes of `dtype`, which may have another size."""
        lanes = x.lanes * x.dtype.bits // dtype.bits
        if lanes == x.lanes:
            return x.bitcast(dtype)
        return self.pure("llvm.bitcast", [x], dtype, lanes)

    def retyped(self, x: Val, type_name: str) -> Handle:
        """The bits of `x` in a type that no `Val` has, for an intrinsic."""
        value, scope = self.place("llvm.bitcast", [x], self.unit.type(type_name), {})
        return Handle(self, value, scope, x.dtype)

    def intrinsic(self, name: str, operands: Sequence[Handle], dtype: DType, lanes: int = 1) -> Val:
        """The result of an LLVM intrinsic without effects."""
        return self.pure(
            "llvm.call_intrinsic",
            operands,
            dtype,
            lanes,
            intrin=f'"{name}"',
            op_bundle_sizes="array<i32>",
            operandSegmentSizes=f"array<i32: {len(operands)}, 0>",
        )

    def fma(self, a: Operand, b: Operand, c: Operand) -> Val:
        """`a * b + c`, rounded once where the target has the instruction."""
        x, y, z = self.unify(a, b, c)
        if x.dtype.is_float and self.target.has_fma:
            return self.pure("math.fma", [x, y, z], x.dtype, x.lanes)
        return x * y + z

    def quotient(self, a: Val, b: Val) -> Val:
        """`a / b`, perhaps off by a rounding, for a finite `a` and a `b` from 2**-60 to 2**60."""
        return a / b

    def stack(self, dtype: DType, count: int) -> Ptr:
        """Uninitialized room for a few elements, which lasts until the function returns."""
        element = self.type_name(DType.uint8 if dtype.is_bool else dtype)
        attributes = {"elem_type": element, "alignment": "64"}
        operands, types = [self.index(count)], [self.pointer_type()]
        operation = self.emit("llvm.alloca", operands, types, attributes, scope=self._entry)
        return Ptr(self, operation.result, self._entry, dtype)

    def call(self, callee: str | Ptr, *arguments: Handle | int) -> None:
        """Calls a function by its name or its address."""
        operands = [self.index(x) if isinstance(x, int) else x for x in arguments]
        attributes = {"op_bundle_sizes": "array<i32>"}
        if isinstance(callee, str):
            attributes["callee"] = f"@{callee}"
        else:
            operands.insert(0, callee)
        attributes["operandSegmentSizes"] = f"array<i32: {len(operands)}, 0>"
        self.emit("llvm.call", operands, [], attributes)

    def call_routine(self, name: str, body: Callable[..., None], *arguments: Any) -> None:
        """Runs `body(builder, *arguments)` as a function, which all calls with this `name` share.

        An argument is an int, a scalar, a pointer, or a named tuple of those. The first call sets
        the types of the function's parameters.
        """

        def regrouping(b: Builder, *parameters: Handle) -> None:
            body(b, *_regrouped(arguments, iter(parameters)))

        flat = [self.index(x) if isinstance(x, int) else x for x in _flattened(arguments)]
        types = [PointerTo(x.dtype) if isinstance(x, Ptr) else x.dtype for x in flat]
        self.call(self.unit.routine(name, types, regrouping), *flat)

    def address_of(self, routine: str) -> Ptr:
        attributes = {"global_name": f"@{routine}"}
        value, scope = self.place("llvm.mlir.addressof", [], self.pointer_type(), attributes)
        return Ptr(self, value, scope, DType.uint8)

    # Loops and branches

    def _wrap(self, models: Sequence[H], values: Sequence[Any]) -> list[H]:
        return [model.alike(value, self.scope) for model, value in zip(models, values, strict=True)]

    @contextmanager
    def loop(
        self, start: Operand, stop: Operand, step: Operand = 1, *, runs: bool = False
    ) -> Iterator[Val]:
        """`for i in range(start, stop, step)`. `runs` promises at least one iteration."""
        limits = [self.index(start), self.index(stop), self.index(step)]
        operation = self.emit("scf.for", limits, regions=1)
        with self._inside(operation, 0, [limits[0].ir.type], is_loop=True, runs=runs) as scope:
            yield limits[0].alike(scope.block.arguments[0], scope)
            self.emit("scf.yield")

    def fold(
        self,
        start: Operand,
        stop: Operand,
        initial: Sequence[H],
        body: Callable[[Val, list[H]], Sequence[H]],
        step: Operand = 1,
        *,
        runs: bool = False,
    ) -> list[H]:
        """`for i in range(start, stop, step): carried = body(i, carried)`."""
        limits = [self.index(start), self.index(stop), self.index(step)]
        types = [value.ir.type for value in initial]
        operation = self.emit("scf.for", [*limits, *initial], types, regions=1)
        arguments = [limits[0].ir.type, *types]
        with self._inside(operation, 0, arguments, is_loop=True, runs=runs) as scope:
            counter, *carried = scope.block.arguments
            updated = body(limits[0].alike(counter, scope), self._wrap(initial, carried))
            self.emit("scf.yield", updated)
        return self._wrap(initial, operation.results)

    def repeat(
        self,
        initial: Sequence[H],
        test: Callable[[list[H]], Val],
        body: Callable[[list[H]], Sequence[H]],
    ) -> list[H]:
        """`while test(carried): carried = body(carried)`."""
        types = [value.ir.type for value in initial]
        operation = self.emit("scf.while", initial, types, regions=2)
        with self._inside(operation, 0, types, is_loop=True) as scope:
            carried = self._wrap(initial, scope.block.arguments)
            self.emit("scf.condition", [test(carried), *carried])
        with self._inside(operation, 1, types, is_loop=True) as scope:
            self.emit("scf.yield", body(self._wrap(initial, scope.block.arguments)))
        return self._wrap(initial, operation.results)

    @contextmanager
    def when(self, condition: Val) -> Iterator[None]:
        """`if condition:`, for a scalar bool."""
        with self._inside(self.emit("scf.if", [condition], regions=2), 0):
            yield
            self.emit("scf.yield")

    def branch(
        self, condition: Val | bool, if_true: Callable[[], None], if_false: Callable[[], None]
    ) -> None:
        """`if condition: if_true()`, and else `if_false()`. A Python bool emits only one side."""
        if isinstance(condition, bool):
            (if_true if condition else if_false)()
            return
        operation = self.emit("scf.if", [condition], regions=2)
        for region, body in enumerate((if_true, if_false)):
            with self._inside(operation, region):
                body()
                self.emit("scf.yield")

    def choose(
        self,
        condition: Val,
        if_true: Callable[[], Sequence[H]],
        if_false: Callable[[], Sequence[H]],
    ) -> list[H]:
        """A `branch` that gives the values of the side that runs."""
        # The result types are known only once a branch is built, so a draft holds the branches.
        draft = self.emit("scf.if", [condition], regions=2)
        for region, branch in enumerate((if_true, if_false)):
            with self._inside(draft, region):
                results = branch()
                self.emit("scf.yield", results)
        operation = self.emit("scf.if", [condition], [x.ir.type for x in results], regions=2)
        for source, destination in zip(draft.regions, operation.regions, strict=True):
            source.blocks[0].append_to(destination)
        draft.erase()
        return self._wrap(results, operation.results)


def _flattened(items: Iterable[Any]) -> list[Any]:
    return [leaf for x in items for leaf in (_flattened(x) if isinstance(x, tuple) else [x])]


def _regrouped(models: Iterable[Any], leaves: Iterator[Handle]) -> list[Any]:
    """The inverse of `_flattened`: `leaves` in the named tuples that `models` have."""
    return [
        type(x)(*_regrouped(x, leaves)) if isinstance(x, tuple) else next(leaves) for x in models
    ]


def _spell(number: float, dtype: DType) -> str:
    """`number` as an MLIR literal. A float is given by its bits, which is exact for all of them."""
    if dtype.is_float and not dtype.is_half:
        code = ">f" if dtype is DType.float32 else ">d"
        return "0x" + struct.pack(code, number).hex()
    # Arithmetic on indices wraps, so a coefficient beyond int64 stands for its low bits.
    return str((int(number) + 2**63) % 2**64 - 2**63)
