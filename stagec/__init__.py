"""stagec: a tensor compiler on MLIR that compiles a repeated block once."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, Any

from stagec.support.process import making_lasting_objects as _making_lasting_objects

with _making_lasting_objects():
    from stagec import cache, frontend, functional

from stagec.errors import (
    ArtifactError,
    AxisError,
    CaptureError,
    DeviceError,
    InternalError,
    InvalidTypeError,
    InvalidValueError,
    MissingPackageError,
    OutOfMemoryError,
    OutOfRangeError,
    ParseError,
    ShapeError,
    StagecError,
    UnknownNameError,
    UnsupportedError,
    WeightError,
)
from stagec.frontend import hints as _hints
from stagec.frontend.lazy.operations import realize
from stagec.frontend.tensor import Tensor
from stagec.ir.dims import Dim
from stagec.ir.dtypes import DType
from stagec.ir.quantization import Quantization
from stagec.ir.types import CPU, Accelerator, BufferType, DeviceRef, TensorLayout, TensorType
from stagec.runtime.arrays.placement import synchronize
from stagec.support.config import (
    get_cache_bytes,
    get_cache_dir,
    get_cache_programs,
    get_cpu_level,
    get_dump_dir,
    get_num_threads,
    set_cache_bytes,
    set_cache_dir,
    set_cache_programs,
    set_cpu_level,
    set_dump_dir,
    set_num_threads,
)
from stagec.support.process import importing as _importing
from stagec.support.process import uninterrupted as _uninterrupted

if TYPE_CHECKING:
    from stagec import compilation, extension, graph, nn, random
    from stagec import onnx as onnx
    from stagec.frontend.compiled import load
    from stagec.frontend.jit.function import jit
    from stagec.frontend.vmap import vmap
    from stagec.runtime.cuda.streams import Stream
    from stagec.runtime.weights.files import load_weights

__version__ = "0.1.0"

__all__ = [
    "CPU",
    "Accelerator",
    "ArtifactError",
    "AxisError",
    "BufferType",
    "CaptureError",
    "DType",
    "DeviceError",
    "DeviceRef",
    "Dim",
    "InternalError",
    "InvalidTypeError",
    "InvalidValueError",
    "MissingPackageError",
    "OutOfMemoryError",
    "OutOfRangeError",
    "ParseError",
    "Quantization",
    "ShapeError",
    "StagecError",
    "Stream",
    "Tensor",
    "TensorLayout",
    "TensorType",
    "UnknownNameError",
    "UnsupportedError",
    "WeightError",
    "cache",
    "compilation",
    "extension",
    "functional",
    "get_cache_bytes",
    "get_cache_dir",
    "get_cache_programs",
    "get_cpu_level",
    "get_dump_dir",
    "get_num_threads",
    "graph",
    "jit",
    "load",
    "load_weights",
    "nn",
    "random",
    "realize",
    "set_cache_bytes",
    "set_cache_dir",
    "set_cache_programs",
    "set_cpu_level",
    "set_dump_dir",
    "set_num_threads",
    "synchronize",
    "vmap",
]


#: What is imported on first use, which keeps `import stagec` quick: these modules, and these names
#: from their modules.
_LAZY_MODULES = ("compilation", "extension", "graph", "nn", "onnx", "random")
_LAZY_NAMES = {
    "Stream": "stagec.runtime.cuda.streams",
    "jit": "stagec.frontend.jit.function",
    "load": "stagec.frontend.compiled",
    "load_weights": "stagec.runtime.weights.files",
    "vmap": "stagec.frontend.vmap",
}


@_uninterrupted()
def _import(name: str) -> Any:
    """Holds back Ctrl-C, since a package whose import was broken off would lack some modules."""
    with _importing:
        return importlib.import_module(name)


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return _import(f"stagec.{name}")
    if name in _LAZY_NAMES:
        return globals().setdefault(name, getattr(_import(_LAZY_NAMES[name]), name))
    raise _hints.unknown_name("stagec", name, _hints.package_member_hint(name))


def __dir__() -> list[str]:
    """The public names, imported or not. `onnx` is among them only if it can be imported."""
    special = [name for name in globals() if name.startswith("__")]
    return [*__all__, *special, *(["onnx"] if importlib.util.find_spec("onnx") else [])]


frontend.make_model_graph = lambda staged: _import("stagec.graph").ModelGraph.from_staged(staged)
