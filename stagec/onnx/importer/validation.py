"""Checks a model against ONNX's rules and our limits.

`validate_model` looks at the whole model before any of it is traced, so that it refuses a model
quickly and lists all of its unsupported ops. `onnx.checker` would refuse models that runtimes take,
such as those whose nodes are not sorted.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from stagec.errors import UnsupportedError
from stagec.ir.limits import MAX_ONNX_NESTING, MAX_ONNX_NODES
from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.importer.narrow_types import mark_narrow_types
from stagec.onnx.importer.ordering import sorted_nodes, subgraphs_of
from stagec.onnx.importer.registry import find_converter, model_opsets
from stagec.onnx.importer.schemas import (
    OpKey,
    Opsets,
    has_body,
    local_functions,
    op_key,
    opsets_of,
    schema_of,
)
from stagec.onnx.protos import node_name
from stagec.support.process import collector_paused

_NODES_SHOWN = 10
_FOR_ONE_CPU = "com.microsoft.nchwc"
_FOR_ONE_CPU_HINT = (
    f"The layout of {_FOR_ONE_CPU} depends on the CPU that wrote the file. "
    "Load the original model, or one that was optimized with ORT_ENABLE_EXTENDED."
)


@collector_paused()
def validate_model(model: onnx.ModelProto) -> None:
    """Refuses a model that is cyclic or too large, or that has ops without a converter.

    It also marks the nodes that work on narrow types.
    """
    functions = local_functions(model)
    unsupported: dict[str, list[str]] = defaultdict(list)
    function_sizes: dict[tuple[OpKey, int], int] = {}

    def count_nodes(nodes: Sequence[Any], opsets: Opsets, path: tuple[OpKey | None, ...]) -> int:
        """How many nodes tracing visits. In `path`, a graph is None and a function its key."""
        if len(path) > MAX_ONNX_NESTING:
            raise UnsupportedError(f"graphs and functions nest over {MAX_ONNX_NESTING} deep")
        total = len(nodes)
        for _, node in sorted_nodes(nodes):
            key = domain, op_type, _ = op_key(node)
            opset = opsets.get(domain, 0)
            total += sum(count_nodes(g.node, opsets, (*path, None)) for g in subgraphs_of(node))
            if find_converter(domain, op_type, opset, is_local=key in functions):
                continue
            if key in functions:
                total += count_call(key, opsets, path)
            elif not has_body(schema_of(domain, op_type, opset)):
                op = f"{domain}.{op_type}" if domain else op_type
                unsupported[f"{op} (opset {opset})"].append(node_name(node))
        return total

    def count_call(key: OpKey, opsets: Opsets, path: tuple[OpKey | None, ...]) -> int:
        if key in path:
            raise InvalidModelError(f"the function {key[1]!r} calls itself, which is a cycle")
        if (key, len(path)) not in function_sizes:
            own = {**opsets, **opsets_of(functions[key].opset_import)}
            function_sizes[key, len(path)] = count_nodes(functions[key].node, own, (*path, key))
        return function_sizes[key, len(path)]

    if count_nodes(model.graph.node, model_opsets(model), ()) > MAX_ONNX_NODES:
        raise UnsupportedError(f"the model has over {MAX_ONNX_NODES} nodes, counting each call's")
    if unsupported:
        lines = [f"{op}: {_abridged(names)}" for op, names in sorted(unsupported.items())]
        heading = "the model has unsupported ops; stagec.onnx.register_converter can add them:"
        if any(op.startswith(_FOR_ONE_CPU) for op in unsupported):
            lines.append(_FOR_ONE_CPU_HINT)
        raise UnsupportedError("\n  ".join([heading, *lines]))
    mark_narrow_types(model)


def _abridged(names: Sequence[str]) -> str:
    rest = f" and {len(names) - _NODES_SHOWN} more" if len(names) > _NODES_SHOWN else ""
    return ", ".join(map(repr, names[:_NODES_SHOWN])) + rest


def check_node(schema: Any, node: Any, attributes: Mapping[str, Any]) -> None:
    """Refuses inputs, outputs and attributes that the op does not have, or cannot do without."""
    for side, names, low, high in (
        ("inputs", node.input, schema.min_input, schema.max_input),
        ("outputs", node.output, schema.min_output, schema.max_output),
    ):
        if not low <= len(names) <= high:
            raise InvalidModelError(
                f"it has {len(names)} {side}, where {low} to {high} are allowed"
            )
    for name, formal in zip(node.input, schema.inputs, strict=False):
        if not name and formal.option == onnx.defs.OpSchema.FormalParameterOption.Single:
            raise InvalidModelError(f"its input {formal.name} is not optional")
    declared = schema.attributes
    for name, attribute in attributes.items():
        if name not in declared:
            raise InvalidModelError(f"it has no attribute {name!r} in this opset")
        if attribute.type != int(declared[name].type):
            raise InvalidModelError(f"its attribute {name!r} must be of {declared[name].type}")
    for name, attribute in declared.items():
        if attribute.required and name not in attributes:
            raise InvalidModelError(f"it lacks the attribute {name!r}")
