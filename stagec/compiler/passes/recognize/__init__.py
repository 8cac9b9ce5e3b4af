"""Turns what was composed by hand into the composite op that means the same."""

from __future__ import annotations

from stagec.compiler.passes.recognize.attention import attention_rule
from stagec.compiler.passes.recognize.gelu import gelu_rule
from stagec.compiler.passes.recognize.norms import norm_rule
from stagec.compiler.passes.recognize.softmax import softmax_rule
from stagec.compiler.passes.rewrite import Rewriter, rewrite
from stagec.ir.graph import Graph, Node
from stagec.ir.terms import Term

__all__ = ["attention_rule", "formula_rule", "recognize"]


def recognize(entry: Graph) -> Graph:
    """Finds softmax, GELU and the norms, and then attention around a softmax."""
    return rewrite(rewrite(entry, formula_rule), attention_rule)


def formula_rule(rewriter: Rewriter, node: Node) -> Term | None:
    """A softmax, a GELU or a norm in place of the last node of its formula."""
    return softmax_rule(rewriter, node) or gelu_rule(rewriter, node) or norm_rule(rewriter, node)
