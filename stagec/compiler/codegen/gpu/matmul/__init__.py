"""The generator of matmuls, and so of convolutions, with their epilogues."""

from __future__ import annotations

from stagec.compiler.codegen.common.sizes import excess, one_if_zero
from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.compiler.codegen.gpu.matmul.dispatch import choose
from stagec.compiler.codegen.gpu.matmul.problem import Parts, Product
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.graph import Node


def emit_matmul(kernel: GpuKernel, node: Node) -> None:
    product, size = Product(node), node.output.type.size
    launches = []
    gates: list[Size] = []
    further_parts: Size = 0
    for choice in choose(product, kernel.target):
        if (gate := one_if_zero(choice.obstacle, *gates)) != 0:
            launches.append(choice)
            gates.append(gate)
            further_parts = dims.add(further_parts, dims.multiply(gate, excess(choice.parts, 1)))
    parts = dims.add(further_parts, 1)
    is_split = dims.subtract(1, one_if_zero(further_parts))
    room = kernel.reserve(product.dtype, dims.product((is_split, parts, size)))
    for number, (choice, gate) in enumerate(zip(launches, gates, strict=True)):
        if number:
            kernel.next_launch()
        choice.way.emit(kernel, gate, Parts(product, choice.parts, room))
    if is_split != 0:
        kernel.next_launch()
        Parts(product, parts, room).emit_join(kernel, is_split)
