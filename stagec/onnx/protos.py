"""Types and names as ONNX's protocol buffers hold them. Both directions share this."""

from __future__ import annotations

from onnx import NodeProto, TensorProto, ValueInfoProto, helper

from stagec.ir.dims import Size, is_late
from stagec.ir.dtypes import DType
from stagec.ir.types import ShapedType

#: The key of the metadata by which a model promises that dims of one name have one size.
#: Exported models have it. In ONNX itself, the name of a dim promises nothing.
EQUAL_DIMS_KEY = "stagec.dims_of_one_name_are_equal"


def elem_type_of(dtype: DType) -> int:
    """The value of `TensorProto.DataType` for a dtype."""
    return int(helper.np_dtype_to_tensor_dtype(dtype.dtype))


def value_info(name: str, type: ShapedType) -> ValueInfoProto:
    """The declaration of a value. A named dim keeps its name, and a derived one has its formula.

    A late size has no name, since it may have another value in each turn of a loop.
    """
    shape = [None if is_late(size) else _spelled(size) for size in type.shape]
    return helper.make_tensor_value_info(name, elem_type_of(type.dtype), shape)


def _spelled(size: Size) -> int | str:
    return size if isinstance(size, int) else size.name or str(size)


def tensor_proto(type: ShapedType, **fields: object) -> TensorProto:
    """A tensor of a static type, with any further fields, such as `name` and `raw_data`."""
    return TensorProto(data_type=elem_type_of(type.dtype), dims=map(int, type.shape), **fields)


def text_of(name: str | bytes) -> str:
    """A name as a `str`. Protocol buffers give one that is not valid UTF-8 as bytes."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def node_name(node: NodeProto) -> str:
    """The name of a node, or that of its first output if it has none."""
    return text_of(node.name or next(iter(node.output), ""))
