"""The kernels that are host references of extension ops, and so are calls back into Python."""

from __future__ import annotations

from collections.abc import Hashable

from stagec.ir import ops
from stagec.ir.graph import Graph, Node, Value
from stagec.runtime.program import HostCall


def host_call_of(site: Node) -> HostCall | None:
    """The call that a node makes in place of a launch, if its kernel is a host reference."""
    root = site.op.body.nodes[-1] if isinstance(site.op, ops.Kernel) else None
    if root is None or not (isinstance(root.op, ops.Extension) and root.op.runs_on_host):
        return None
    operands, results = (tuple(x.type for x in values) for values in (root.inputs, root.outputs))
    return HostCall(root.op.family, root.op.payload, operands, results, site.location)


def host_operands(site: Node) -> tuple[Value, ...]:
    """The operands of that call, of which the kernel takes each only once, and then its results."""
    (kernel,) = site.op.graphs
    given = dict(zip(kernel.parameters, site.inputs, strict=True))
    return (*(given[value] for value in kernel.nodes[-1].inputs), *site.outputs)


def is_extension(kernel: Graph) -> bool:
    """Whether an extension op is the whole kernel."""
    return bool(kernel.nodes) and isinstance(kernel.nodes[-1].op, ops.Extension)


def kernel_identity(site: Node, kernel: Graph) -> Hashable:
    """Equal for the sites that share code. An extension op's errors name its line."""
    return (kernel, site.location) if is_extension(kernel) else kernel
