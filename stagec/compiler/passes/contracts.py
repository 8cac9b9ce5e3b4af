"""Which ops a compile takes in, and which may survive each step. Every compile checks this."""

from __future__ import annotations

from stagec.compiler.passes.accesses import alias_offset
from stagec.compiler.passes.patterns import kernels_in
from stagec.errors import InternalError, InvalidValueError, UnsupportedError
from stagec.ir import ops
from stagec.ir.graph import Graph, Node
from stagec.ir.op import Composite, Op
from stagec.ir.scopes import check_scopes, has_late_sizes

#: The values of `Extension.using` with which an extension op is a kernel by itself.
_OWN_KERNELS = (("cpu_kernel",), ("gpu_kernel",), ("host_reference",))
#: What stays between kernels, besides aliases. None of these is ever inside one.
_BETWEEN_KERNELS = (ops.Nested, ops.RunCheck, ops.Weight)
#: The ops that commit a program to one target's layout of its weights, or of its blocks of work.
_LAID_OUT = (
    ops.BlockSort,
    ops.ListRuns,
    ops.ScanBlocks,
    ops.SetBits,
    ops.FusedRecurrence,
    ops.InBlocks,
    ops.Packed,
    ops.QuantizeInt4,
    ops.RoundGroups,
)
#: The further ops that passes make for a CPU, and for which a GPU has no kernel.
_FOR_CPUS = (ops.DepthwiseConv, ops.DotAttention, ops.Moments, ops.PackMask)


def check_input(entry: Graph, is_for_gpu: bool) -> None:
    """Refuses a module that was printed after a step which committed it to another target."""
    refused = (*_LAID_OUT, *_FOR_CPUS) if is_for_gpu else _LAID_OUT
    for node in entry.all_nodes():
        if isinstance(node.op, refused):
            raise UnsupportedError(
                f"{node.op.name} is made by a late step of the compiler, and cannot be compiled "
                "again; compile the module as it was staged",
                node.location,
            )


def check_contract(step: str, entry: Graph) -> None:
    """Raises an `InternalError` that names the step, if it has left a wrong op or a stray size."""
    kernels = kernels_in(entry) if step == "fuse" else set()
    for graph in entry.reachable():
        for node in graph.nodes:
            if not _may_survive(step, node, is_in_kernel=graph in kernels):
                raise InternalError(f"{node.op.name} has survived the step {step!r}", node.location)
    try:
        if has_late_sizes(entry):
            check_scopes(entry)
    except InvalidValueError as error:
        raise InternalError(f"after the step {step!r}, {error.message}", error.location) from None


def _may_survive(step: str, node: Node, is_in_kernel: bool) -> bool:
    op = node.op
    match step:
        case "simplify" | "recognize":
            return not isinstance(op, ops.Extension) or op.using in _OWN_KERNELS
        case "decompose":
            return _is_primitive(op) and not isinstance(op, ops.Prepare | ops.PackedMatMul)
        case "prepare":
            return _is_primitive(op)
        case "fuse" if isinstance(op, _BETWEEN_KERNELS):
            return not is_in_kernel
        case "fuse":
            return is_in_kernel or isinstance(op, ops.Constant) or alias_offset(node) is not None
    return True


def _is_primitive(op: Op) -> bool:
    if isinstance(op, ops.MatMul):
        return op.accumulator is not None
    return not isinstance(op, Composite | ops.Kernel)
