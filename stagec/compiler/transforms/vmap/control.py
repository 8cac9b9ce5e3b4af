"""Rules for shared bodies, branches and loops, and for the sizes that come from data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from stagec.compiler.transforms.vmap.batch import Batch, Body, Operand, batched, select
from stagec.errors import UnsupportedError
from stagec.ir import dims, ops
from stagec.ir.dims import Shape
from stagec.ir.graph import Graph, Value
from stagec.ir.ops.terms import Term
from stagec.ir.rules import Check
from stagec.ir.scopes import made_in, taking
from stagec.ir.types import TensorType


def call(batch: Batch, op: ops.Call, *operands: Operand) -> Sequence[Operand]:
    body = batch.body(batch.opened(op.body, op.sizes), operands, batch.active)
    (graph,), sizes = batch.close([body.graph], ())
    call = op.replace(body=graph, sizes=tuple(sizes))
    outputs = batch.make(call, *_arguments(operands, batch.active))
    return list(map(Operand, outputs, body.axes))


def cond(batch: Batch, op: ops.Cond, predicate: Operand, *operands: Operand) -> Sequence[Operand]:
    """Where the examples may disagree, each branch runs for its own, and the results are mixed."""
    branches = [batch.opened(graph, op.sizes) for graph in op.graphs]
    if predicate.is_batched:
        sides = [branch.size_results for branch in branches]
        _keep_equal(batch, op, sides, branches, "F.cond with branches of two shapes")
        holds = predicate.term
        chosen = _run_branch(batch, branches[0], operands, holds)
        others = _run_branch(batch, branches[1], operands, ~holds)
        return [select(holds, *pair) for pair in zip(chosen, others, strict=True)]
    stacked = _batched_results(*(batch.body(g, operands, batch.active) for g in branches))
    if_true, if_false = (batch.body(g, operands, batch.active, stacked) for g in branches)
    arguments = _arguments(operands, batch.active)
    choice = _cond(batch, if_true.graph, if_false.graph, op.new_sizes)
    return list(map(Operand, batch.make(choice, predicate.term, *arguments), if_true.axes))


def _cond(batch: Batch, if_true: Graph, if_false: Graph, new_sizes: Shape = ()) -> ops.Cond:
    (if_true, if_false), sizes = batch.close([if_true, if_false], ())
    return ops.Cond(if_true, if_false, tuple(sizes), new_sizes)


def read_size(batch: Batch, op: ops.ReadSize, value: Operand) -> NoReturn:
    """A size that all the examples share needs no rule."""
    what = "F.nonzero, x[mask], the F.unique functions, or a shape, count or slice from a tensor"
    raise _differing_sizes(batch, what)


def _keep_equal(
    batch: Batch, op: ops.Nested, sides: Sequence[Shape], graphs: Sequence[Graph], what: str
) -> None:
    """Gives the op its new sizes, where the examples may each take them from either of `sides`.

    That needs two sizes that are known ahead of the `graphs`, and a run checks that they are equal.
    """
    made = dims.symbols(*(size for graph in graphs for size in made_in(graph))).keys()
    refusal = _differing_sizes(batch, what)
    for size, first, second in zip(op.new_sizes, *sides, strict=True):
        low, high = dims.bounds(dims.subtract(first, second))
        if not low <= 0 <= high or not made.isdisjoint(dims.symbols(first, second)):
            raise refusal
        batch.make(ops.CheckSizes.of(Check(first, "==", second, refusal.message)))
        batch.make(ops.ReadSize(size, "a size is negative"), *batch.make(ops.DimValue(first)))


def _differing_sizes(batch: Batch, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"vmap cannot batch a size that depends on the example, as here in {what}; keep a fixed "
        "size with F.where or F.top_k, or loop over the examples",
        batch.location,
    )


def _run_branch(
    batch: Batch, branch: Graph, operands: Sequence[Operand], condition: Term
) -> list[Operand]:
    """The results for the examples where `condition` holds; zeros if there are none."""
    active = batch.among_active(condition)
    body = batch.body(_giving_no_sizes(branch), operands, active)
    skip, _ = batch.nested("skip", operands, active)
    zeros = [
        skip.make(ops.Constant.scalar(0, result.dtype))[0].broadcast(*result.shape)
        for result in body.graph.results
    ]
    guarded = _cond(batch, body.graph, skip.finish(zeros))
    outputs = batch.make(guarded, _any(active), *_arguments(operands, active))
    return list(map(Operand, outputs, body.axes))


def _giving_no_sizes(branch: Graph) -> Graph:
    if not branch.size_results:
        return branch
    copy = taking(branch, ())
    copy.size_results = ()
    return copy


def while_loop(batch: Batch, op: ops.While, *operands: Operand) -> Sequence[Operand]:
    """Batches each value of the state that depends on the example after some number of steps."""
    stacked = {i for i in range(len(op.step.results)) if operands[i].is_batched}
    growing = len(op.new_sizes)
    any_turn = [*op.new_sizes, *op.sizes[growing:]]
    old_test, old_step = (batch.opened(graph, any_turn) for graph in op.graphs)
    while True:
        state = batch.stack(operands, stacked)
        grown = _in_any_turn(batch, state, old_step) if growing else state
        test = batch.body(old_test, grown, batch.active)
        if _batched_results(test):
            first = batch.opened(op.step, op.sizes)
            sides = [op.sizes[:growing], first.size_results]
            _keep_equal(batch, op, sides, [first], "F.while_loop with a state that grows")
            return _loop_until_all_finish(batch, op, operands)
        step = batch.body(old_step, grown, batch.active, stacked)
        if _batched_results(step) == stacked:
            graphs, sizes = batch.close([test.graph, step.graph], op.made_sizes)
            loop = ops.While(graphs[0], graphs[1], (*op.sizes[:growing], *sizes), op.new_sizes)
            outputs = batch.make(loop, *_arguments(state, batch.active))
            return list(map(Operand, outputs, step.axes))
        stacked = _batched_results(step)


def _in_any_turn(batch: Batch, state: Sequence[Operand], step: Graph) -> list[Operand]:
    """Stand-ins for `state`, in which the carried tensors have the sizes that `step` takes."""
    grown = list(state)
    for position, (x, parameter) in enumerate(
        zip(state, step.parameters[: len(step.results)], strict=False)
    ):
        shape = (batch.size, *parameter.shape) if x.is_batched else parameter.shape
        grown[position] = Operand(batch.term(Value(TensorType(x.term.dtype, shape))), x.axis)
    return grown


def _loop_until_all_finish(
    batch: Batch, op: ops.While, operands: Sequence[Operand]
) -> Sequence[Operand]:
    """Carries which examples are still running. One that has finished keeps its state."""
    carried = len(op.step.results)
    state = batch.stack(operands, set(range(carried)))
    (holds,) = batch.inline(batch.opened(op.test, op.sizes), state, batch.active)
    initial = [batched(batch.among_active(holds.term)), *state]

    test, (running, *_) = batch.nested(op.test.name, initial, None)
    test_graph = test.finish([_any(running.term)])

    step, (running, *old) = batch.nested(op.step.name, initial, None)
    stepped = step.inline(batch.opened(op.step, op.sizes), old, running.term)
    new = [select(running.term, *pair) for pair in zip(stepped, old[:carried], strict=True)]
    old_test = batch.opened(op.test, op.sizes)
    (holds,) = step.inline(old_test, [*new, *old[carried:]], running.term)
    step_graph = step.finish([running.term & holds.term, *_arguments(new, None)])

    (test_graph, step_graph), sizes = batch.close([test_graph, step_graph], ())
    loop = ops.While(test_graph, step_graph, tuple(sizes))
    _, *outputs = batch.make(loop, *_arguments(initial, None))
    return list(map(batched, outputs))


def _arguments(operands: Sequence[Operand], active: Term | None) -> list[Term]:
    """The operands of a call of a graph that was made by `Batch.nested`."""
    terms = [operand.term for operand in operands]
    return terms if active is None else [*terms, active]


def _batched_results(*bodies: Body) -> set[int]:
    return {i for body in bodies for i, axis in enumerate(body.axes) if axis is not None}


def _any(examples: Term) -> Term:
    return examples.reduce("max", 0).reshape()
