"""Turns the nodes of each function into steps. Control flow is lowered here, for both targets."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from stagec.compiler.passes.accesses import writes_nothing
from stagec.compiler.schedule.functions import Function
from stagec.compiler.schedule.in_place import untouched_by_branches
from stagec.compiler.schedule.launches import (
    LinkageTables,
    host_call_of,
    host_operands,
    is_extension,
    kernel_identity,
)
from stagec.ir import dims, ops
from stagec.ir.dims import Dim, Size
from stagec.ir.graph import Graph, Node, Value
from stagec.runtime import steps
from stagec.runtime.program import ArithmeticCheck, Place, ReadCheck
from stagec.runtime.steps import Step


class StepWriter:
    """Gives the steps of each function, and numbers the kernels, launches and checks in them."""

    def __init__(self, functions: Mapping[Graph, Function]) -> None:
        self._functions = functions
        self._untouched = set(untouched_by_branches(functions))
        self.tables = LinkageTables()
        #: For each kernel, the first node that runs it.
        self.kernels: list[Node] = []
        self._numbers: dict[Hashable, int] = {}

    def steps_of(self, function: Function) -> tuple[Step, ...]:
        self._function = function
        self._checked: set[Size] = set()
        listed: list[Step] = []
        for node in function.graph.nodes:
            listed += self._check_arithmetic(node)
            listed += self._steps_for(node)
            listed += map(steps.Free, function.layout.freed.get(node, ()))
        return tuple(listed)

    def _steps_for(self, node: Node) -> Iterator[Step]:
        match node.op:
            case ops.Prepare():
                pass
            case ops.Kernel() if node in self._untouched:
                yield from self._allocate_outputs(node)
                target, source = self._places((node.output, *node.inputs))
                yield steps.Copy(target, source, node.output.type.nbytes)
            case ops.Kernel(body):
                yield from self._allocate_outputs(node)
                yield from self._launch(node, body)
            case ops.Call(body):
                yield from self._run(node, body, node.inputs, node.op)
            case ops.Cond():
                predicate, *operands = node.inputs
                branches = (tuple(self._run(node, g, operands, node.op)) for g in node.op.graphs)
                yield steps.Cond(self._place(predicate), *branches)
            case ops.While():
                yield from self._loop(node, node.op)
            case ops.CheckIndices():
                yield self._check_indices(node, node.op)
            case ops.CheckSizes():
                yield steps.CheckSizes(self.tables.add_size_check(node, node.op))
            case ops.ReadSize(size, reason):
                check = self.tables.add_check(ReadCheck(size, reason, node.location))
                (name,) = dims.symbols(size)
                yield steps.ReadSize(name, self._place(*node.inputs), check)

    def _place(self, value: Value) -> Place:
        return self._function.layout.places[value]

    def _places(self, values: Iterable[Value]) -> tuple[Place, ...]:
        return tuple(map(self._place, values))

    # Kernels

    def _launch(self, node: Node, body: Graph) -> Iterator[Step]:
        caller = self._function.graph
        if call := host_call_of(node):
            launch = self.tables.add_launch(caller, node, body)
            places = self._places(host_operands(node))
            yield steps.CallHost(self.tables.add_check(call), places, launch)
        elif not writes_nothing(body.nodes[-1]):
            launch = self.tables.add_launch(caller, node, body)
            kernel = self._kernel_number(kernel_identity(node, body), node)
            places = self._places((*node.inputs, *node.outputs))
            yield steps.RunKernel(kernel, places, launch, is_extension(body))

    def _kernel_number(self, identity: Hashable, node: Node) -> int:
        if identity not in self._numbers:
            self._numbers[identity] = len(self.kernels)
            self.kernels.append(node)
        return self._numbers[identity]

    def _check_indices(self, node: Node, op: ops.CheckIndices) -> Step:
        (indices,), number = node.inputs, self.tables.add_index_check(node, op)
        source, shift = _as_shifted_parameter(indices) or (indices, 0)
        place, origin = self._places((indices, source))
        kernel, size = self._kernel_number(node, node), indices.type.size
        return steps.CheckIndices(kernel, place, indices.dtype, size, number, origin, shift)

    # Late sizes

    def _check_arithmetic(self, node: Node) -> Iterator[Step]:
        """Checks the late sizes that a node computes. A kernel's own arithmetic wraps around."""
        for size in _late_arithmetic(node):
            if size not in self._checked:
                self._checked.add(size)
                check = ArithmeticCheck(size, f"the size {size}", node.location)
                yield steps.CheckArithmetic(self.tables.add_check(check))

    def _allocate_outputs(self, node: Node) -> Iterator[Step]:
        for value in node.outputs:
            if (place := self._place(value)).kind == "block":
                yield self._allocate(place, value, node)

    def _allocate(self, block: Place, value: Value, node: Node) -> Step:
        check = ArithmeticCheck(value.type.nbytes, str(value.type), node.location)
        return steps.Allocate(block.number, check.size, self.tables.add_check(check))

    # Calls and loops

    def _run(
        self, node: Node, callee: Graph, operands: Sequence[Value], op: ops.Nested
    ) -> Iterator[Step]:
        """A call or a branch, which sets the node's outputs and its new sizes."""
        yield from _set_sizes(callee.size_parameters, op.sizes)
        yield from self._call(node, callee, self._places(operands), self._places(node.outputs))
        yield from _set_sizes(op.new_sizes, callee.size_results)

    def _call(
        self, node: Node, callee: Graph, operands: Sequence[Place], targets: Sequence[Place]
    ) -> Iterator[Step]:
        """Calls a function whose sizes are set. A target that is also an operand has its memory."""
        function, results = self._functions[callee], []
        for value, target in zip(callee.results, targets, strict=True):
            own = function.layout.places[value]
            results.append(own if own.kind == "block" else target)
            if own.kind != "block" and target.kind == "block" and target not in operands:
                yield self._allocate(target, value, node)
        frame = self._function.layout.callee_frames[node]
        table_start = self._function.table_starts[node, callee]
        yield steps.Call(function.number, frame, table_start, tuple(operands), tuple(results))
        yield from self._hand_over(node, targets, results, callee.results)

    def _loop(self, node: Node, op: ops.While) -> Iterator[Step]:
        """The loop's results hold the carried values, and each step writes the next beside them."""
        operands, carried = self._places(node.inputs), self._places(node.outputs)
        flag, *following = self._function.layout.loop_spares[node]
        state = [*carried, *operands[len(carried) :]]
        sizes = [*op.new_sizes, *op.sizes[len(op.new_sizes) :]]
        yield from _set_sizes(op.new_sizes, op.sizes)
        yield from self._allocate_outputs(node)
        yield from map(steps.Copy, carried, operands, [x.type.nbytes for x in node.outputs])
        test = (
            *_set_sizes(op.test.size_parameters, sizes),
            *self._call(node, op.test, state, [flag]),
        )
        body = (
            *_set_sizes(op.step.size_parameters, sizes),
            *self._call(node, op.step, state, following),
            *self._hand_over(node, carried, following, op.step.results),
            *_set_sizes(op.new_sizes, op.step.size_results),
        )
        yield steps.While(test, flag, body)

    def _hand_over(
        self,
        node: Node,
        targets: Sequence[Place],
        sources: Sequence[Place],
        values: Sequence[Value],
    ) -> Iterator[Step]:
        """Brings each value to its target. Between two blocks, that takes no copy."""
        for target, source, value in zip(targets, sources, values, strict=True):
            if target == source:
                continue
            if target.kind == source.kind == "block":
                yield steps.Move(target.number, source.number)
                continue
            if target.kind == "block":
                yield self._allocate(target, value, node)
            yield steps.Copy(target, source, value.type.nbytes)
            if source.kind == "block":
                yield steps.Free(source.number)


def _set_sizes(symbols: Sequence[Size], sizes: Sequence[Size]) -> Iterator[Step]:
    if symbols:
        yield steps.SetSizes(tuple(dims.symbols(*symbols)), tuple(sizes[: len(symbols)]))


def _late_arithmetic(node: Node) -> list[Size]:
    """The sizes that a node derives from late ones."""
    sizes: list[Size] = []
    match node.op:
        case ops.Kernel(body):
            for inner in body.nodes:
                sizes += [inner.op.size] if isinstance(inner.op, ops.DimValue) else []
                for value in inner.outputs:
                    sizes += [*value.shape, value.type.size] if dims.is_late(*value.shape) else []
        case ops.CheckSizes():
            sizes += node.op.check.left, node.op.check.right
        case ops.Nested():
            sizes += node.op.sizes
    return [x for x in sizes if isinstance(x, Dim) and x.name is None and dims.is_late(x)]


def _as_shifted_parameter(indices: Value) -> tuple[Value, Size] | None:
    """The parameter and the size whose sum is `indices`, in the arithmetic of their dtype.

    The host can then check such indices itself, as a `kv_length` that is a position plus a count.
    """
    if not isinstance(indices.op, ops.Kernel) or len(indices.operands) != 1:
        return None
    body, (source,) = indices.op.body, indices.operands
    total = body.results[0]
    if source.op is not None or source.shape != total.shape or total.op != ops.Elementwise("add"):
        return None
    for own, other in (total.operands, total.operands[::-1]):
        while isinstance(other.op, ops.Broadcast):
            (other,) = other.operands
        if isinstance(other.op, ops.Cast) and isinstance(other.operands[0].op, ops.DimValue):
            (other,) = other.operands
        if own is body.parameters[0] and isinstance(other.op, ops.DimValue):
            return source, other.op.size
        if own is body.parameters[0] and isinstance(other.op, ops.Constant):
            return source, int(other.op.evaluate().item())
    return None
