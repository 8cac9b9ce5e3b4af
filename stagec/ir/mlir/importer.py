"""Parses a module in this process, and rebuilds its program.

MLIR verifies the module first. Then the type rule of every node runs again, and the importer checks
what neither of them covers, such as recursion and dims that no parameter gives a value.

The two regions of an `scf.if` or an `scf.while` become graphs with the same parameters. A region
may use values from outside it, and a graph may not, so each such value becomes a further parameter.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mlir import ir

from stagec.errors import ParseError, StagecError
from stagec.ir import dims
from stagec.ir.graph import Graph, Module, Value
from stagec.ir.limits import MAX_NESTING
from stagec.ir.mlir import dialect, late_sizes
from stagec.ir.mlir.attributes import NOWHERE, read_attributes, read_location
from stagec.ir.mlir.header import Header
from stagec.ir.mlir.types import TypeReader
from stagec.ir.op import Op
from stagec.ir.ops import Call, Cond, Constant, Elementwise, Foreign, Nested, Weight, While
from stagec.ir.rules import Rules
from stagec.ir.scopes import check_scopes, renumber_sizes
from stagec.ir.types import BufferType, ShapedType, TensorType
from stagec.support.process import delaying_exit, importing

_GLUE_OPS = (dialect.CAPTURE, dialect.RETYPE, dialect.PREDICATE, dialect.BUNDLE)


@delaying_exit()
def import_module(source: bytes, *, is_dry_run: bool = False) -> Module:
    """The program in text or bytecode. MLIR may abort on damaged input: see `parser_process`.

    A dry run looks for no family of extension ops, and takes their declared types on trust.
    """
    try:
        with importing:  # The bindings look for a Python module of each dialect that they meet.
            parsed = _parse(source)
            with parsed.context, ir.Location.unknown(), _errors_at(parsed.operation):
                return _Importer(parsed, is_dry_run).read_module()
    except RecursionError:
        raise ParseError(
            "an attribute, a size or a location is nested too deeply", NOWHERE
        ) from None
    except UnicodeError:
        raise ParseError("the module has a name that is not UTF-8", NOWHERE) from None


def _parse(source: bytes) -> Any:
    try:
        return ir.Module.parse(source, dialect.new_context())  # Parsing verifies.
    except ir.MLIRError as error:
        if not error.error_diagnostics:
            raise ParseError("the input is neither MLIR text nor bytecode", NOWHERE) from None
        first = error.error_diagnostics[0]
        raise ParseError(first.message, read_location(first.location) or NOWHERE) from None


class _Scope:
    """A graph that is being read, and the value behind each `ir.Value` (several for a bundle)."""

    def __init__(self, graph: Graph, closure: _Closure | None = None) -> None:
        self.graph, self._closure = graph, closure
        self._values: dict[Any, list[Value]] = {}

    def define(self, operand: Any, *values: Value) -> None:
        self._values[operand] = list(values)

    def defines(self, operand: Any) -> bool:
        return operand in self._values

    def look_up(self, operands: Iterable[Any]) -> list[Value]:
        """The values behind `operands`. Those of enclosing graphs become parameters."""
        found: list[Value] = []
        for operand in operands:
            if operand in self._values:
                found += self._values[operand]
            elif self._closure is not None:
                found += self._closure.parameters_for(operand, self.graph)
            else:
                raise ParseError("a value is used outside the function that defines it")
        return found


class _Closure:
    """The operands of a branch or a loop, which both of its graphs take as parameters."""

    def __init__(self, outer: _Scope, names: Sequence[str]) -> None:
        self.operands: list[Value] = []
        self.scopes = [_Scope(Graph(name), self) for name in names]
        self._outer = outer
        self._positions: dict[Value, int] = {}

    def add(self, operand: Value, types: Sequence[ShapedType], *, varies: bool = False) -> None:
        """Adds an operand, and a parameter for it to each graph, whose type is in `types`.

        A loop's state `varies`. Its parameter then cannot stand in for the outer value.
        """
        for scope, type in zip(self.scopes, types, strict=True):
            scope.graph.add_parameter(type)
        if not varies:
            self._positions.setdefault(operand, len(self.operands))
        self.operands.append(operand)

    def parameters_for(self, operand: Any, graph: Graph) -> list[Value]:
        """The parameters of `graph` for an `ir.Value` from outside, added where there are none."""
        values = self._outer.look_up([operand])
        for value in values:
            if value not in self._positions:
                self.add(value, [value.type] * len(self.scopes))
        return [graph.parameters[self._positions[value]] for value in values]


class _Importer:
    """Reads one module. `ir.Value`s are called operands here, to tell them from a graph's."""

    def __init__(self, mlir_module: Any, is_dry_run: bool) -> None:
        self._is_dry_run = is_dry_run
        self._header = Header(mlir_module.operation)
        self._types = TypeReader(self._header.bounded)
        self._functions: dict[str, Any] = {}
        self._public: list[str] = []
        for operation in _operations_in(mlir_module.body):
            with _errors_at(operation):
                self._declare_function(operation)
        self._graphs: dict[str, Graph] = {}
        self._open_functions: list[str] = []
        self._depth = 0

    def _declare_function(self, operation: Any) -> None:
        if operation.name != "func.func":
            raise ParseError(f"a module holds only functions, not {operation.name}")
        kinds = {"sym_name": str, "sym_visibility": str, **late_sizes.SIGNATURE_ATTRIBUTES}
        symbol = read_attributes(operation, kinds, {})
        self._functions[symbol["sym_name"]] = operation
        if symbol.get("sym_visibility", "public") == "public":
            self._public.append(symbol["sym_name"])

    def read_module(self) -> Module:
        if len(self._public) != 1:
            raise ParseError(
                f"a module needs one public function, its entry, but has {len(self._public)}; "
                "every other function is `func.func private`"
            )
        self._unreserve_dims(self._functions[self._public[0]])
        entry = self._function(self._public[0])
        for name in self._functions:
            self._function(name)
        _check_dims_are_bound(entry)
        try:
            check_scopes(entry)
        except StagecError as error:
            raise _LocatedError(error.message, error.location or NOWHERE) from None
        entry, header = renumber_sizes(entry), self._header
        return Module(
            entry, header.signature, header.device, header.snapshots, header.omitted_weights
        )

    def _unreserve_dims(self, entry: Any) -> None:
        """A dim of the entry's parameters is the user's, whatever its name."""
        bounded = self._header.bounded
        with _errors_at(entry):
            arguments = _only_block(entry.regions[0]).arguments
            types = [self._types.read(argument.type) for argument in arguments]
        for name, atom in dims.late_symbols(*(n for type in types for n in type.shape)).items():
            bounded[name] = dims.symbol(dims.unreserved(name), atom.bounds)
        self._types = TypeReader(bounded)

    def _function(self, name: str) -> Graph:
        if name in self._open_functions:
            cycle = [*self._open_functions[self._open_functions.index(name) :], name]
            raise ParseError(f"a body cannot call itself: {' -> '.join(cycle)}")
        if name not in self._graphs:
            self._open_functions.append(name)
            with _errors_at(self._functions[name]):
                self._graphs[name] = self._read_function(name, self._functions[name])
            self._open_functions.pop()
        return self._graphs[name]

    def _read_function(self, name: str, function: Any) -> Graph:
        block, scope = _only_block(function.regions[0]), _Scope(Graph(name))
        late_sizes.read_signature(function, scope.graph, self._header.bounded)
        for argument in block.arguments:
            scope.define(argument, scope.graph.add_parameter(self._types.read(argument.type)))
        returned = self._read_block(block, scope, "func.return")
        scope.graph.results = tuple(scope.look_up(returned))
        if any(isinstance(value.type, BufferType) for value in scope.graph.results):
            raise ParseError(f"{name} returns a buffer; return what it holds instead")
        self._types.compare(f"{name} returns", scope.graph.results, [x.type for x in returned])
        return scope.graph

    def _read_block(self, block: Any, scope: _Scope, terminator: str) -> list[Any]:
        """Adds the ops of `block` to the scope's graph, and gives the terminator's operands."""
        _check_depth(self._depth)
        self._depth += 1
        *operations, last = _operations_in(block)
        for operation in operations:
            with _errors_at(operation):
                self._read_operation(operation, scope)
        if last.name != terminator:
            raise ParseError(f"a block ends in {last.name} where {terminator} is needed")
        self._depth -= 1
        return list(last.operands)

    def _read_operation(self, operation: Any, scope: _Scope) -> None:
        name, results = operation.name, list(operation.results)
        if name in _GLUE_OPS:
            self._read_glue(operation, scope)
            return
        declared = [type for result in results for type in _unbundled(result.type)]
        if name == "scf.if":
            op, inputs = self._read_cond(operation, scope)
        elif name == "scf.while":
            op, inputs = self._read_while(operation, scope)
        elif name == "func.call":
            op, inputs = self._read_call(operation), scope.look_up(operation.operands)
        elif name.startswith("stage."):  # MLIR has verified that the dialect defines it.
            op, inputs = self._read_op(operation, declared), scope.look_up(operation.operands)
        else:
            raise ParseError(f"{name} is no op of a stage module")
        if isinstance(op, Nested):
            _check_nested(op, inputs)
        location = read_location(operation.location)
        node = scope.graph.add(self._header.resolve_snapshots(op), inputs, location)
        # A call has the types of its body, which has its own names for late sizes.
        given = op.body.results if isinstance(op, Call) else node.outputs
        self._types.compare(f"{name} gives", given, declared)
        outputs = iter(node.outputs)
        for result in results:
            scope.define(result, *itertools.islice(outputs, len(_unbundled(result.type))))

    def _read_op(self, operation: Any, declared: list[Any]) -> Op:
        name = operation.name.removeprefix("stage.")
        cls, types = dialect.OP_CLASSES[name], tuple(map(self._types.read, declared))
        fields = read_attributes(operation, dialect.attribute_kinds(cls), self._header.bounded)
        if cls is Elementwise:
            return Elementwise(name)
        if cls is Constant:
            return Constant.of(fields["data"])
        if cls is Weight:
            fields["type"] = types[0]
        if self._is_dry_run and issubclass(cls, Foreign):
            return _ExtensionStandIn(types)
        return cls(**fields)

    def _read_glue(self, operation: Any, scope: _Scope) -> None:
        """A glue op makes no node. Its results stand for its operands."""
        results = list(operation.results)
        if operation.name == dialect.BUNDLE and _takes_bundle_apart(operation):
            values = scope.look_up(operation.operands)
            self._types.compare("the bundle holds", values, [result.type for result in results])
            for result, value in zip(results, values, strict=True):
                scope.define(result, value)
            return
        if operation.name == dialect.BUNDLE:
            bundle = ir.TupleType.get_tuple([operand.type for operand in operation.operands])
            if [result.type for result in results] != [bundle]:
                raise ParseError(f"{dialect.BUNDLE} may only bundle its operands as {bundle}")
        elif operation.name != dialect.PREDICATE:
            self._types.check_restated(operation)
        if not scope.defines(results[0]):
            scope.define(results[0], *scope.look_up(operation.operands))

    def _read_call(self, call: Any) -> Op:
        kinds = dialect.CALL_ATTRIBUTES | late_sizes.PASSED_ATTRIBUTES
        fields = read_attributes(call, kinds, self._header.bounded)
        role = fields.get("stage.role", "call")
        if role not in dialect.CALL_CLASSES:
            raise ParseError(f"a role is one of {', '.join(dialect.CALL_CLASSES)}, not {role!r}")
        body = self._function(call.attributes["callee"].value)
        prefix, ties = fields.get("stage.prefix", ""), fields.get("stage.ties", ())
        return dialect.CALL_CLASSES[role](body, prefix, ties, *late_sizes.passed_in(fields))

    def _read_cond(self, operation: Any, outer: _Scope) -> tuple[Op, list[Value]]:
        closure = _Closure(outer, ["if_true", "if_false"])
        blocks = [_only_block(region) for region in operation.regions if len(region.blocks)]
        self._adopt_captures(closure, outer, blocks, carried=[])
        for block, scope in zip(blocks, closure.scopes, strict=False):
            scope.graph.results = tuple(scope.look_up(self._read_block(block, scope, "scf.yield")))
        inputs = [*outer.look_up(operation.operands), *closure.operands]
        if_true, if_false = graphs = [scope.graph for scope in closure.scopes]
        passed = late_sizes.read_regions(operation, graphs, self._header.bounded)
        return Cond(if_true, if_false, *passed), inputs

    def _read_while(self, operation: Any, outer: _Scope) -> tuple[Op, list[Value]]:
        closure = _Closure(outer, ["test", "step"])
        blocks = [_only_block(region) for region in operation.regions]
        if len({tuple(argument.type for argument in block.arguments) for block in blocks}) != 1:
            raise ParseError("both regions of a loop must take the same values")
        for argument in blocks[0].arguments:
            self._types.read(argument.type)
        self._adopt_captures(closure, outer, blocks, carried=outer.look_up(operation.operands))
        test, step = closure.scopes
        proceed, *forwarded = test.look_up(self._read_block(blocks[0], test, "scf.condition"))
        if forwarded != test.look_up(blocks[0].arguments):
            raise ParseError("scf.condition must pass the loop's values on unchanged")
        test.graph.results = (proceed,)
        step.graph.results = tuple(step.look_up(self._read_block(blocks[1], step, "scf.yield")))
        passed = late_sizes.read_regions(operation, [test.graph, step.graph], self._header.bounded)
        return While(test.graph, step.graph, *passed), closure.operands

    def _adopt_captures(
        self, closure: _Closure, outer: _Scope, blocks: list[Any], carried: list[Value]
    ) -> None:
        """Makes parameters of the `carried` values of a loop and of the captures of both blocks.

        The exporter begins both blocks with the same captures. If a module written by hand does
        not, each outer value becomes a parameter where it is first used.
        """
        captures = [_leading_captures(block) for block in blocks]
        for capture in itertools.chain(*captures):
            self._types.check_restated(capture)
        sources = [[capture.operands[0] for capture in each] for each in captures]
        arguments = [list(block.arguments) for block in blocks]
        invariant = sources[0][len(carried) :]
        if len(blocks) == 2 and sources == [each + invariant for each in arguments]:
            parameters = [[capture.result for capture in each] for each in captures]
        else:
            parameters = arguments
        for position, pair in enumerate(zip(*parameters, strict=True)):
            varies = position < len(carried)
            types = [self._types.read(parameter.type) for parameter in pair]
            operand = carried[position] if varies else outer.look_up([sources[0][position]])[0]
            closure.add(operand, types, varies=varies)
            for scope, parameter, own in zip(closure.scopes, pair, arguments, strict=True):
                scope.define(parameter, scope.graph.parameters[position])
                if varies:
                    scope.define(own[position], scope.graph.parameters[position])


def _operations_in(block: Any) -> list[Any]:
    return [view.operation for view in block.operations]


def _only_block(region: Any) -> Any:
    if len(region.blocks) != 1:
        raise ParseError(f"a body is one block, not {len(region.blocks)}")
    return region.blocks[0]


def _leading_captures(block: Any) -> list[Any]:
    return list(itertools.takewhile(lambda op: op.name == dialect.CAPTURE, _operations_in(block)))


def _unbundled(mlir_type: Any) -> list[Any]:
    """The types in a bundle, or else just this type."""
    if not isinstance(mlir_type, ir.TupleType):
        return [mlir_type]
    return [mlir_type.get_type(position) for position in range(mlir_type.num_types)]


def _takes_bundle_apart(cast: Any) -> bool:
    return len(cast.operands) == 1 and isinstance(cast.operands[0].type, ir.TupleType)


class _ExtensionStandIn(Op):
    """Stands for an extension op in a dry run."""

    mnemonic = "extension"
    types: tuple[ShapedType, ...]

    def infer(self, rules: Rules, *operands: ShapedType) -> Sequence[TensorType]:
        return [TensorType(type.dtype, type.shape) for type in self.types]


class _LocatedError(ParseError):
    """An error that already names its op."""


@contextmanager
def _errors_at(operation: Any) -> Iterator[None]:
    """Turns any error about `operation` into a `ParseError` at its location."""
    try:
        yield
    except _LocatedError:
        raise
    except StagecError as error:
        raise _LocatedError(error.message, read_location(operation.location) or NOWHERE) from None


def _check_nested(op: Nested, inputs: Sequence[Value]) -> None:
    """Demands distinct buffers, and graphs that do not lie too deep in each other."""
    buffers = [value for value in inputs if isinstance(value.type, BufferType)]
    if len(set(buffers)) != len(buffers):
        raise ParseError(f"a buffer is passed twice to one {op.name}")
    _check_depth(1 + max(graph.depth for graph in op.graphs))


def _check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ParseError(f"calls, branches and loops nest more than {MAX_NESTING} deep")


def _check_dims_are_bound(entry: Graph) -> None:
    """Demands that the arguments can give every dim a value."""
    bound = dims.symbols(*[size for value in entry.parameters for size in value.shape])
    for node in entry.all_nodes():
        inner = [value for callee in node.op.graphs for value in callee.parameters]
        sizes = [size for value in (*node.outputs, *inner) for size in value.shape]
        for name in dims.symbols(*sizes, *node.op.symbolic_sizes):
            if name not in bound and not dims.is_late_name(name):
                message = f"no parameter of {entry.name} mentions dim {name!r}"
                raise _LocatedError(message, node.location or NOWHERE)
