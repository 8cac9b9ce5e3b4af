"""Builds the `gpu.func` kernels of one `gpu.module`, and the shuffles among the lanes of a warp."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from mlir import ir

from stagec.compiler.codegen.builder.builder import Builder, Parameters, Unit
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Combine, Handle, Val
from stagec.compiler.codegen.math.floats import bits_of
from stagec.ir.dtypes import DType
from stagec.runtime.target import GpuTarget

#: The threads of a warp.
WARP = 32
#: The address spaces of global and of shared memory.
GLOBAL, SHARED = 1, 3
#: A row of the banks of shared memory. Every array there starts one.
SHARED_ALIGNMENT = 128
#: The first array starts a period of the swizzle that `wgmma` reads.
_FIRST_ALIGNMENT = 1024
_SHARED_NAME = "stagec_shared"


class GpuUnit(Unit):
    """A module that holds one `gpu.module`. `lowering.nvvm.kernel_context` must be active."""

    target: GpuTarget

    def __init__(self, target: GpuTarget) -> None:
        super().__init__(target)
        self.module = ir.Module.parse(
            f"""gpu.module @kernels {{
              llvm.mlir.global external @{_SHARED_NAME}()
                {{addr_space = {SHARED} : i32, alignment = {_FIRST_ALIGNMENT}}}
                : !llvm.array<0 x i8>
            }}"""
        )
        self.body = self.module.body.operations[0].regions[0].blocks[0]

    def new_builder(self) -> GpuBuilder:
        return GpuBuilder(self)


class GpuBuilder(Builder):
    """Adds the ops that one thread runs. Pointers are generic: LLVM infers their address spaces."""

    target: GpuTarget

    def __init__(self, unit: GpuUnit) -> None:
        super().__init__(unit)
        # An invariant load goes through the read-only cache, and may pass any store. It may pass
        # the wait for the previous kernel too.
        self.constant_load = {} if unit.target.is_hopper else {"invariant": "unit"}

    def begin_kernel(self, parameters: Parameters) -> list[Any]:
        """Starts this builder's kernel, and gives its arguments."""
        self._function = ir.Operation.create("gpu.func", regions=1, ip=False)
        return self._enter(self._function, parameters)

    def drop_if_unused(self, argument: Handle) -> bool:
        """Removes a parameter that the kernel does not use, and tells whether it did."""
        if any(True for _ in argument.ir.uses):
            return False
        self._entry.block.erase_argument(ir.BlockArgument(argument.ir).arg_number)
        return True

    def end_kernel(self, name: str, threads: int, min_blocks: int) -> None:
        """Adds the kernel to its module. A multiprocessor gets room for `min_blocks` blocks."""
        self.emit("gpu.return")
        self._entry.is_open = False
        types = ", ".join(str(argument.type) for argument in self._entry.block.arguments)
        attributes = {
            "function_type": f"({types}) -> ()",
            "gpu.kernel": "unit",
            "known_block_size": f"array<i32: {threads}, 1, 1>",
            # Left to itself, the assembler spills or waits for each load, to fit one more block.
            "nvvm.minctasm": f"{min_blocks} : i32",
        }
        for key, text in attributes.items():
            self._function.attributes[key] = self.unit.attribute(text)
        self._function.attributes["sym_name"] = ir.StringAttr.get(name)
        self.unit.body.append(self._function)

    def pure(
        self, name: str, operands: Sequence[Handle], dtype: DType, lanes: int, **attributes: str
    ) -> Val:
        """A `math` op is LLVM's intrinsic, as MLIR would call libdevice, which drivers lack."""
        if not name.startswith("math."):
            return super().pure(name, operands, dtype, lanes, **attributes)
        function = name.removeprefix("math.").replace("absf", "fabs")
        return self.intrinsic(f"llvm.{function}", operands, dtype, lanes)

    def quotient(self, a: Val, b: Val) -> Val:
        """Refines the hardware's reciprocal. A full division would branch for extreme operands."""
        if b.dtype is not DType.float32:
            return a / b
        name = "llvm.nvvm.rcp.approx.ftz.f"
        inverse = self.join([self.intrinsic(name, [b.lane(i)], b.dtype) for i in range(b.lanes)])
        rough = a * inverse
        return self.fma(self.fma(-b, rough, a), inverse, rough)

    def thread_id(self) -> Val:
        """The running thread's number in its block, as an int64."""
        return self._id("gpu.thread_id")

    def block_id(self) -> Val:
        """The running block's number in its grid, as an int64."""
        return self._id("gpu.block_id")

    def _id(self, name: str) -> Val:
        value, scope = self.place(name, [], self.unit.type("index"), {"dimension": "#gpu<dim x>"})
        return self.pure(
            "arith.index_castui", [Val(self, value, scope, DType.int64, 1)], DType.int64, 1
        )

    def await_predecessor(self) -> None:
        """Programmatic dependent launch: lets the next kernel start, and awaits the last one."""
        for action in ("launch_dependents", "wait"):
            self.emit("nvvm.griddepcontrol", [], [], {"kind": f"#nvvm<grid_dep_action {action}>"})

    def prefetch(self, start: Ptr, nbytes: Val) -> None:
        """Asks for global memory to be brought into the L2 cache, in multiples of 16 bytes."""
        self.emit("nvvm.cp.async.bulk.prefetch", [in_space(start, GLOBAL), nbytes.to(DType.uint32)])

    def shared_memory(self) -> Ptr:
        """The start of the block's shared memory, whose size the launch gives."""
        pointer_type = self.unit.type(f"!llvm.ptr<{SHARED}>")
        name = {"global_name": f"@{_SHARED_NAME}"}
        start = Handle(
            self, *self.place("llvm.mlir.addressof", [], pointer_type, name), DType.uint8
        )
        value, scope = self.place("llvm.addrspacecast", [start], self.pointer_type(), {})
        return Ptr(self, value, scope, DType.uint8, SHARED_ALIGNMENT)


def in_space(pointer: Ptr, space: int) -> Ptr:
    """A generic pointer as one into an address space, which some instructions demand."""
    b = pointer.builder
    wanted = b.unit.type(f"!llvm.ptr<{space}>")
    return pointer.alike(*b.place("llvm.addrspacecast", [pointer], wanted, {}))


def shuffle(x: Val, kind: Literal["bfly", "up", "idx"], by: int) -> Val:
    """The `x` of another thread, for any dtype and any number of lanes.

    That thread is this one's number xor `by` ("bfly"), `by` lower ("up"), or `by` itself ("idx").
    Where there is none, a thread gets its own `x`. The whole warp must reach it together.
    """
    b = x.builder
    if x.lanes > 1:
        return b.join([shuffle(x.lane(i), kind, by) for i in range(x.lanes)])
    amount, everyone = b.constant(by, DType.int32), b.constant(-1, DType.int32)
    bound = b.constant(0 if kind == "up" else WARP - 1, DType.int32)

    def exchange(word: Val) -> Val:
        attributes = {"kind": f"#nvvm<shfl_kind {kind}>"}
        operation = b.emit(
            "nvvm.shfl.sync", [everyone, word, amount, bound], [word.ir.type], attributes
        )
        return word.alike(operation.result, b.scope)

    if x.dtype.is_bool:
        return exchange(x.to(DType.uint32)).ne(0)
    bits = bits_of(x)
    received = exchange(bits.to(DType.uint32)).to(bits.dtype)
    if x.dtype.bits == 64:
        received |= exchange((bits >> 32).to(DType.uint32)).to(bits.dtype) << 32
    return received.bitcast(x.dtype)


def warp_reduce(x: Val, combine: Combine, threads: int = WARP, spacing: int = 1) -> Val:
    """Folds `x` over each group of `threads` that lie `spacing` apart. Both are powers of two.

    `combine` must commute. Every thread of a group then gets the same result.
    """
    while threads > 1:
        threads //= 2
        x = combine(x, shuffle(x, "bfly", threads * spacing))
    return x
