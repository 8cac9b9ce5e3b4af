"""A module that a CPU's passes have rewritten is refused for a GPU, by the name of the op."""

import pytest

from stagec.compiler.codegen.cpu.generators import GENERATORS as OF_CPUS
from stagec.compiler.codegen.gpu.generators import GENERATORS as OF_GPUS
from stagec.compiler.passes.contracts import check_input
from stagec.errors import UnsupportedError
from stagec.ir.graph import Graph
from tests.dialect.programs import every_op


def test_each_op_that_only_a_cpu_generates_is_refused():
    nodes = {type(node.op): node for node in every_op().entry.all_nodes()}
    for kind in OF_CPUS.keys() - OF_GPUS.keys():
        graph = Graph("main", [value.type for value in nodes[kind].inputs])
        graph.add(nodes[kind].op, graph.parameters)
        with pytest.raises(UnsupportedError, match=f"{nodes[kind].op.name} is made by a late step"):
            check_input(graph, is_for_gpu=True)
