"""Models as graphs that can be queried, edited, optimized and run.

`model` has `ModelGraph`, whose class body lists each method with the module that defines it.
`views` has the nodes, values and edges that users hold, and `access` turns those into the records
of `core`, the mutable form of a program. The methods stand in `queries`, `edits`, `optimizer` with
its `transforms`, `running`, `timing`, `kv_cache`, `exporting` and `pictures`.
"""

# This imports the package of F before any of its modules. Python's import locks can deadlock if one
# thread imports a package while another starts at a module inside it.
import stagec.functional  # noqa: F401
from stagec.errors import UnsupportedError
from stagec.graph import transforms
from stagec.graph.core.kv_buffers import KVCacheLayerInfo, MaskFamily
from stagec.graph.edits.merging import Rename
from stagec.graph.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from stagec.graph.model import ModelGraph, trace
from stagec.graph.opcodes import NodeKind, OpCode
from stagec.graph.optimizer import OptimizeReport, TransformReport
from stagec.graph.queries.cuts import ValueCut
from stagec.graph.queries.orders import TopologicalOrder
from stagec.graph.queries.paths import MAX_PATHS_WITHOUT_LIMIT, WeightedPath
from stagec.graph.queries.search import Match, NameMatch, Pattern
from stagec.graph.queries.walks import VisitAction, WalkDirection
from stagec.graph.running import DimDomain, DimKind, InputShape, ShapeDomain
from stagec.graph.timing import BenchOptions, BenchReport, DeviceMemory
from stagec.graph.transforms import DefaultsOptions, Transform
from stagec.graph.views import Edge, Node, TensorSpec, Value
from stagec.runtime.arrays.host import FeedFill

__all__ = [
    "MAX_PATHS_WITHOUT_LIMIT",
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
    "KVCacheLayerInfo",
    "MaskFamily",
    "Match",
    "ModelGraph",
    "NameMatch",
    "Node",
    "NodeKind",
    "NotFoundError",
    "OpCode",
    "OptimizeReport",
    "Pattern",
    "Rename",
    "ShapeDomain",
    "TensorSpec",
    "TopologicalOrder",
    "Transform",
    "TransformReport",
    "UnsupportedError",
    "Value",
    "ValueCut",
    "VisitAction",
    "WalkDirection",
    "WeightedPath",
    "trace",
    "transforms",
]
