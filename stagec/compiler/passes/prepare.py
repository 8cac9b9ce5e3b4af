"""Moves work on weights alone to binding, and packs the weights of matmuls there."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache

from stagec.compiler.passes.bfloat16 import stored_for_tiles
from stagec.compiler.passes.blocks import is_lookup, keep_block_weights
from stagec.compiler.passes.dots import by_dot_products
from stagec.compiler.passes.mixing_bits import choose_mix
from stagec.compiler.passes.packing import Asserted, known_at_binding, packed_matmul
from stagec.compiler.passes.patterns import behind, is_parameter, nodes_behind
from stagec.compiler.passes.quantize import (
    find_quantized,
    is_worth_quantizing,
    quantized_matmuls,
    quantized_rows,
)
from stagec.compiler.passes.recurrences import packed_recurrence
from stagec.compiler.passes.rewrite import Rewriter, copy_node, rewrite
from stagec.compiler.passes.sink_weights import unwidened
from stagec.compiler.passes.stacks import choose_before_products, multiply_whole_stacks
from stagec.compiler.passes.tables import condense_checks, stored_at_binding, with_safe_indices
from stagec.ir import ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import View
from stagec.ir.ops.terms import Term
from stagec.ir.quantization import Quantization
from stagec.runtime.target import CpuTarget, Target


def prepare_weights(
    entry: Graph, target: Target, quantization: Quantization | None, formats: Mapping[str, str]
) -> Graph:
    """Packs each weight on the right of a matmul, and wraps all work on weights in `Prepare`.

    `formats` has the block format of each weight that is given in one.
    """
    quantized: set[Value] = set()
    if isinstance(target, CpuTarget) or quantization is not None:
        entry = multiply_whole_stacks(entry)
    entry = keep_block_weights(entry, formats, target, quantization)
    if quantization is not None:
        entry, quantized, _ = find_quantized(entry, quantization)
    entry = _hoist(condense_checks(_pack(entry, target, quantization, quantized)))
    return choose_before_products(entry)


def _pack(
    entry: Graph, target: Target, quantization: Quantization | None, quantized: set[Value]
) -> Graph:
    """Replaces each matmul whose right operand binding knows by one that reads it packed."""
    known, readers = cache(known_at_binding), cache(Graph.readers)
    products: dict[Node, Term] = {}
    is_rounded = quantization is not None and quantization._rounds_to_bfloat16

    def is_packed(node: Node, graph: Graph) -> bool:
        if not isinstance(node.op, ops.MatMul) or node.output in known(graph):
            return False
        # A 16-bit float stays one, for the kernel to widen. So do codes that floats multiply.
        right, accumulator = node.inputs[1], node.op.accumulator
        is_codes = right.dtype is DType.int8 and accumulator is DType.float32
        return right in known(graph) and (is_codes or right.dtype.widened is accumulator)

    def is_quantized(node: Node, graph: Graph) -> bool:
        return is_packed(node, graph) and node.inputs[1] in quantized and is_worth_quantizing(node)

    mix = choose_mix(entry, quantization, target, is_quantized, quantized)

    def rule(rewriter: Rewriter, node: Node) -> Term | None:
        graph = rewriter.old
        if is_lookup(node) and (table := unwidened(node.inputs[0])) in mix.tables:
            ids, format = rewriter.term(node.inputs[1]), mix.tables[table]
            return quantized_rows(rewriter.term(table), ids, format, target).cast(node.output.dtype)
        if isinstance(node.op, ops.FusedRecurrence):
            request = quantization if node.inputs[1] in quantized else None
            return packed_recurrence(node.op, rewriter.operands(node), target, request)
        if not isinstance(node.op, ops.MatMul):
            return None
        left, right = rewriter.operands(node)
        if is_rounded and left.dtype is DType.bfloat16 and node.inputs[0] not in known(graph):
            left = stored_for_tiles(left, right, target)
        if quantization is None or is_rounded or not is_quantized(node, graph):
            product = by_dot_products(left, right, node.inputs[1] in known(graph), target)
            if product is None and is_packed(node, graph):
                return packed_matmul(left, right, node.output.dtype, target)
            return left.apply(node.op, right) if product is None and is_rounded else product
        if node not in products:  # The matmuls that share a left operand are made together.
            sharing = [x for x in readers(graph)[node.inputs[0]] if x.inputs[0] is node.inputs[0]]
            siblings = [x for x in dict.fromkeys(sharing) if is_quantized(x, graph)]
            rights = [rewriter.term(sibling.inputs[1]) for sibling in siblings]
            made = quantized_matmuls(left, rights, quantization, target, mix)
            products.update(zip(siblings, made, strict=True))
        return products[node]

    return rewrite(entry, rule)


def _hoist(entry: Graph) -> Graph:
    """Replaces each value that binding can compute, and a run needs, by a `Prepare`."""
    hoisted = {value for graph in entry.reachable() for value in _worth_hoisting(graph)}
    recipes: dict[str, Graph] = {}

    def rule(rewriter: Rewriter, node: Node) -> list[Term] | None:
        if hoisted.isdisjoint(node.outputs) or not node.inputs:
            return None
        recipe, sources = _recipe_for(node)
        op = ops.Prepare(recipes.setdefault(recipe.digest, recipe))
        return rewriter.make(op, *map(rewriter.term, sources))

    return rewrite(entry, rule)


def _worth_hoisting(graph: Graph) -> Iterator[Value]:
    """The packed weights, and the results of other work on weights that is more than views."""
    known = stored_at_binding(graph)
    computed: set[Value] = set()
    for node in graph.nodes:
        if isinstance(node.op, ops.PhasedConv | ops.DotMatMul):  # Each run may have to pack.
            yield from (x for x in node.inputs[1:] if _packs_known(x, known))
        elif isinstance(node.op, ops.Packed):
            yield from node.inputs[1:]
        elif isinstance(node.op, ops.DepthwiseConv):
            yield from known.intersection(node.inputs[1:])
        elif isinstance(node.op, ops.PackedRecurrence):
            yield from node.op.named(node.inputs).packed
        if known.isdisjoint(node.outputs):
            yield from computed.intersection(node.inputs)
        elif node.inputs and (not isinstance(node.op, View) or node.inputs[0] in computed):
            computed.add(node.output)
    yield from computed.intersection(graph.results)


def _packs_known(panels: Value, known: set[Value]) -> bool:
    """Whether `panels` only rearrange what binding knows, and fill it up."""
    matrices = behind(panels, ops.Permute, ops.Reshape)
    if isinstance(matrices.op, ops.Pad) and not matrices.op.symbolic_sizes:
        return all(_packs_known(operand, known) for operand in matrices.operands)
    return panels in known or matrices in known


def _recipe_for(root: Node) -> tuple[Graph, list[Value]]:
    """The graph that computes `root`, and the weights and constants that are its parameters."""
    recipe, sources = Graph("prepare"), []
    renamed: dict[Value, Value] = {}
    for node in nodes_behind(root, lambda _: True):
        if is_parameter(node.op):
            sources.append(node.output)
            renamed[node.output] = recipe.add_parameter(node.output.type)
        elif isinstance(node.op, Asserted):
            renamed[node.output], holds = (renamed[value] for value in node.inputs)
            # The assertion becomes an index into an axis of one element: only 0 is in range.
            fails = recipe.add(ops.Elementwise("bitwise_invert"), [holds]).output
            index = recipe.add(ops.Cast(DType.uint8), [fails]).output
            recipe.add(ops.CheckIndices(1, 1, False), [index], node.location)
        elif isinstance(node.op, ops.Indexed):
            operands = [renamed[value] for value in node.inputs]
            safe = with_safe_indices(node.op, operands, lambda *made: recipe.add(*made).output)
            renamed[node.output] = recipe.add(node.op, safe).output
        else:
            copy_node(node, recipe, renamed)
    recipe.results = (renamed[root.output],)
    return recipe, sources
