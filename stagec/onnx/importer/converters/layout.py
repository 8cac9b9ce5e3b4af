"""Converters of the ops that reshape, join, split and pad."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from stagec import functional as F
from stagec.errors import ShapeError
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import as_axis, one_of
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import read_size
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.indices import replace_axis
from stagec.onnx.importer.cases import current_case
from stagec.onnx.importer.converters.common import (
    axes_of,
    common_shape,
    converts,
    demand_broadcast,
    fitted,
    padded_with_none,
)
from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.importer.node import OnnxNode, elements_of, fixed_size, size_of
from stagec.onnx.importer.questions import demand_equal, demand_none


@converts("Reshape")
def reshape(node: OnnxNode, x: Tensor, shape: Tensor) -> Tensor:
    sizes = [_with_special_values(node, size) for size in elements_of(node, shape, "shape")]
    if not node["allowzero"]:
        if any(isinstance(size, int) and size == 0 for size in sizes[x.ndim :]):
            raise ShapeError(f"its shape has a 0 beyond the axes of {x.type}")
        sizes[: x.ndim] = map(_copying_zero, sizes, x.shape)
    return F.reshape(x, sizes)


def _with_special_values(node: OnnxNode, size: Size | Tensor) -> Size | Tensor:
    """A formula that may be -1 becomes that number, or data, if the current case needs it."""
    if isinstance(size, int | Tensor) or dims.bounds(size)[0] >= 0:
        return size
    if dims.is_late(size):
        return size if current_case().may_assume() else F.asarray(size)
    is_negative = current_case().ask(operator.lt, size, 0, usual=False)
    return fixed_size(node, size, "shape") if is_negative else size


def _copying_zero(size: Size | Tensor, old: Size) -> Size | Tensor:
    """`old` where `size` is 0. A formula is usually taken as it is, so that empty tensors pass."""
    if isinstance(size, Tensor):
        return F.where(size == 0, F.asarray(old), size)
    if isinstance(size, int) or size == old or dims.is_late(size, old):
        return old if size == 0 else size
    if current_case().ask(_hides_size, size, old, usual=False):
        demand_equal(size, 0, "a Reshape is compiled for a size of 0")
        return old
    return size


def _hides_size(size: int, old: int) -> bool:
    return size == 0 and old != 0


@converts("Flatten")
def flatten(node: OnnxNode, x: Tensor) -> Tensor:
    return as_matrix(x, node["axis"])


def as_matrix(x: Tensor, axis: int) -> Tensor:
    """`x` with the axes before `axis` merged, and the others too."""
    axis = axis if axis == x.ndim else as_axis(axis, x.ndim)
    return F.reshape(x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@converts("Squeeze")
def squeeze(node: OnnxNode, x: Tensor, axes: Tensor | None = None) -> Tensor:
    chosen = axes_of(node, axes)
    if chosen:
        return F.squeeze(x, chosen)
    ones = [
        axis
        for axis, size in enumerate(x.shape)
        if node.usual_truth(F.asarray(size) == 1, "test for an axis of size 1")
    ]
    return F.squeeze(x, ones)


@converts("Unsqueeze")
def unsqueeze(node: OnnxNode, x: Tensor, axes: Tensor | None = None) -> Tensor:
    return F.expand_dims(x, axes_of(node, axes) or ())


@converts("Transpose")
def transpose(node: OnnxNode, x: Tensor) -> Tensor:
    return F.permute_dims(x, node["perm"] or range(x.ndim)[::-1])


@converts("Expand")
def expand(node: OnnxNode, x: Tensor, shape: Tensor) -> Tensor:
    elements = elements_of(node, shape, "shape")
    owns = ((1,) * len(elements) + x.shape)[x.ndim :]
    wanted = tuple([_expanded(node, *pair) for pair in zip(elements, owns, strict=True)])
    whole = common_shape(wanted, x.shape)
    for size, full in zip(reversed(wanted), reversed(whole), strict=False):
        demand_broadcast(size, full)
    return views.stretched(fitted(x, whole), whole)


def _expanded(node: OnnxNode, size: Size | Tensor, own: Size) -> Size:
    if isinstance(size, Tensor) and own != 1:
        size = F.where(size == 1, F.asarray(own), size)
    return size_of(node, size, "shape")


@converts("Tile")
def tile(node: OnnxNode, x: Tensor, repeats: Tensor) -> Tensor:
    return F.tile(x, node.sizes(repeats, "repeats"))


@converts("Concat")
def concat(node: OnnxNode, *parts: Tensor) -> Tensor:
    """Exporters join a tensor of shape `[0]` to those of any rank."""
    filled = [part for part in parts if part.shape != (0,)]
    return F.concat(filled or parts, axis=node["axis"])


def split_into(x: Tensor, axis: int, sizes: Sequence[Size]) -> list[Tensor]:
    *starts, total = itertools.accumulate([0, *sizes], dims.add)
    demand_equal(x.shape[axis], total, f"the parts {list(sizes)} do not add up to their axis")
    x = views.stretched(x, replace_axis(x.shape, axis, total)) if x.shape[axis] != 1 else x
    return [views.narrowed(x, axis, *part) for part in zip(starts, sizes, strict=True)]


@converts("Split")
def split(node: OnnxNode, x: Tensor, parts: Tensor | None = None) -> tuple[Tensor, ...]:
    axis, count = as_axis(node["axis"], x.ndim), node.output_count
    sizes = node["split"] if parts is None else node.sizes(parts, "split")
    if not sizes:
        divide = dims.ceil_divide if node["num_outputs"] else dims.floor_divide
        sizes = [divide(x.shape[axis], count)] * count
        if node["num_outputs"]:
            sizes[-1] = dims.add(x.shape[axis], sizes[0], 1 - count)
    if len(sizes) != count:
        raise InvalidModelError(f"it has {count} outputs for {len(sizes)} parts")
    return tuple(split_into(x, axis, sizes))


def _cropped(x: Tensor, before: Sequence[Size], after: Sequence[Size]) -> Tensor:
    """`x` without the elements that the negative widths of a padding take off."""
    starts, ends = (tuple(dims.maximum(-n, 0) for n in side) for side in (before, after))
    sizes = tuple(map(dims.subtract, x.shape, map(dims.add, starts, ends)))
    return views.sliced(x, starts, sizes, (1,) * x.ndim)


def padded(
    x: Tensor, before: Sequence[Size], after: Sequence[Size], mode: Any = "constant", fill: Any = 0
) -> Tensor:
    """`F.pad`, where a negative width takes elements off."""
    widths = [(dims.maximum(a, 0), dims.maximum(b, 0)) for a, b in zip(before, after, strict=True)]
    if mode == "constant":
        return _cropped(F.pad(x, widths, mode, fill), before, after)
    return F.pad(_cropped(x, before, after), widths, mode)


def _padded_by_data(
    x: Tensor, axis: int, before: Tensor, after: Tensor, mode: str, fill: Any
) -> Tensor:
    """Pads one axis by a gather. Its new size is one late size, which keeps formulas short."""
    size = F.asarray(x.shape[axis])
    new_size = size + before + after
    places = views.positions(read_size(new_size, "a Pad leaves a negative size")) - before
    if mode == "constant":
        source = F.pad(x, {axis: (0, 1)}, constant_values=fill)
        return F.take(source, F.where((places >= 0) & (places < size), places, size), axis=axis)
    start = F.maximum(-before, 0)
    places, kept = places - start, size - start - F.maximum(-after, 0)
    demand_none((new_size > 0) & (kept < 1), "an empty axis has nothing to pad with")
    if mode == "edge":
        return F.take(x, F.clip(places, 0, kept - 1) + start, axis=axis)
    period = F.maximum(kept if mode == "wrap" else 2 * kept - 2, 1)
    phase = places % period
    phase = phase if mode == "wrap" else F.minimum(phase, period - phase)
    return F.take(x, phase + start, axis=axis)


@converts("Pad")
def pad(node: OnnxNode, x: Tensor, *inputs: Tensor | None) -> Tensor:
    pads, fill, axes = padded_with_none(inputs, 3)
    widths = node["pads"] if pads is None else elements_of(node, pads, "pads")
    chosen = range(x.ndim) if axes is None else node.numbers(axes, "axes")
    mode = one_of(node["mode"], ("constant", "edge", "reflect", "wrap"), "mode")
    value = node.get("value", 0) if fill is None or fill.size == 0 else F.reshape(fill, ())
    before: list[Size] = [0] * x.ndim
    after = before.copy()
    for axis, first, last in zip(chosen, widths[: len(chosen)], widths[len(chosen) :], strict=True):
        if isinstance(first, Tensor) or isinstance(last, Tensor):
            ends = F.asarray(first), F.asarray(last)
            x = _padded_by_data(x, as_axis(axis, x.ndim), *ends, mode, value)
        else:
            before[axis], after[axis] = first, last
    return padded(x, before, after, mode, value)


@converts("DepthToSpace")
def depth_to_space(node: OnnxNode, x: Tensor) -> Tensor:
    (batch, channels, height, width), n = x.shape, node["blocksize"]
    depth = channels // (n * n)
    if one_of(node.get("mode", "DCR"), ("DCR", "CRD"), "mode") == "DCR":
        blocks = F.permute_dims(x.reshape(batch, n, n, depth, height, width), (0, 3, 4, 1, 5, 2))
    else:
        blocks = F.permute_dims(x.reshape(batch, depth, n, n, height, width), (0, 1, 4, 2, 5, 3))
    return F.reshape(blocks, (batch, depth, height * n, width * n))


@converts("SpaceToDepth")
def space_to_depth(node: OnnxNode, x: Tensor) -> Tensor:
    (batch, channels, height, width), n = x.shape, node["blocksize"]
    blocks = F.reshape(x, (batch, channels, height // n, n, width // n, n))
    is_dcr = one_of(node.get("mode", "DCR"), ("DCR", "CRD"), "mode") == "DCR"
    order = (0, 3, 5, 1, 2, 4) if is_dcr else (0, 1, 3, 5, 2, 4)
    shape = batch, channels * n * n, height // n, width // n
    return F.reshape(F.permute_dims(blocks, order), shape)


@converts("Trilu")
def trilu(node: OnnxNode, x: Tensor, k: Tensor | None = None) -> Tensor:
    return (F.triu if node["upper"] else F.tril)(x, 0 if k is None else F.reshape(k, ()))
