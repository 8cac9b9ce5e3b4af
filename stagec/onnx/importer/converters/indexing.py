"""Converters of the ops that slice, gather, scatter and sort."""

from __future__ import annotations

from stagec import functional as F
from stagec.errors import ShapeError
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import as_axis, one_of
from stagec.frontend.functions.windows import distance
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.indices import replace_axis
from stagec.ir.ops.indexing import Combiner
from stagec.onnx.importer.cases import current_case
from stagec.onnx.importer.converters.common import axes_of, converts, padded_with_none, part_count
from stagec.onnx.importer.node import OnnxNode, can_fold_sizes, elements_of

_COMBINERS: dict[str, Combiner] = {
    "none": "replace",
    "add": "add",
    "mul": "multiply",
    "max": "maximum",
    "min": "minimum",
}
#: ONNX Runtime reads these as the far end of an axis, also where the step is negative.
_OPEN_ENDS = DType.int32.highest, DType.int64.highest


@converts("Slice")
def slice_(node: OnnxNode, x: Tensor, *inputs: Tensor | None) -> Tensor:
    starts, ends, axes, steps = padded_with_none(inputs, 4)
    if starts is None or ends is None:
        spans = list(zip(node["starts"], node["ends"], strict=True))
    else:
        sides = elements_of(node, starts, "starts"), elements_of(node, ends, "ends")
        spans = list(zip(*sides, strict=True))
    chosen = axes_of(node, axes) or range(len(spans))
    strides = [1] * len(spans) if steps is None or steps.size == 0 else node.numbers(steps, "steps")
    key = [slice(None)] * x.ndim
    for axis, (start, end), step in zip(chosen, spans, strides, strict=True):
        key[axis] = _of_known_length(start, end, step) or _clamped(start, end, step, x.shape[axis])
    return x[tuple(key)]


def _of_known_length(start: Size | Tensor, end: Size | Tensor, step: int) -> slice | None:
    """A slice from `i` to `i + 1` usually has one element. A run in which it has not fails."""
    if not (isinstance(start, Tensor) and isinstance(end, Tensor) and step == 1):
        return None
    length = distance(start, end)
    if length is None or dims.bounds(length)[0] < 0 or not current_case().may_assume():
        return None
    # A slice such as -1 to 0 is empty, and lacks this length. Its start is made to fail.
    start = F.where((start < 0) & (end >= 0), start.dtype.lowest, start)
    return slice(start, start + length)


def _clamped(start: Size | Tensor, end: Size | Tensor, step: int, extent: Size) -> slice:
    """With a negative step, NumPy would let a start fall off the front."""
    if isinstance(start, Tensor):
        start = F.maximum(start, F.asarray(-extent))
    elif step < 0 and dims.bounds(start)[0] < -1:
        start = dims.maximum(start, -extent)
    if isinstance(end, Tensor) and step < 0:
        end = F.where((end == _OPEN_ENDS[0]) | (end == _OPEN_ENDS[1]), end.dtype.lowest, end)
    return slice(start, None if isinstance(end, int) and end in _OPEN_ENDS else end, step)


@converts("Gather")
def gather(node: OnnxNode, x: Tensor, indices: Tensor) -> Tensor:
    axis = as_axis(node["axis"], x.ndim)
    if indices.size == 1 and can_fold_sizes(node, indices):
        picked = x[(slice(None),) * axis + (node.size(indices, "index"),)]
        return F.reshape(picked, replace_axis(x.shape, axis, *indices.shape))
    return F.take(x, indices, axis=axis)


def _indices_along(x: Tensor, indices: Tensor, axis: int) -> list[Tensor]:
    """An index for each axis of `x`, which may be longer than `indices` along the other axes."""
    if x.ndim != indices.ndim:
        raise ShapeError(f"the indices {indices.type} need the rank of the data {x.type}")
    axis = as_axis(axis, x.ndim)
    others = [views.positions(size, x.ndim - 1 - a) for a, size in enumerate(indices.shape)]
    return [*others[:axis], indices, *others[axis + 1 :]]


@converts("GatherElements")
def gather_elements(node: OnnxNode, x: Tensor, indices: Tensor) -> Tensor:
    return emit(ops.Gather(0), x, *_indices_along(x, indices, node["axis"]))


@converts("GatherND")
def gather_nd(node: OnnxNode, x: Tensor, indices: Tensor) -> Tensor:
    batch = indices.shape[: node.get("batch_dims", 0)]
    rows = [views.positions(size, indices.ndim - 2 - axis) for axis, size in enumerate(batch)]
    return emit(ops.Gather(0), x, *rows, *_columns(node, indices))


def _columns(node: OnnxNode, indices: Tensor) -> tuple[Tensor, ...]:
    count = part_count(node, indices.shape[-1], "indexed axes")
    return F.unstack(views.stretched(indices, (*indices.shape[:-1], count)), axis=-1)


def _scatter(node: OnnxNode, x: Tensor, updates: Tensor, *indices: Tensor) -> Tensor:
    reduction = one_of(node["reduction"] or "none", [*_COMBINERS, "mean"], "reduction")
    if reduction != "mean":
        return emit(ops.Scatter(0, _COMBINERS[reduction]), x, updates, *indices)
    add, wide = ops.Scatter(0, "add"), DType.float64 if x.dtype.is_float else DType.int64
    total = emit(add, F.astype(x, wide), F.astype(updates, wide), *indices)
    count = emit(add, F.ones_like(total), F.ones(updates.shape, dtype=wide), *indices)
    return F.astype(total / count if x.dtype.is_float else total // count, x.dtype)


@converts("ScatterElements", "Scatter")
def scatter_elements(node: OnnxNode, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return _scatter(node, x, updates, *_indices_along(x, indices, node["axis"]))


@converts("ScatterND")
def scatter_nd(node: OnnxNode, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return _scatter(node, x, updates, *_columns(node, indices))


@converts("TensorScatter")
def tensor_scatter(
    node: OnnxNode, past: Tensor, update: Tensor, starts: Tensor | None = None
) -> Tensor:
    axis = as_axis(node["axis"], past.ndim)
    places = views.positions(update.shape[axis], past.ndim - 1 - axis)
    if starts is not None:
        places = places + F.reshape(starts, (-1, *[1] * (past.ndim - 1)))
    if one_of(node["mode"], ("linear", "circular"), "mode") == "circular":
        places = places % past.shape[axis]
    return F.scatter(past, F.broadcast_to(places, update.shape), update, axis)


def reversed_within(x: Tensor, lengths: Tensor, time_axis: int, batch_axis: int) -> Tensor:
    """`x` with the first `lengths[i]` steps of row `i` in reverse."""
    times = views.positions(x.shape[time_axis], x.ndim - 1 - time_axis)
    ends = F.reshape(lengths, replace_axis((1,) * x.ndim, batch_axis, x.shape[batch_axis]))
    return F.take_along_axis(x, F.where(times < ends, ends - 1 - times, times), time_axis)


@converts("ReverseSequence")
def reverse_sequence(node: OnnxNode, x: Tensor, lengths: Tensor) -> Tensor:
    return reversed_within(x, lengths, node["time_axis"], node["batch_axis"])


@converts("TopK")
def top_k(node: OnnxNode, x: Tensor, k: Tensor | None = None) -> tuple[Tensor, Tensor]:
    axis, last = as_axis(node["axis"], x.ndim), x.ndim - 1
    count = node["k"] if k is None else node.size(k, "K")
    order = emit(ops.ArgSort(bool(node.get("largest", 1)), count), views.moved(x, [axis], [last]))
    order = views.moved(order, [last], [axis])
    return F.take_along_axis(x, order, axis), order
