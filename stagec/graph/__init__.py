"""Models as graphs that can be queried, edited, optimized and run."""

from stagec.errors import UnsupportedError
from stagec.graph.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from stagec.graph.model import ModelGraph, trace
from stagec.graph.opcodes import NodeKind, OpCode
from stagec.graph.specs import Rename, TensorSpec
from stagec.graph.views import Edge, Node, Value

__all__ = [
    "Edge",
    "FailedPreconditionError",
    "InvalidArgumentError",
    "ModelGraph",
    "Node",
    "NodeKind",
    "NotFoundError",
    "OpCode",
    "Rename",
    "TensorSpec",
    "UnsupportedError",
    "Value",
    "trace",
]
