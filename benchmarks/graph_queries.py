"""Times the queries of `ModelGraph` on large graphs: `python -m benchmarks.graph_queries`.

docs/performance.md describes the method.
"""

from __future__ import annotations

import argparse
import gc
import re
import sys
from collections.abc import Callable
from time import process_time

from stagec import Tensor, TensorType
from stagec import functional as F
from stagec.graph import ModelGraph, OpCode, Pattern, TopologicalOrder, trace

BOUND_SECONDS = 2.0


def chain(x: Tensor, size: int) -> Tensor:
    """As deep as a graph can be."""
    for _ in range(size - 1):
        x = F.tanh(x)
    return x


def ladder(x: Tensor, size: int) -> Tensor:
    """Pairs of nodes that both read the pair before, so each pair doubles the paths."""
    left, right = F.tanh(x), F.relu(x)
    for _ in range((size - 4) // 2):
        left, right = left + right, left * right
    return left + right


def wide(x: Tensor, size: int) -> Tensor:
    """Branches of two nodes, between one input and one concatenation."""
    return F.concat([F.relu(F.tanh(x)) for _ in range((size - 2) // 2)])


SHAPES = {"Chain": chain, "Ladder": ladder, "Wide": wide}


def queries(graph: ModelGraph) -> dict[str, Callable[[], object]]:
    """Each query spans the whole graph."""
    nodes = graph.nodes()
    first, last = nodes[0], nodes[-1]
    pair = Pattern.chain([OpCode.Tanh, OpCode.Add], [OpCode.Tanh, OpCode.Relu, OpCode.Mul])
    # A ladder has too many paths to count, and one without its products has one.
    avoid = graph.find_nodes(OpCode.Mul)
    return {
        "walk": lambda: graph.walk(first),
        "visit": lambda: graph.visit(first, lambda node: None, edge_filter=lambda edge: True),
        "ancestors": lambda: graph.ancestors(last),
        "descendants": lambda: graph.descendants(first),
        "edges_between": lambda: graph.edges_between(nodes[-2], last),
        "would_create_cycle": lambda: graph.would_create_cycle(last, first),
        "producer_cone": lambda: graph.producer_cone([last]),
        "consumer_cone": lambda: graph.consumer_cone([first]),
        "between": lambda: graph.between(first, last),
        "is_convex": lambda: graph.is_convex(nodes),
        "lowest_common_ancestors": lambda: graph.lowest_common_ancestors([nodes[1], last]),
        "weakly_connected_components": graph.weakly_connected_components,
        "has_path": lambda: graph.has_path(first, last),
        "count_paths": lambda: graph.count_paths(first, last, avoid=avoid),
        "find_paths_to": lambda: list(graph.find_paths_to(first, last.__eq__, limit=10)),
        "all_simple_paths": lambda: list(graph.all_simple_paths(first, last, limit=10)),
        "all_simple_edge_paths": lambda: list(graph.all_simple_edge_paths(first, last, limit=10)),
        "shortest_path": lambda: graph.shortest_path(first, last),
        "shortest_path(edge_cost)": lambda: graph.shortest_path(first, last, edge_cost=_one),
        "critical_path": lambda: graph.critical_path(_one, _one),
        "dominators": graph.dominators,
        "post_dominators": graph.post_dominators,
        "region": lambda: graph.region(first, last),
        "split_points": graph.split_points,
        "merge_point": lambda: graph.merge_point(nodes),
        "layers": graph.layers,
        "depths": graph.depths,
        "topological_order": graph.topological_order,
        "topological_order(Lexicographic)": lambda: graph.topological_order(
            TopologicalOrder.Lexicographic
        ),
        "random_topological_order": lambda: graph.random_topological_order(0),
        "is_topological_order": lambda: graph.is_topological_order(nodes),
        "find_cycle": graph.find_cycle,
        "find_nodes": lambda: graph.find_nodes(lambda node: True),
        "find_nodes_by_name": lambda: graph.find_nodes_by_name(r"\w+_\d+"),
        "find_pattern": lambda: graph.find_pattern(pair),
        "to_networkx": graph.to_networkx,
        "min_value_cut": lambda: graph.min_value_cut(after=[last]),
    }


def _one(item: object) -> float:
    return 1.0


def seconds(graph: ModelGraph, run: Callable[[], object]) -> float:
    """The CPU time of `run` as the first query after an edit, which has to rebuild the index."""
    name = graph.output_names()[0]
    graph.rename_output(name, f"{name}'")
    gc.collect()
    started = process_time()
    run()
    return process_time() - started


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=100_000, help="default: 100000")
    parser.add_argument("--rounds", type=int, default=2, help="default: 2")
    parser.add_argument("--only", type=re.compile, default="", help="a regular expression")
    options = parser.parse_args(arguments)
    if options.nodes < 4 or options.rounds < 1:
        parser.error("at least 4 nodes and 1 round are needed")

    rows: dict[str, list[float]] = {}
    for shape in SHAPES.values():
        graph = trace(shape, TensorType("float32", [4]), options.nodes)
        for name, run in queries(graph).items():
            if options.only.search(name):
                best = min(seconds(graph, run) for _ in range(options.rounds))
                rows.setdefault(name, []).append(best)
    print(f"| Query | {' | '.join(SHAPES)} |\n|---|{'---:|' * len(SHAPES)}")
    for name, times in rows.items():
        print(f"| `{name}` | {' | '.join(f'{time:.2f}' for time in times)} |")
    rows.pop("min_value_cut", None)  # A maximum flow is not linear.
    if slow := [name for name, times in rows.items() if max(times) > BOUND_SECONDS]:
        sys.exit(f"over {BOUND_SECONDS} s: {', '.join(slow)}")


if __name__ == "__main__":
    main()
