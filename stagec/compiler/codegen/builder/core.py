"""Builds an MLIR function from typed values: its signature, constants, ops and calls."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from mlir import ir

from stagec.compiler.codegen.builder.control_flow import ControlFlow
from stagec.compiler.codegen.builder.placement import Attributes, Scope
from stagec.compiler.codegen.builder.pointers import PointerTo, Ptr
from stagec.compiler.codegen.builder.values import Handle, Operand, Val
from stagec.errors import InternalError
from stagec.ir.dtypes import DType

if TYPE_CHECKING:
    from stagec.compiler.codegen.builder.unit import Unit

Parameters: TypeAlias = "Sequence[DType | PointerTo]"


class Routine(NamedTuple):
    """A function of a `Unit`."""

    name: str
    #: What its body returns, which gives each call the type of its result.
    result: Val | None


class Builder(ControlFlow):
    """Adds ops to one function."""

    def __init__(self, unit: Unit) -> None:
        super().__init__(unit)
        self.target = unit.target
        #: What a load says about memory that the function never writes.
        self.constant_load: Attributes = {}
        self._constants: dict[Hashable, Val] = {}
        self._some_slot: Ptr | None = None

    def define(
        self,
        name: str,
        parameters: Parameters,
        body: Callable[..., Val | None],
        exported: bool,
    ) -> Routine:
        """Builds this builder's function. `Unit.routine` is the way to call it."""
        function = ir.Operation.create("llvm.func", regions=1, ip=False)
        arguments = self._enter(function, parameters)
        types = [argument.ir.type for argument in arguments]
        result = body(self, *arguments)
        self.emit("llvm.return", [] if result is None else [result])
        self._entry.is_open = False
        returns = "void" if result is None else str(result.ir.type)
        signature = f"!llvm.func<{returns} ({', '.join(map(str, types))})>"
        linkage = f"#llvm.linkage<{'external' if exported else 'internal'}>"
        function.attributes["sym_name"] = ir.StringAttr.get(name)
        function.attributes["function_type"] = self.unit.attribute(signature)
        function.attributes["linkage"] = self.unit.attribute(linkage)
        function.attributes["no_unwind"] = self.unit.attribute("unit")
        self.unit.body.append(function)
        return Routine(name, result)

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

    # Ops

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
        return self.pure("llvm.ptrtoint", [self._some_slot], DType.int64, 1) < 0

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

    def call(self, callee: Routine | Ptr, *arguments: Handle | int) -> Any:
        """Calls a routine, and gives its result. A function pointer must return nothing."""
        operands = [self.index(x) if isinstance(x, int) else x for x in arguments]
        attributes = {"op_bundle_sizes": "array<i32>"}
        result = None
        if isinstance(callee, Routine):
            attributes["callee"], result = f"@{callee.name}", callee.result
        else:
            operands.insert(0, callee)
        attributes["operandSegmentSizes"] = f"array<i32: {len(operands)}, 0>"
        types = [] if result is None else [result.ir.type]
        operation = self.emit("llvm.call", operands, types, attributes)
        if result is None:
            return None
        return Val(self, operation.result, self.scope, result.dtype, result.lanes)

    def address_of(self, routine: Routine) -> Ptr:
        attributes = {"global_name": f"@{routine.name}"}
        value, scope = self.place("llvm.mlir.addressof", [], self.pointer_type(), attributes)
        return Ptr(self, value, scope, DType.uint8)


def _spell(number: float, dtype: DType) -> str:
    """`number` as an MLIR literal. A float is given by its bits, which is exact for all of them."""
    if dtype.is_float and not dtype.is_half:
        code = ">f" if dtype is DType.float32 else ">d"
        return "0x" + struct.pack(code, number).hex()
    # Arithmetic on indices wraps, so a coefficient beyond int64 stands for its low bits.
    return str((int(number) + 2**63) % 2**64 - 2**63)
