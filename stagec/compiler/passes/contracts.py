"""Which ops a compile takes in, and which may survive each step. Every compile checks this."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from stagec.compiler.passes.accesses import alias_offset
from stagec.errors import InternalError, UnsupportedError
from stagec.ir import ops
from stagec.ir.graph import Graph, Node
from stagec.ir.op import Composite

#: The ways in which an extension op is a kernel by itself.
_OWN_KERNELS = (("cpu_kernel",), ("gpu_kernel",), ("host_reference",))
#: What stays between kernels, besides aliases. None of these is ever inside one.
_BETWEEN_KERNELS = (ops.Nested, ops.RunCheck, ops.Weight)
#: The ops that commit a program to one target's layout of its weights.
_LAID_OUT = (ops.Packed, ops.QuantizeInt4)


def check_input(entry: Graph) -> None:
    """Refuses a module that was printed after a step which laid out its weights."""
    for node in entry.all_nodes():
        if isinstance(node.op, _LAID_OUT):
            raise UnsupportedError(
                f"{node.op.name} is made by a late step of the compiler, and cannot be compiled "
                "again; compile the module as it was staged",
                node.location,
            )


def _undecided(entry: Graph) -> Iterator[Node]:
    """The extension ops whose way to run is still open, or is by other ops."""
    for node in entry.all_nodes():
        if isinstance(node.op, ops.Extension) and node.op.using not in _OWN_KERNELS:
            yield node


def _not_primitive(entry: Graph, *also: type) -> Iterator[Node]:
    """The composites, kernels and matmuls without an accumulator, and the ops in `also`."""
    refused = (Composite, ops.Kernel, *also)
    for node in entry.all_nodes():
        lacks_accumulator = isinstance(node.op, ops.MatMul) and node.op.accumulator is None
        if lacks_accumulator or isinstance(node.op, refused):
            yield node


def _misplaced(entry: Graph) -> Iterator[Node]:
    """Work outside a kernel, and what a kernel cannot do inside one."""
    graphs = list(entry.reachable())
    kernels = {n.op.body for graph in graphs for n in graph.nodes if isinstance(n.op, ops.Kernel)}
    for graph in graphs:
        for node in graph.nodes:
            if isinstance(node.op, _BETWEEN_KERNELS):
                is_in_place = graph not in kernels
            else:
                is_in_place = graph in kernels or _does_no_work(node)
            if not is_in_place:
                yield node


def _does_no_work(node: Node) -> bool:
    return isinstance(node.op, ops.Constant) or alias_offset(node) is not None


#: For each step: the nodes that it must not have left.
_FORBIDDEN: dict[str, Callable[[Graph], Iterator[Node]]] = {
    "simplify": _undecided,
    "recognize": _undecided,
    "decompose": lambda entry: _not_primitive(entry, ops.Prepare, ops.PackedMatMul),
    "prepare": _not_primitive,
    "fuse": _misplaced,
}


def check_contract(step: str, entry: Graph) -> None:
    """Raises an `InternalError` that names the step, if it has left an op that it must not."""
    if step in _FORBIDDEN and (node := next(_FORBIDDEN[step](entry), None)) is not None:
        raise InternalError(f"{node.op.name} has survived the step {step!r}", node.location)
