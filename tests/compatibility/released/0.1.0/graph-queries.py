from stagec import TensorType, functional as F
from stagec.graph import OpCode, Pattern, VisitAction, trace


def model(x, w):
    hidden = F.relu(x @ w + 1.0)
    pooled = F.mean(hidden + F.tanh(hidden), axis=0)
    return F.exp(pooled)


graph = trace(model, TensorType("float32", [8, 16]), TensorType("float32", [16, 32]))
x, last = graph.node("x"), graph.nodes()[-1]
(relu,) = graph.find_nodes(OpCode.Relu)

linear = Pattern.chain(OpCode.MatMul, OpCode.Add, [OpCode.Relu, OpCode.Gelu], optional=[1])
((product, bias, activation),) = graph.find_pattern(linear)
assert activation == relu

residual = Pattern()
source = residual.add_node(name="source")
branch = residual.add_node(OpCode.Tanh, lambda node: node.out_degree() == 1)
total = residual.add_node(OpCode.Add, commutative=True)
residual.add_edge(source, branch)
residual.add_edge(branch, total, dst_port=0)
residual.add_edge(source, total, dst_port=1)
assert [match["source"] for match in graph.find_pattern(residual)] == [relu]

assert graph.ancestors(relu, max_depth=2) == [bias, product]
seen = []
graph.visit(x, lambda node: VisitAction.Stop if node == relu else seen.append(node))
assert seen == [x, product, bias]

assert graph.count_paths(x, last) == 2
assert graph.count_paths(x, last, avoid=graph.find_nodes(OpCode.Tanh)) == 1
heaviest = graph.critical_path(node_cost=lambda node: node.output().type.nbytes)
assert heaviest.nodes[:2] == [graph.node("w"), product] and heaviest.edges[-1].dst == last

cut = graph.min_value_cut(after=[last])
assert [value.producer.op_code for value in cut.values] == [OpCode.Mean] and cut.bytes == 128
