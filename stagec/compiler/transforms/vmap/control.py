"""Rules for shared bodies, branches and loops."""

from __future__ import annotations

from collections.abc import Sequence

from stagec.compiler.transforms.vmap.batch import Batch, Body, Operand, batched, select
from stagec.ir import ops
from stagec.ir.graph import Graph
from stagec.ir.ops.terms import Term


def call(batch: Batch, op: ops.Call, *operands: Operand) -> Sequence[Operand]:
    body = batch.body(op.body, operands, batch.active)
    outputs = batch.make(op.replace(body=body.graph), *_arguments(operands, batch.active))
    return list(map(Operand, outputs, body.axes))


def cond(batch: Batch, op: ops.Cond, predicate: Operand, *operands: Operand) -> Sequence[Operand]:
    """Where the examples may disagree, each branch runs for its own, and the results are mixed."""
    if predicate.is_batched:
        holds = predicate.term
        chosen = _run_branch(batch, op.if_true, operands, holds)
        others = _run_branch(batch, op.if_false, operands, ~holds)
        return [select(holds, *pair) for pair in zip(chosen, others, strict=True)]
    stacked = _batched_results(*(batch.body(g, operands, batch.active) for g in op.graphs))
    if_true, if_false = (batch.body(g, operands, batch.active, stacked) for g in op.graphs)
    arguments = _arguments(operands, batch.active)
    outputs = batch.make(ops.Cond(if_true.graph, if_false.graph), predicate.term, *arguments)
    return list(map(Operand, outputs, if_true.axes))


def _run_branch(
    batch: Batch, branch: Graph, operands: Sequence[Operand], condition: Term
) -> list[Operand]:
    """The results for the examples where `condition` holds; zeros if there are none."""
    taking = batch.among_active(condition)
    body = batch.body(branch, operands, taking)
    skip, _ = batch.nested("skip", operands, taking)
    zeros = [
        skip.make(ops.Constant.scalar(0, result.dtype))[0].broadcast(*result.shape)
        for result in body.graph.results
    ]
    guarded = ops.Cond(body.graph, skip.finish(zeros))
    outputs = batch.make(guarded, _any(taking), *_arguments(operands, taking))
    return list(map(Operand, outputs, body.axes))


def while_loop(batch: Batch, op: ops.While, *operands: Operand) -> Sequence[Operand]:
    """Batches each value of the state that depends on the example after some number of steps."""
    stacked = {i for i in range(len(op.step.results)) if operands[i].is_batched}
    while True:
        state = batch.stack(operands, stacked)
        test = batch.body(op.test, state, batch.active)
        if _batched_results(test):
            return _loop_until_all_finish(batch, op, operands)
        step = batch.body(op.step, state, batch.active, stacked)
        if _batched_results(step) == stacked:
            loop = ops.While(test.graph, step.graph)
            outputs = batch.make(loop, *_arguments(state, batch.active))
            return list(map(Operand, outputs, step.axes))
        stacked = _batched_results(step)


def _loop_until_all_finish(
    batch: Batch, op: ops.While, operands: Sequence[Operand]
) -> Sequence[Operand]:
    """Carries which examples are still running. One that has finished keeps its state."""
    carried = len(op.step.results)
    state = batch.stack(operands, set(range(carried)))
    (holds,) = batch.inline(op.test, state, batch.active)
    initial = [batched(batch.among_active(holds.term)), *state]

    test, (running, *_) = batch.nested(op.test.name, initial, None)
    test_graph = test.finish([_any(running.term)])

    step, (running, *old) = batch.nested(op.step.name, initial, None)
    stepped = step.inline(op.step, old, running.term)
    new = [select(running.term, *pair) for pair in zip(stepped, old[:carried], strict=True)]
    (holds,) = step.inline(op.test, [*new, *old[carried:]], running.term)
    step_graph = step.finish([running.term & holds.term, *_arguments(new, None)])

    _, *outputs = batch.make(ops.While(test_graph, step_graph), *_arguments(initial, None))
    return list(map(batched, outputs))


def _arguments(operands: Sequence[Operand], active: Term | None) -> list[Term]:
    """The operands of a call of a graph that was made by `Batch.nested`."""
    terms = [operand.term for operand in operands]
    return terms if active is None else [*terms, active]


def _batched_results(*bodies: Body) -> set[int]:
    return {i for body in bodies for i, axis in enumerate(body.axes) if axis is not None}


def _any(examples: Term) -> Term:
    return examples.reduce("max", 0).reshape()
