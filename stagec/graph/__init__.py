"""Models as graphs that can be queried, edited, optimized and run."""

from stagec.errors import UnsupportedError
from stagec.graph import transforms
from stagec.graph.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from stagec.graph.model import ModelGraph, trace
from stagec.graph.opcodes import NodeKind, OpCode
from stagec.graph.optimizing.reports import OptimizeReport, TransformReport
from stagec.graph.optimizing.transform import DefaultsOptions, Transform
from stagec.graph.serving.reports import BenchOptions, BenchReport, DeviceMemory
from stagec.graph.serving.shapes import DimDomain, DimKind, InputShape, ShapeDomain
from stagec.graph.specs import Rename, TensorSpec
from stagec.graph.views import Edge, Node, Value
from stagec.runtime.feeds import FeedFill

__all__ = [
    "BenchOptions",
    "BenchReport",
    "DefaultsOptions",
    "DeviceMemory",
    "DimDomain",
    "DimKind",
    "Edge",
    "FailedPreconditionError",
    "FeedFill",
    "InputShape",
    "InvalidArgumentError",
    "ModelGraph",
    "Node",
    "NodeKind",
    "NotFoundError",
    "OpCode",
    "OptimizeReport",
    "Rename",
    "ShapeDomain",
    "TensorSpec",
    "Transform",
    "TransformReport",
    "UnsupportedError",
    "Value",
    "trace",
    "transforms",
]
