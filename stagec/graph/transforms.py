"""The compiler's passes, as transforms for `ModelGraph.optimize`. Each covers every body.

`defaults` lists those that run by default, which is all but `inline_calls`, `decompose` and
`fuse_kernels`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from stagec.compiler.passes import decompose as decomposition
from stagec.compiler.passes import recognize
from stagec.compiler.passes.attention import attention_rule
from stagec.compiler.passes.fusion import fuse
from stagec.compiler.passes.outline import outline
from stagec.compiler.passes.rewrite import Rule, rewrite, simplify
from stagec.errors import InvalidTypeError
from stagec.frontend.tracing.callables import choose_name
from stagec.graph.core.store import ValueRecord
from stagec.graph.errors import check_type
from stagec.graph.opcodes import OpCode
from stagec.ir import ops
from stagec.ir.graph import Graph, Module

if TYPE_CHECKING:
    from stagec.graph.model import ModelGraph


__all__ = [
    "Transform",
    "decompose",
    "defaults",
    "eliminate_common_subexpressions",
    "eliminate_dead_code",
    "fold_constants",
    "fuse_kernels",
    "inline_calls",
    "mark_shape_lane",
    "outline_repeats",
    "recognize_attention",
    "recognize_formulas",
]


@dataclass(frozen=True)
class DefaultsOptions:
    """Which of the default transforms `optimize` runs. One that is off may not be in its list.

    `outline_repeats`, `fold_constants` and `eliminate_common_subexpressions` each switch the
    transform of that name.
    """

    outline_repeats: bool = True
    fold_constants: bool = True
    eliminate_common_subexpressions: bool = True
    #: Both `recognize_formulas` and `recognize_attention`, which may change the rounding.
    recognize: bool = True


class Transform:
    """A step of `ModelGraph.optimize`: a function that edits the graph that it is given, in place.

    The optimizer sees whether it changed anything. `name` is that of `fn` by default. `after` holds
    the transforms, or their names, that this one must follow if a list has them, and `before` those
    that it must precede. With `each_body`, `fn` also gets every body of the model, once each.
    """

    def __init__(
        self,
        fn: Callable[[ModelGraph], object],
        name: str | None = None,
        *,
        after: Iterable[Transform | str] = (),
        before: Iterable[Transform | str] = (),
        each_body: bool = False,
    ) -> None:
        self.fn, self.name, self.each_body = fn, choose_name(fn, name), each_body
        self.after, self.before = _names(after, "after"), _names(before, "before")

    def __repr__(self) -> str:
        return f"<Transform {self.name}>"


def _names(others: Iterable[Transform | str], role: str) -> tuple[str, ...]:
    is_single = isinstance(others, str) or not isinstance(others, Iterable)
    names = [x.name if isinstance(x, Transform) else x for x in ([others] if is_single else others)]
    if not all(isinstance(name, str) for name in names):
        raise InvalidTypeError(f"{role} holds transforms or their names, not {others!r:.80}")
    return tuple(map(str, names))


def _mark_shape_lane(graph: ModelGraph) -> None:
    """Marks the integers and bools that come from sizes and positions, and from no data."""
    store = graph._store
    lane: set[ValueRecord] = set()
    for node in store.order:
        reads = [value for _, value in node.reads() if not isinstance(value.source, ops.Constant)]
        is_derived = reads and lane.issuperset(reads) and not isinstance(node.op, ops.Nested)
        if is_derived or isinstance(node.op, ops.DimValue | ops.Iota):
            lane.update(value for value in node.outputs if not value.type.dtype.is_float)
    if lane != store.shape_lane:
        store.journal.set(store, "shape_lane", frozenset(lane))


def _of_pass(name: str, run: Callable[[Graph], Graph], *after: Transform) -> Transform:
    return Transform(lambda graph: graph._program.apply_pass(run), name, after=after)


def _only(rule: Rule) -> Callable[[Graph], Graph]:
    """A pass that applies `rule` alone. Folding and merging have their own transforms."""
    return partial(rewrite, rule=rule, folds=False, shares=False)


def _outline(graph: ModelGraph) -> None:
    program = graph._program

    def run(entry: Graph) -> Graph:
        module = outline(Module(entry))
        for name in module.snapshots.keys() - program.snapshots.keys():
            program.journal.put(program.snapshots, name, module.snapshots[name])
        return module.entry

    program.apply_pass(run)


def _inline(graph: ModelGraph) -> None:
    for node in graph.nodes():
        if node.op_code is OpCode.Call:
            graph.inline_call(node)


def _unless_fused(run: Callable[[Graph], Graph]) -> Callable[[Graph], Graph]:
    """Skips `run` on a fused graph: it would take each kernel for a body, and never converge."""

    def run_once(entry: Graph) -> Graph:
        nodes = entry.all_nodes()
        return entry if any(isinstance(node.op, ops.Kernel) for node in nodes) else run(entry)

    return run_once


#: Removes the nodes that no output, write or check depends on.
eliminate_dead_code = Transform(
    lambda graph: graph._store.remove_dead(), "eliminate_dead_code", each_body=True
)
#: Turns blocks that differ only in their weights into calls of one body. It does not run on a graph
#: that was traced with `allow_subgraphs=False`.
outline_repeats = Transform(_outline, "outline_repeats")
#: Computes small constant expressions, and drops identities such as `x * 1`.
fold_constants = _of_pass("fold_constants", partial(simplify, shares=False))
#: Merges nodes that compute the same from the same values.
eliminate_common_subexpressions = _of_pass(
    "eliminate_common_subexpressions", partial(simplify, folds=False)
)
#: Turns a softmax, a norm or a GELU that is composed by hand into one node.
recognize_formulas = _of_pass("recognize_formulas", _only(recognize.formula_rule))
#: Turns a softmax between two matmuls into one node, which never stores the scores. It must follow
#: `recognize_formulas`.
recognize_attention = _of_pass("recognize_attention", _only(attention_rule), recognize_formulas)
#: Marks the arithmetic on shapes and indices, for the walks' `skip_shape_lane`.
mark_shape_lane = Transform(_mark_shape_lane, "mark_shape_lane", each_body=True)

#: Replaces every call by a copy of its body.
inline_calls = Transform(_inline, "inline_calls", each_body=True)
#: Expands softmax, norms, activations and convolutions into primitives.
decompose = _of_pass(
    "decompose", _unless_fused(decomposition.decompose), recognize_formulas, recognize_attention
)
#: Groups the primitives into `Kernel` nodes, to show what fuses. `finalize` decides that afresh. It
#: must follow `decompose`.
fuse_kernels = _of_pass(
    "fuse_kernels",
    _unless_fused(lambda entry: fuse(decomposition.decompose(entry))),
    outline_repeats,
    recognize_formulas,
    recognize_attention,
    decompose,
)

#: The default list, each with the field of `DefaultsOptions` that switches it off.
SWITCHES: dict[Transform, str | None] = {
    eliminate_dead_code: None,
    outline_repeats: "outline_repeats",
    fold_constants: "fold_constants",
    eliminate_common_subexpressions: "eliminate_common_subexpressions",
    recognize_formulas: "recognize",
    recognize_attention: "recognize",
    mark_shape_lane: None,
}


def defaults(defaults: DefaultsOptions | None = None) -> list[Transform]:
    """The default list under these options, for no graph in particular."""
    options = DefaultsOptions() if defaults is None else defaults
    check_type(options, DefaultsOptions, "defaults")
    return [step for step, switch in SWITCHES.items() if not switch or getattr(options, switch)]
