"""The generators of depthwise convolutions, and of those with narrow groups.

`problem.py` describes a convolution, and `stencil.py` does its arithmetic in registers. `strips.py`
has the loops for vectors that run along the channels, and `planes.py` those for vectors that run
along the rows. `tasks.py` cuts the strips, and `pointwise.py` adds to their work the 1x1
convolutions on either side.
"""

from __future__ import annotations

from stagec.compiler.codegen.cpu.depthwise.planes import Planes
from stagec.compiler.codegen.cpu.depthwise.problem import Problem
from stagec.compiler.codegen.cpu.depthwise.strips import Strips
from stagec.compiler.codegen.cpu.kernel import Kernel
from stagec.ir.graph import Node


def emit_depthwise(kernel: Kernel, node: Node) -> None:
    problem = Problem(kernel, node)
    (Planes if problem.is_planar() else Strips)(problem).emit()
