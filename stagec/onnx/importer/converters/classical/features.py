"""Converters of the ops that prepare the features of a classical model."""

from __future__ import annotations

import numpy as np

from stagec import functional as F
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import one_of
from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.ir import dims
from stagec.ir.dtypes import DType
from stagec.onnx.importer.converters.classical.common import as_rows, numbers_of
from stagec.onnx.importer.converters.common import converts
from stagec.onnx.importer.converters.tables import looked_up, table
from stagec.onnx.importer.node import OnnxNode


@converts("ArrayFeatureExtractor")
def extract(node: OnnxNode, x: Tensor, indices: Tensor) -> Tensor:
    return F.take(as_rows(x), convert(views.flattened(indices), DType.uint64), axis=-1)


@converts("Binarizer")
def binarize(node: OnnxNode, x: Tensor) -> Tensor:
    return convert(x > node["threshold"], x.dtype)


@converts("Scaler")
def scale(node: OnnxNode, x: Tensor) -> Tensor:
    offset, factor = (table(numbers_of(node, name)) for name in ("offset", "scale"))
    wide = x if x.dtype is DType.float64 else convert(x, DType.float32)
    return convert((wide - offset) * factor, DType.float32)


@converts("Normalizer")
def normalize(node: OnnxNode, x: Tensor) -> Tensor:
    """As in ONNX Runtime, `MAX` divides by the greatest element, and not the greatest magnitude."""
    x, norm = convert(x, DType.float32), one_of(node["norm"], ("MAX", "L1", "L2"), "norm")
    if norm == "L2":
        divisor = F.sqrt(F.sum(x * x, -1, keepdims=True))
    else:
        divisor = F.max(x, -1, keepdims=True) if norm == "MAX" else F.sum(abs(x), -1, keepdims=True)
    return x / F.where(divisor == 0, 1, divisor)


@converts("Imputer")
def impute(node: OnnxNode, x: Tensor) -> Tensor:
    kind = "float" if x.dtype.is_float else "int64"
    missing, fills = node[f"replaced_value_{kind}"], numbers_of(node, f"imputed_value_{kind}s")
    is_missing = F.isnan(x) if np.isnan(missing) else x == missing
    return F.where(is_missing, convert(table(fills), x.dtype), x)


@converts("FeatureVectorizer")
def vectorize(node: OnnxNode, *inputs: Tensor) -> Tensor:
    """Each input is cut, or filled up with zeros, to its width."""
    parts = []
    for x, width in zip(map(as_rows, inputs), node["inputdimensions"], strict=True):
        rows = F.reshape(convert(x, DType.float32), (x.shape[0], dims.product(x.shape[1:])))
        parts.append(F.pad(rows, {1: (0, width)})[:, :width])
    return F.concat(parts, axis=1)


@converts("OneHotEncoder")
def one_hot(node: OnnxNode, x: Tensor) -> Tensor:
    """Without `zeros`, an unknown category fails the run, as an index that is out of range."""
    categories = numbers_of(node, "cats_int64s")
    matches = convert(x, DType.int64)[..., None] == table(categories)
    if not node["zeros"]:
        unknown = convert(~F.any(matches, -1, keepdims=True), DType.uint8)
        matches = matches & F.ones((1,), dtype=DType.bool)[unknown]
    return convert(matches, DType.float32)


@converts("LabelEncoder")
def encode_labels(node: OnnxNode, x: Tensor) -> Tensor:
    keys = numbers_of(node, "keys_int64s", "keys_floats", "keys_tensor")
    values = numbers_of(node, "values_int64s", "values_floats", "values_tensor")
    usual = node["default_float" if values.dtype.kind == "f" else "default_int64"]
    default = numbers_of(node, "default_tensor", default=usual).astype(values.dtype)
    distinct, firsts = np.unique(keys, return_index=True)
    places = looked_up(distinct, x)
    if np.isnan(distinct[-1]):
        places = F.where(F.isnan(x), len(distinct) - 1, places)
    return table(np.concatenate([values[firsts], default]))[places]
