"""What the converters of classical models share: their attributes, and the forms of scores."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from onnx import AttributeProto, numpy_helper

from stagec import functional as F
from stagec.errors import UnsupportedError
from stagec.frontend.functions.arguments import one_of
from stagec.frontend.tensor import Tensor
from stagec.ir.dtypes import Array
from stagec.onnx.importer.node import OnnxNode
from stagec.onnx.importer.schemas import dtype_of

#: In the order in which `TreeEnsemble` numbers them.
TRANSFORMS = "NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"
#: `SOFTMAX_ZERO` takes a score up to this for zero.
_NEARLY_ZERO = 1e-7
#: The constant in Winitzki's formula for the inverse of `erf`, which ONNX Runtime uses.
_WINITZKI = 0.147


def numbers_of(node: OnnxNode, *names: str, default: Any = None) -> Array:
    """The first of these attributes that the node has, as a flat array."""
    for attribute in node.proto.attribute:
        if attribute.name in names and (numbers := _array_in(attribute)).size:
            return numbers.ravel()
    if default is None:
        raise UnsupportedError(f"it needs numbers in {' or '.join(names)}; stagec has no strings")
    return np.ravel(default)


def _array_in(attribute: AttributeProto) -> Array:
    if attribute.ref_attr_name:
        raise UnsupportedError(f"its {attribute.name} refers to an attribute of a function")
    if attribute.type == AttributeProto.TENSOR:
        dtype_of(attribute.t.data_type)
        if attribute.t.external_data:
            raise UnsupportedError(f"its {attribute.name} lies in external data")
        return np.asarray(numpy_helper.to_array(attribute.t))
    if attribute.type == AttributeProto.FLOATS:
        return np.array(attribute.floats, np.float32)
    return np.array(attribute.ints, np.int64)


def as_rows(x: Tensor) -> Tensor:
    return x[None] if x.ndim == 1 else x


def transformed(scores: Tensor, transform: str) -> Tensor:
    """The `post_transform` of each row of scores."""
    match one_of(transform, TRANSFORMS, "post_transform"):
        case "SOFTMAX":
            return F.softmax(scores, -1)
        case "LOGISTIC":
            return F.sigmoid(scores)
        case "SOFTMAX_ZERO":
            powers = F.exp(scores - F.max(scores, -1, keepdims=True))
            powers = F.where(abs(scores) <= _NEARLY_ZERO, 0, powers)
            return powers / F.sum(powers, -1, keepdims=True)
        case "PROBIT":
            x = 2 * scores - 1
            logarithm = F.log((1 - x) * (1 + x))
            half = 2 / (math.pi * _WINITZKI) + logarithm / 2
            return F.copysign(F.sqrt(2 * (F.sqrt(half * half - logarithm / _WINITZKI) - half)), x)
    return scores


def regressed(scores: Tensor, transform: str) -> Tensor:
    """As in ONNX Runtime, `PROBIT` is the only transform that changes a single score."""
    is_kept = scores.shape[-1] == 1 and transform != "PROBIT"
    return scores if is_kept else transformed(scores, transform)


def for_two_classes(score: Tensor, transform: str, is_margin: bool) -> Tensor:
    """The scores of both classes, from that of the second. ONNX Runtime ignores a softmax here."""
    if transform == "PROBIT":
        raise UnsupportedError("PROBIT is not supported for one score of two classes")
    is_logistic = transform == "LOGISTIC"
    pair = F.concat([-score if is_margin or is_logistic else 1 - score, score], axis=1)
    return F.sigmoid(pair) if is_logistic else pair
