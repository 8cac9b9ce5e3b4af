"""What ONNX defines: element types, opsets, and each op's defaults and function body."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

import onnx
from onnx.defs import OpSchema

from stagec.errors import UnsupportedError
from stagec.ir.dtypes import DType
from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.protos import elem_type_of, text_of

#: The version of each domain's operator set.
Opsets: TypeAlias = Mapping[str, int]
#: The domain, the name and the overload by which a node refers to an op or a local function.
OpKey: TypeAlias = tuple[str, str, str]

_DTYPES = {elem_type_of(dtype): dtype for dtype in DType}
#: What ONNX's own code raises for a node that it cannot write a body for.
_BODY_ERRORS = (
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    onnx.defs.SchemaError,
    RuntimeError,
)


def dtype_of(elem_type: int) -> DType:
    """The dtype for a value of `TensorProto.DataType`."""
    if elem_type in _DTYPES:
        return _DTYPES[elem_type]
    if not elem_type or elem_type not in onnx.TensorProto.DataType.values():
        raise InvalidModelError(f"{elem_type} is no element type of ONNX")
    name = onnx.TensorProto.DataType.Name(elem_type).lower()
    raise UnsupportedError(f"stagec has no dtype {name}")


def domain_of(name: str | bytes) -> str:
    """The domain of this name. The standard one is written "" or "ai.onnx"."""
    return "" if name == "ai.onnx" else text_of(name)


def op_key(node: onnx.NodeProto) -> OpKey:
    return domain_of(node.domain), text_of(node.op_type), node.overload


def local_functions(model: onnx.ModelProto) -> dict[OpKey, onnx.FunctionProto]:
    return {(domain_of(f.domain), text_of(f.name), f.overload): f for f in model.functions}


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets = {domain_of(entry.domain): int(entry.version) for entry in imports}
    if opsets.get("", 0) > (newest := onnx.defs.onnx_opset_version()):
        raise UnsupportedError(
            f"the model has opset {opsets['']}, but the installed onnx ends at opset {newest}"
        )
    return opsets


@cache
def schema_of(domain: str, op_type: str, opset: int) -> OpSchema | None:
    """The op's definition in this opset, or None if ONNX has none."""
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def has_body(schema: OpSchema | None) -> bool:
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
        except _BODY_ERRORS as error:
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
