"""Converters of linear models."""

from __future__ import annotations

import numpy as np

from stagec import functional as F
from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.ir.dtypes import DType
from stagec.onnx.importer.converters.classical.common import (
    as_rows,
    for_two_classes,
    numbers_of,
    regressed,
)
from stagec.onnx.importer.converters.common import converts
from stagec.onnx.importer.converters.tables import table
from stagec.onnx.importer.node import OnnxNode


def _scores(node: OnnxNode, x: Tensor, count: int) -> Tensor:
    weights = table(numbers_of(node, "coefficients").reshape(count, -1))
    biases = table(numbers_of(node, "intercepts", default=np.float32(0)))
    return convert(as_rows(x), DType.float32) @ weights.T + biases


@converts("LinearRegressor")
def linear_regressor(node: OnnxNode, x: Tensor) -> Tensor:
    return regressed(_scores(node, x, node["targets"]), node["post_transform"])


@converts("LinearClassifier")
def linear_classifier(node: OnnxNode, x: Tensor) -> tuple[Tensor, Tensor]:
    """A single score decides between two classes by its sign."""
    labels, transform = numbers_of(node, "classlabels_ints"), node["post_transform"]
    scores = _scores(node, x, len(node["intercepts"] or labels))
    if scores.shape[1] != 1 or len(labels) != 2:
        return table(labels)[F.argmax(scores, 1)], regressed(scores, transform)
    chosen = table(labels)[convert(scores[:, 0] > 0, DType.int64)]
    return chosen, for_two_classes(scores, transform, is_margin=False)
