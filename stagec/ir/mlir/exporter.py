"""Writes a program as an MLIR module: a `func.func` for each body, an op for each node."""

from __future__ import annotations

import io
import itertools
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from mlir import ir

from stagec.errors import InternalError
from stagec.ir.dims import by_form
from stagec.ir.graph import Graph, Module, Node, Value
from stagec.ir.locations import shareable
from stagec.ir.mlir import dialect
from stagec.ir.mlir.attributes import printable, write_attributes, write_location
from stagec.ir.mlir.header import write_header
from stagec.ir.mlir.late_sizes import write_passed, write_signature
from stagec.ir.mlir.sizes import SizeWriter
from stagec.ir.mlir.types import write_type
from stagec.ir.op import Op
from stagec.ir.ops import Call, Cond, Constant, While
from stagec.ir.scopes import separate_sizes
from stagec.support.process import delaying_exit


@delaying_exit()
@by_form
def to_mlir(
    module: Module,
    *,
    embed_snapshots: bool = False,
    hash_snapshots: bool = True,
    for_sharing: bool = False,
) -> Any:
    """The verified `mlir.ir.Module` of a program.

    By default, each snapshot is declared by a digest of its data. `embed_snapshots` stores the data
    itself, so that a saved file is self-contained. If neither it nor `hash_snapshots` is set, the
    data is not even read. `for_sharing` keeps the author's folders out of the locations.
    """
    nodes = module.entry.all_nodes()
    data_bytes = sum(len(node.op.data) for node in nodes if isinstance(node.op, Constant))
    if embed_snapshots:
        data_bytes += sum(array.nbytes for array in module.snapshots.values())
    with dialect.contexts.take(data_bytes), ir.Location.unknown():
        exporter = _Exporter(for_sharing)
        exporter.write_functions(separate_sizes(module.entry))
        header = write_header(module, exporter.sizes, embed=embed_snapshots, digest=hash_snapshots)
        for name, attribute in header.items():
            exporter.module.operation.attributes[name] = attribute
        try:
            exporter.module.operation.verify()
        except ir.MLIRError as error:
            raise InternalError(f"the program's module does not verify: {error}") from error
    return exporter.module


@delaying_exit()
def to_text(mlir_module: Any) -> str:
    """The text of an `mlir.ir.Module`, with its source locations."""
    return str(mlir_module.operation.get_asm(enable_debug_info=True))


@delaying_exit()
def to_bytecode(mlir_module: Any) -> bytes:
    """The bytecode of an `mlir.ir.Module`."""
    stream = io.BytesIO()
    mlir_module.operation.write_bytecode(stream)
    return stream.getvalue()


def _create(
    name: str,
    operands: Sequence[Any] = (),
    result_types: Sequence[Any] = (),
    attributes: dict[str, Any] | None = None,
    regions: int = 0,
) -> Any:
    """A new op at the current insertion point and location."""
    return ir.Operation.create(name, result_types, operands, attributes, regions=regions)


class _Exporter:
    """Writes one module. `ir.Value`s are called operands here, to tell them from a graph's."""

    def __init__(self, for_sharing: bool) -> None:
        self._for_sharing = for_sharing
        self.module = ir.Module.create()
        self.sizes = SizeWriter()
        self._mlir_type = cache(partial(write_type, sizes=self.sizes))
        self._symbols: dict[Graph, str] = {}
        self._taken_symbols: set[str] = set()
        self._functions: list[Graph] = []

    def write_functions(self, entry: Graph) -> None:
        """Writes the entry, then each body in the order of its first call."""
        self._symbol(entry)
        with ir.InsertionPoint(self.module.body):
            for graph in self._functions:  # The list grows as calls are written.
                self._write_function(graph, is_entry=graph is entry)

    def _symbol(self, graph: Graph) -> str:
        if graph not in self._symbols:
            symbol = name = printable(graph.name) or "body"
            numbers = itertools.count(1)
            while symbol in self._taken_symbols:
                symbol = f"{name}_{next(numbers)}"
            self._symbols[graph] = symbol
            self._taken_symbols.add(symbol)
            self._functions.append(graph)
        return self._symbols[graph]

    def _types_of(self, values: Sequence[Value]) -> list[Any]:
        return [self._mlir_type(value.type) for value in values]

    def _write_function(self, graph: Graph, is_entry: bool) -> None:
        inputs, results = self._types_of(graph.parameters), self._types_of(graph.results)
        attributes = {
            "sym_name": ir.StringAttr.get(self._symbols[graph]),
            "function_type": ir.TypeAttr.get(ir.FunctionType.get(inputs, results)),
            **write_signature(graph, self.sizes),
        }
        if not is_entry:
            attributes["sym_visibility"] = ir.StringAttr.get("private")
            if all(isinstance(node.op, Call) for node in graph.nodes):
                # MLIR's inliner could inline a body that holds only calls, and lose its prefix.
                attributes["no_inline"] = ir.UnitAttr.get()
        function = _create("func.func", attributes=attributes, regions=1)
        block = ir.Block.create_at_start(function.regions[0], inputs)
        with ir.InsertionPoint(block):
            _create("func.return", self._write_nodes(graph, list(block.arguments)))

    def _write_nodes(self, graph: Graph, arguments: Sequence[Any]) -> list[Any]:
        """Writes the nodes of `graph`, and gives its results."""
        written = dict(zip(graph.parameters, arguments, strict=True))
        for node in graph.nodes:
            with write_location(shareable(node.location) if self._for_sharing else node.location):
                results = self._write_node(node, [written[value] for value in node.inputs])
            written.update(zip(node.outputs, results, strict=True))
        return [written[value] for value in graph.results]

    def _write_node(self, node: Node, operands: list[Any]) -> list[Any]:
        result_types = self._types_of(node.outputs)
        match node.op:
            case Call() as op:
                return self._write_call(op, operands, result_types)
            case Cond() as op:
                created = self._write_cond(op, operands, result_types)
            case While() as op:
                created = self._write_while(op, operands, result_types)
            case _:
                created = self._write_op(node.op, operands, result_types)
        return list(created.results)

    def _write_op(self, op: Op, operands: list[Any], result_types: list[Any]) -> Any:
        name = f"stage.{op.name}"
        operands = _bundled(operands, len(dialect.fixed_operands(op.name, type(op))))
        fields = {"data": op.evaluate()} if isinstance(op, Constant) else op.stated_attributes
        attributes = write_attributes(fields, dialect.attribute_kinds(type(op)), self.sizes)
        if _all_equal(result_types):
            return _create(name, operands, result_types, attributes)
        # Results of several types travel in a bundle too, which is taken apart at once.
        bundle = _create(name, operands, [ir.TupleType.get_tuple(result_types)], attributes)
        return _create(dialect.BUNDLE, [bundle.result], result_types)

    def _write_call(self, op: Call, operands: list[Any], result_types: list[Any]) -> list[Any]:
        fields: dict[str, Any] = {"stage.prefix": op.prefix}
        if op.ties:
            fields["stage.ties"] = op.ties
        if type(op) is not Call:
            fields["stage.role"] = op.name
        attributes = write_attributes(fields, dialect.CALL_ATTRIBUTES, self.sizes)
        attributes["callee"] = ir.FlatSymbolRefAttr.get(self._symbol(op.body))
        operands = _retyped(operands, self._types_of(op.body.parameters))
        attributes |= write_passed(op, self.sizes)
        call = _create("func.call", operands, self._types_of(op.body.results), attributes)
        return _retyped(list(call.results), result_types)

    def _write_cond(self, op: Cond, operands: list[Any], result_types: list[Any]) -> Any:
        attributes = write_passed(op, self.sizes)
        created = _create("scf.if", [_predicate(operands[0])], result_types, attributes, regions=2)
        for region, branch in zip(created.regions, op.graphs, strict=True):
            with ir.InsertionPoint(ir.Block.create_at_start(region)):
                results = self._write_inline(branch, operands[1:])
                _create("scf.yield", _retyped(results, result_types))
        return created

    def _write_while(self, op: While, operands: list[Any], result_types: list[Any]) -> Any:
        initial, invariant = operands[: len(result_types)], operands[len(result_types) :]
        initial, attributes = _retyped(initial, result_types), write_passed(op, self.sizes)
        created = _create("scf.while", initial, result_types, attributes, regions=2)
        test, step = (ir.Block.create_at_start(region, result_types) for region in created.regions)
        with ir.InsertionPoint(test):
            (proceed,) = self._write_inline(op.test, [*test.arguments, *invariant])
            _create("scf.condition", [_predicate(proceed), *test.arguments])
        with ir.InsertionPoint(step):
            results = self._write_inline(op.step, [*step.arguments, *invariant])
            _create("scf.yield", _retyped(results, result_types))
        return created

    def _write_inline(self, graph: Graph, operands: Sequence[Any]) -> list[Any]:
        """Writes `graph` into a region. One capture for each parameter keeps their order."""
        pairs = zip(operands, self._types_of(graph.parameters), strict=True)
        captures = [_create(dialect.CAPTURE, [operand], [type]).result for operand, type in pairs]
        return self._write_nodes(graph, captures)


def _all_equal(types: Sequence[Any]) -> bool:
    return all(type == types[0] for type in types)


def _bundled(operands: list[Any], fixed: int) -> list[Any]:
    """An IRDL variadic has one type, so the operands past `fixed` are bundled if theirs differ."""
    types = [operand.type for operand in operands[fixed:]]
    if _all_equal(types):
        return operands
    bundle = _create(dialect.BUNDLE, operands[fixed:], [ir.TupleType.get_tuple(types)])
    return [*operands[:fixed], bundle.result]


def _retyped(operands: Sequence[Any], types: Sequence[Any]) -> list[Any]:
    """MLIR demands equal types, while a graph may leave the comparison of sizes to run time."""
    return [
        operand if operand.type == type else _create(dialect.RETYPE, [operand], [type]).result
        for operand, type in zip(operands, types, strict=True)
    ]


def _predicate(operand: Any) -> Any:
    return _create(dialect.PREDICATE, [operand], [ir.IntegerType.get_signless(1)]).result
