"""Converters of ensembles of decision trees. A loop takes every row down all trees at once."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from stagec import functional as F
from stagec.errors import UnsupportedError
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import one_of
from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.ir.dtypes import Array, DType
from stagec.onnx.importer.converters.classical.common import (
    TRANSFORMS,
    as_rows,
    for_two_classes,
    numbers_of,
    regressed,
    transformed,
)
from stagec.onnx.importer.converters.common import converts
from stagec.onnx.importer.converters.tables import looked_up, table
from stagec.onnx.importer.node import OnnxNode

#: How a feature can compare with a threshold. A test is the set of outcomes for which it is true.
_LESS, _EQUAL, _GREATER, _MISSING, _MEMBER = 1, 2, 4, 8, 16
#: Both of these are in the order in which `TreeEnsemble` numbers them.
_TESTS = {
    "BRANCH_LEQ": _LESS | _EQUAL,
    "BRANCH_LT": _LESS,
    "BRANCH_GTE": _GREATER | _EQUAL,
    "BRANCH_GT": _GREATER,
    "BRANCH_EQ": _EQUAL,
    "BRANCH_NEQ": _LESS | _GREATER | _MISSING,
    "BRANCH_MEMBER": _MEMBER,
}
_AGGREGATES = "AVERAGE", "SUM", "MIN", "MAX"


class _Forest(NamedTuple):
    """The branches of all trees. A negative `~n` in place of a branch stands for the leaf `n`."""

    roots: Array
    features: Array
    thresholds: Array
    tests: Array
    #: For each branch: where it leads if its test fails, and where if it holds.
    children: Array
    #: For each leaf and target. It is NaN if the leaf says nothing about the target.
    weights: Array
    #: The sets of the branches that test for membership, each followed by a NaN.
    members: Array = np.zeros(0)

    def leaves(self, x: Tensor) -> Tensor:
        """The leaf that each row of `x` reaches in each tree."""
        count, rows = len(self.tests), views.positions(x.shape[0], 1)

        def descend(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            at = F.clip(state[1], 0, count - 1)
            values = x[rows, table(self.features.astype(np.uint32))[at]]
            limits = table(self.thresholds.astype(x.dtype.dtype))[at]
            other = F.where(values > limits, _GREATER, F.where(F.isnan(values), _MISSING, 0))
            outcome = F.where(values < limits, _LESS, F.where(values == limits, _EQUAL, other))
            if self.members.size:
                outcome = outcome | F.where(self._is_member(at, values), _MEMBER, 0)
            holds = (table(self.tests.astype(np.uint8))[at] & outcome) != 0
            no, yes = (table(side.astype(np.int32))[at] for side in self.children.T)
            return state[0] + 1, F.where(state[1] < 0, state[1], F.where(holds, yes, no))

        def goes_on(state: tuple[Tensor, Tensor]) -> Tensor:
            """Only a damaged model, with a cycle, could take more turns than it has branches."""
            return F.any(state[1] >= 0) & (state[0] < count)

        start = F.broadcast_to(table(self.roots.astype(np.int32)), (x.shape[0], len(self.roots)))
        ends: Tensor = F.while_loop(goes_on, descend, (0, start))[1]
        return convert(~ends, DType.uint64)

    def _is_member(self, at: Tensor, values: Tensor) -> Tensor:
        ends = np.isnan(self.members)
        owners = np.flatnonzero(self.tests & _MEMBER)[np.cumsum(ends)[~ends]]
        numbers = self.members[~ends].astype(values.dtype.dtype)
        distinct, ranks = np.unique(numbers, return_inverse=True)
        own, stride = looked_up(distinct, values), len(distinct) + 1
        return (
            looked_up(np.unique(owners * stride + ranks), convert(at, F.int64) * stride + own) >= 0
        )

    def scores(self, x: Tensor, aggregate: str) -> Tensor:
        """For each row and target, in float64 if `x` has that dtype, and else in float32."""
        x = as_rows(x if x.dtype is DType.float64 else convert(x, DType.float32))
        neutral = {"MIN": np.inf, "MAX": -np.inf}.get(aggregate, 0)
        weights = np.where(np.isnan(self.weights), neutral, self.weights)
        reached = table(weights.astype(x.dtype.dtype))[self.leaves(x)]
        total = {"AVERAGE": F.mean, "SUM": F.sum, "MIN": F.min, "MAX": F.max}[aggregate](reached, 1)
        return F.where(total == neutral, 0, total)


def _tests_of(node: OnnxNode, modes: Array) -> Array:
    tracks = numbers_of(node, "nodes_missing_value_tracks_true", default=0)
    tests: Array = modes | np.where(tracks, _MISSING, 0)
    return tests


@converts("TreeEnsemble")
def tree_ensemble(node: OnnxNode, x: Tensor) -> Tensor:
    sides = [
        np.where(numbers_of(node, f"nodes_{side}leafs"), ~ids, ids)
        for side in ("false", "true")
        for ids in [numbers_of(node, f"nodes_{side}nodeids")]
    ]
    is_target = numbers_of(node, "leaf_targetids")[:, None] == np.arange(node["n_targets"])
    forest = _Forest(
        numbers_of(node, "tree_roots"),
        numbers_of(node, "nodes_featureids"),
        numbers_of(node, "nodes_splits"),
        _tests_of(node, np.array(list(_TESTS.values()))[numbers_of(node, "nodes_modes")]),
        np.stack(sides, 1),
        np.where(is_target, numbers_of(node, "leaf_weights")[:, None], np.nan),
        numbers_of(node, "membership_values", default=()),
    )
    scores = forest.scores(x, _AGGREGATES[node["aggregate_function"]])
    return regressed(scores, TRANSFORMS[node["post_transform"]])


def _older_forest(node: OnnxNode, role: str, targets: int) -> _Forest:
    """The older ops list leaves among the branches, and number the nodes of each tree apart."""
    trees, modes = numbers_of(node, "nodes_treeids"), np.array(node["nodes_modes"])
    ids, is_leaf = numbers_of(node, "nodes_nodeids"), modes == "LEAF"
    stride = int(ids.max()) + 1
    places = np.where(is_leaf, ~(np.cumsum(is_leaf) - 1), np.arange(len(ids)))
    place_of = dict(zip((trees * stride + ids).tolist(), places.tolist(), strict=True))

    def found(trees: Array, ids: Array) -> Array:
        return np.array([place_of[key] for key in (trees * stride + ids).tolist()])

    leaves = ~found(numbers_of(node, f"{role}_treeids"), numbers_of(node, f"{role}_nodeids"))
    entries, weights = (
        (leaves, numbers_of(node, f"{role}_ids")),
        np.full((is_leaf.sum(), targets), np.nan),
    )
    weights[entries] = 0
    np.add.at(weights, entries, numbers_of(node, f"{role}_weights", f"{role}_weights_as_tensor"))
    sides = (numbers_of(node, f"nodes_{side}nodeids") for side in ("false", "true"))
    return _Forest(
        places[np.unique(trees, return_index=True)[1]],
        np.where(is_leaf, 0, numbers_of(node, "nodes_featureids")),
        numbers_of(node, "nodes_values", "nodes_values_as_tensor"),
        _tests_of(node, np.array([0 if mode == "LEAF" else _TESTS[mode] for mode in modes])),
        np.stack([found(trees, np.where(is_leaf, ids, side)) for side in sides], 1),
        weights,
    )


def _base_values(node: OnnxNode) -> Array:
    return numbers_of(node, "base_values", "base_values_as_tensor", default=np.float32(0))


@converts("TreeEnsembleRegressor")
def tree_regressor(node: OnnxNode, x: Tensor) -> Tensor:
    aggregate = one_of(node["aggregate_function"], _AGGREGATES, "aggregate_function")
    scores = _older_forest(node, "target", node["n_targets"]).scores(x, aggregate)
    scores = convert(scores + table(_base_values(node)), DType.float32)
    return regressed(scores, node["post_transform"])


@converts("TreeEnsembleClassifier")
def tree_classifier(node: OnnxNode, x: Tensor) -> tuple[Tensor, Tensor]:
    """With two classes, the leaves may score only one.

    That score is a probability if no weight is negative, and else a margin.
    """
    labels, bases = numbers_of(node, "classlabels_int64s"), _base_values(node)
    forest, transform = _older_forest(node, "class", len(labels)), node["post_transform"]
    scores = convert(forest.scores(x, "SUM") + table(bases), DType.float32)
    scored = set(node["class_ids"])
    if len(labels) != 2:
        return table(labels)[F.argmax(scores, 1)], transformed(scores, transform)
    if scored == {0, 1} and not bases.any():  # ONNX Runtime goes by the second score alone.
        return convert(scores[:, 1] > 0, DType.int64), transformed(scores, transform)
    if scored != {0} or len(bases) != 1:
        raise UnsupportedError("with two classes, it may have one base value, and one score")
    score, is_margin = scores[:, :1], bool(np.nanmin(forest.weights) < 0)
    chosen = table(labels)[convert(score[:, 0] > (0 if is_margin else 0.5), DType.int64)]
    return chosen, for_two_classes(score, transform, is_margin)
