"""Finding nodes by operator, name and pattern."""

import itertools
import random

import pytest

from stagec import functional as F
from stagec.graph import InvalidArgumentError, NameMatch, NotFoundError, OpCode, Pattern, trace
from tests.graph.editing import VECTOR
from tests.graph.querying import ladder, names, once, random_graph, seeds


def found(function, pattern):
    return [names(match) for match in trace(function, VECTOR).find_pattern(pattern)]


def test_nodes_are_found_in_name_order():
    graph = ladder(6)
    sums = ["Add_1", "Add_11", "Add_3", "Add_5", "Add_7", "Add_9"]
    assert names(graph.find_nodes(OpCode.Add)) == sums
    assert names(graph.find_nodes(once(lambda node: node.in_degree() == 2))) == sums
    assert names(graph.find_nodes(predicate=lambda node: node.in_degree() == 2)) == sums
    assert names(graph.find_nodes(OpCode.Add, lambda node: not node.out_degree())) == ["Add_11"]
    assert names(graph.find_nodes_by_name(r"Add_\d+")) == sums
    assert names(graph.find_nodes_by_name("Add_1|_1")) == ["Add_1"]
    assert names(graph.find_nodes_by_name("_1", NameMatch.Anywhere)) == [*sums[:2], "Tanh_10"]


@pytest.mark.parametrize(
    "pattern",
    ["(", "[a", "a{2,1}", r"(a)\1", "(?P<a>x)(?P=a)", "(?=x)x", "(?<!a)x", "a{9999999999}"],
)
def test_a_bad_expression_is_refused(pattern):
    with pytest.raises(InvalidArgumentError, match=r"malformed|neither is supported"):
        ladder(1).find_nodes_by_name(pattern)


@pytest.mark.parametrize("pattern", [r"x|\\1", "[(?=x]", r"\(?=?x", r"\170", "(?i:X)", "[](?!x]"])
def test_text_that_only_looks_like_a_lookaround_or_a_backreference(pattern):
    assert names(ladder(1).find_nodes_by_name(pattern)) == ["x"]


def is_occurrence(pattern, nodes):
    """Whether the pattern's edges have distinct reads, with some commutative nodes exchanged."""

    def fits(wanted, edge, is_exchanged):
        port = 1 - edge.dst_port if is_exchanged and edge.dst_port < 2 else edge.dst_port
        is_source = edge.src == nodes[wanted.src] and wanted.src_port in (None, edge.src_port)
        return is_source and wanted.dst_port in (None, port)

    def is_fed(position):
        wanted = [edge for edge in pattern._edges if edge.dst == position]
        return any(
            all(fits(*pair, is_exchanged) for pair in zip(wanted, edges, strict=True))
            for edges in itertools.permutations(nodes[position].in_edges(), len(wanted))
            for is_exchanged in {False, pattern._nodes[position].commutative}
        )

    pairs = zip(pattern._nodes, nodes, strict=True)
    has_codes = all(wanted.codes is None or node.op_code in wanted.codes for wanted, node in pairs)
    return has_codes and all(map(is_fed, range(len(nodes))))


@seeds
def test_matches_are_disjoint_occurrences_that_leave_none_out(seed):
    graph, rng = random_graph(seed, 8), random.Random(seed)
    for _ in range(6):
        pattern, size = Pattern(), rng.randint(2, 3)
        for _ in range(size):
            codes = rng.choice([None, None, [OpCode.Add, OpCode.Mul, OpCode.Call, OpCode.Concat]])
            pattern.add_node(codes, commutative=rng.random() < 0.5)
        joined = [(node, rng.randrange(node)) for node in range(1, size)]
        joined = [rng.sample(pair, 2) for pair in joined]
        for src, dst in [*joined, *rng.sample(joined, rng.randrange(2))]:
            pattern.add_edge(src, dst, *rng.choices([None, None, None, 0, 1], k=2))
        matches = graph.find_pattern(pattern)
        taken = [node for match in matches for node in match]
        assert len(taken) == len(set(taken))
        assert all(is_occurrence(pattern, match) for match in matches)
        starts = [graph.nodes().index(match[0]) for match in matches]
        assert starts == sorted(starts)
        free = itertools.permutations(set(graph.nodes()) - set(taken), size)
        assert not any(is_occurrence(pattern, nodes) for nodes in free)


def test_occurrences_do_not_overlap():
    def model(x):
        return F.relu(F.relu(F.relu(F.relu(F.relu(x)))))

    pairs = [["Relu_0", "Relu_1"], ["Relu_2", "Relu_3"]]
    assert found(model, Pattern.chain(OpCode.Relu, OpCode.Relu)) == pairs
    first_optional = Pattern.chain(OpCode.Relu, OpCode.Relu, optional=[0])
    assert found(model, first_optional) == [*pairs, [None, "Relu_4"]]


def test_an_absent_node_hands_on_its_input():
    def model(x):
        return F.relu(F.tanh(x)), F.relu(-F.exp(F.tanh(x))), F.relu(-F.tanh(x)), F.sin(F.tanh(x))

    pattern = Pattern.chain(OpCode.Tanh, OpCode.Exp, OpCode.Neg, OpCode.Relu, optional=[1, 2])
    assert found(model, pattern) == [
        ["Tanh_0", None, None, "Relu_1"],
        ["Tanh_2", "Exp_3", "Neg_4", "Relu_5"],
        ["Tanh_6", None, "Neg_7", "Relu_8"],
    ]


@pytest.mark.parametrize("commutative", [False, True])
def test_ports_and_names(commutative):
    pattern = Pattern()
    pattern.add_node(OpCode.Mul, commutative=commutative, name="product")
    source = pattern.add_node()
    pattern.add_node(predicate=once(lambda node: node.op_code is OpCode.Sigmoid), name="gate")
    pattern.add_edge(source, "gate")
    pattern.add_edge(source, "product", dst_port=0)
    pattern.add_edge("gate", "product", dst_port=1)
    graph = trace(
        lambda x, y: (x * F.sigmoid(x), F.sigmoid(y) * y, x * F.sigmoid(y)), *[VECTOR] * 2
    )
    matches = graph.find_pattern(pattern)
    assert [match[source].name for match in matches] == ["x", "y"][: 1 + commutative]
    assert matches[0]["gate"] == matches[0].nodes[2] == graph.node("Sigmoid_0")
    with pytest.raises(NotFoundError, match="other"):
        matches[0]["other"]


def test_a_pattern_that_makes_no_sense_is_refused():
    graph, apart = ladder(1), Pattern.chain(OpCode.Add, OpCode.Tanh)
    apart.add_node(name="alone")
    for request, reason in [
        (lambda: graph.find_pattern(Pattern()), "at least one node"),
        (lambda: graph.find_pattern(Pattern.chain(None, optional=[0])), "not optional"),
        (lambda: graph.find_pattern(apart), "must join all"),
        (lambda: apart.add_edge(0, 3), "no node 3"),
        (lambda: apart.add_edge("lone", 0), "no node 'lone'"),
        (lambda: apart.add_edge(1, 1), "itself"),
        (lambda: apart.add_edge(0, 1, dst_port=-1), "at least 0"),
        (lambda: apart.add_node(name="alone"), "another node"),
        (lambda: Pattern.chain(None, optional=[1]), "no step 1"),
        (lambda: Pattern.chain(*[None] * 12, optional=range(11)), "at most 10"),
    ]:
        with pytest.raises(InvalidArgumentError, match=reason):
            request()
