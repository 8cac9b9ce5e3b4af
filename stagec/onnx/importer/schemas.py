"""What ONNX itself says of an op: its version, its attributes and its function body."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import onnx

from stagec.errors import UnsupportedError
from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.importer.files import text_of

#: The version of each domain's operator set.
Opsets = Mapping[str, int]

#: What ONNX's own code raises for a node that it cannot write a body for.
_REFUSALS = (
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    onnx.defs.SchemaError,
    RuntimeError,
)


def domain_of(name: str | bytes) -> str:
    """The default domain has two names."""
    return "" if name == "ai.onnx" else text_of(name)


def opsets_of(imports: Iterable[Any]) -> dict[str, int]:
    opsets = {domain_of(entry.domain): int(entry.version) for entry in imports}
    if opsets.get("", 0) > (newest := onnx.defs.onnx_opset_version()):
        raise UnsupportedError(
            f"the model has opset {opsets['']}, but the installed onnx ends at opset {newest}"
        )
    return opsets


@cache
def schema_of(domain: str, op_type: str, opset: int) -> Any:
    """The op's definition in this opset, or None if ONNX has none."""
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def has_body(schema: Any) -> bool:
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def body_of(schema: Any, opset: int, node: Any, input_types: Sequence[Any]) -> Any:
    """The `FunctionProto` that defines `node`. It may be written in a later opset than its op."""
    dependent = schema.context_dependent_function_opset_versions
    versions = dependent or schema.function_opset_versions
    version = max((each for each in versions if each <= opset), default=min(versions))
    if dependent:
        types = [type.SerializeToString() for type in input_types]
        make = schema.get_context_dependent_function_with_opset_version
        try:
            data = make(version, node.SerializeToString(), types)
        except _REFUSALS as error:
            raise InvalidModelError(f"its inputs and attributes do not fit: {error}") from None
    else:
        data = schema.get_function_with_opset_version(version)
    if not data:
        raise UnsupportedError("ONNX gives no function body for these attributes and types")
    return onnx.FunctionProto.FromString(data)


@cache
def defaults_of(domain: str, op_type: str, opset: int) -> dict[str, Any]:
    """The `AttributeProto` of each attribute that has a default."""
    schema = schema_of(domain, op_type, opset)
    declared = {} if schema is None else schema.attributes
    return {name: x.default_value for name, x in declared.items() if x.default_value.type}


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
