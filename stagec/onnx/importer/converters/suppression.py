"""The converter of `NonMaxSuppression`.

A *row* is one class of one image. Each row's candidates are sorted by score, and a loop takes a few
of them in each turn. It compares those with each other and with the boxes that the row has kept, so
no table of all pairs is ever made. A row leaves the loop when it is full or has no candidates left.
"""

from __future__ import annotations

from typing import NamedTuple

from stagec import functional as F
from stagec.errors import ShapeError
from stagec.frontend.functions import views
from stagec.frontend.functions.masks import true_positions
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit, read_size
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.onnx.importer.converters.common import converts
from stagec.onnx.importer.node import OnnxNode

#: The candidates of a row that one turn decides on.
_TURN = 32


class _Progress(NamedTuple):
    #: How many of each row's candidates have been decided on.
    done: Tensor
    #: The boxes that each row has kept. A last column takes the writes that are not wanted.
    kept: Tensor
    totals: Tensor


def _stored(x: Tensor) -> Tensor:
    return emit(ops.Stored(), x)


def _most(counts: Tensor) -> Size:
    largest = emit(ops.Reduce("max", (0,)), counts)[0]
    return read_size(F.maximum(largest, 0))


def _edges(boxes: Tensor, is_centered: bool) -> Tensor:
    """The two low edges of each box, and then the two high ones."""
    first, second = boxes[..., :2], boxes[..., 2:]
    if is_centered:
        return F.concat([first - second / 2, first + second / 2], axis=-1)
    return F.concat([F.minimum(first, second), F.maximum(first, second)], axis=-1)


def _overlaps(earlier: Tensor, later: Tensor, threshold: Tensor) -> Tensor:
    """`[rows, earlier, later]`, from the edges `[4, rows, boxes]` of each."""
    a, b = earlier[..., None], later[:, :, None]
    height, width = (
        _smaller(a[i + 2], b[i + 2]) - F.where(a[i] > b[i], a[i], b[i]) for i in range(2)
    )
    first, second = ((x[2] - x[0]) * (x[3] - x[1]) for x in (a, b))
    shared = height * width
    return (_smaller(height, width) > 0) & (shared / (first + second - shared) > threshold)


def _smaller(a: Tensor, b: Tensor) -> Tensor:
    """It spares the care that `F.minimum` takes of NaN, which makes the whole ratio NaN anyway."""
    return F.where(a < b, a, b)


def _candidates(scores: Tensor, least: Tensor | None) -> tuple[Tensor, Tensor]:
    """The boxes of each row, from the best on, and how many of them score more than `least`."""
    rows, boxes = scores.shape
    if least is None:
        return F.argsort(scores, descending=True), F.full((rows,), boxes, dtype=DType.int64)
    passes = scores > F.reshape(least, ())
    counts, places = F.count_nonzero(passes, axis=1), true_positions(passes)
    slots, starts = views.positions(_most(counts)), F.cumulative_sum(counts) - counts
    listed = places[F.clip(starts[:, None] + slots, 0, places.size - 1)]
    own = F.where(slots < counts[:, None], views.flattened(scores)[listed], -F.inf)
    ranked = F.take_along_axis(listed, F.argsort(own, descending=True), 1)
    return ranked - views.positions(rows, 1) * boxes, counts


def _survivors(is_free: Tensor, overlaps: Tensor) -> Tensor:
    """Which of the free boxes no earlier survivor overlaps. Each pass settles at least one more."""
    is_earlier = views.positions(_TURN, 1) < views.positions(_TURN)
    hides = _stored(overlaps & is_earlier)

    def settle(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        survives = is_free & ~F.any(hides & state[0][..., None], 1)
        return survives, F.any(survives != state[0])

    survives: Tensor = F.while_loop(lambda state: state[1], settle, (is_free, True))[0]
    return survives


@converts("NonMaxSuppression")
def non_max_suppression(
    node: OnnxNode,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    threshold: Tensor | None = None,
    least_score: Tensor | None = None,
) -> Tensor:
    if boxes.ndim != 3 or scores.ndim != 3:
        raise ShapeError(f"its boxes and scores need three axes, not {boxes.type}, {scores.type}")
    if most is None:
        return F.zeros((0, 3), dtype=DType.int64)
    images, classes, count = scores.shape
    limit, row_count = F.reshape(most, ()), images * classes
    ratio = F.asarray(0.0) if threshold is None else F.reshape(threshold, ())
    edges = _edges(views.stretched(boxes, (images, count, 4)), bool(node["center_point_box"]))
    ranked, counts = _candidates(F.reshape(scores, (row_count, count)), least_score)
    room, per_image = _most(F.minimum(counts, limit)), dims.maximum(classes, 1)

    def is_open(state: _Progress) -> Tensor:
        return (state.totals < limit) & (state.done < counts)

    def turn(state: _Progress) -> _Progress:
        open_rows = true_positions(is_open(state))
        rows, totals = open_rows[:, None], state.totals[open_rows]

        def edges_at(numbers: Tensor) -> Tensor:
            return _stored(edges[rows // per_image, numbers, views.positions(4, 2)])

        slots, old_slots = state.done + views.positions(_TURN), views.positions(_most(totals))
        numbers = ranked[rows, F.minimum(slots, counts[rows] - 1)]
        new = edges_at(numbers)
        old = edges_at(state.kept[rows, F.minimum(old_slots, F.maximum(totals[:, None] - 1, 0))])
        is_hidden = F.any(_overlaps(old, new, ratio), 1) & (totals[:, None] > 0)
        survives = _survivors((slots < counts[rows]) & ~is_hidden, _overlaps(new, new, ratio))
        ends = totals[:, None] + F.cumulative_sum(F.astype(survives, DType.int64), axis=1)
        targets = F.where(survives & (ends <= limit), ends - 1, room)
        return _Progress(
            state.done + _TURN,
            emit(ops.Scatter(), state.kept, numbers, rows, targets),
            emit(ops.Scatter(), state.totals, F.minimum(ends[:, -1], limit), open_rows),
        )

    shapes = (), (row_count, room + 1), (row_count,)
    start = _Progress(*(F.zeros(shape, dtype=DType.int64) for shape in shapes))
    _, kept, totals = F.while_loop(lambda state: F.any(is_open(state)), turn, start)
    rows, slots = F.nonzero(views.positions(room) < totals[:, None])
    return F.stack([rows // per_image, rows % per_image, kept[rows, slots]], axis=1)
