"""The converter of `TfIdfVectorizer`, for tokens that are integers."""

from __future__ import annotations

import numpy as np

from stagec import functional as F
from stagec.errors import UnsupportedError
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import one_of
from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit
from stagec.ir import dims, ops
from stagec.ir.dtypes import Array, DType
from stagec.onnx.importer.converters.common import converts
from stagec.onnx.importer.converters.tables import looked_up, table
from stagec.onnx.importer.node import OnnxNode


def _find(grams: Array, columns: list[Tensor], token_count: int) -> Tensor:
    """The row of `grams` that the `columns` spell at each place, or -1.

    Tokens are numbers below `token_count`, or -1. Each prefix is numbered by the one before it.
    """
    known, found = np.zeros(len(grams), np.int64), F.zeros((), dtype=DType.int64)
    for wanted, tokens in zip(grams.T, columns, strict=True):
        keys, known = np.unique(known * token_count + wanted, return_inverse=True)
        found = looked_up(keys, F.where(tokens < 0, -1, found * token_count + tokens))
    return F.where(found < 0, -1, table(np.unique(known, return_index=True)[1])[found])


@converts("TfIdfVectorizer")
def tf_idf(node: OnnxNode, x: Tensor) -> Tensor:
    if node["pool_int64s"] is None:
        raise UnsupportedError("its pool has strings, and only integers are supported")
    mode = one_of(node["mode"], ("TF", "IDF", "TFIDF"), "mode")
    vocabulary, pool = np.unique(node["pool_int64s"], return_inverse=True)
    targets = np.array(node["ngram_indexes"])
    tokens = looked_up(vocabulary, convert(x if x.ndim == 2 else views.flattened(x)[None], F.int64))
    (batch, length), width = tokens.shape, int(targets.max()) + 1
    weights = np.array((mode != "TF" and node["weights"]) or [1] * len(targets), np.float32)
    adding = ops.Scatter(0, "replace" if mode == "IDF" else "add")
    y, first = F.zeros((batch, width + 1), dtype=DType.float32), 0  # Misses go to a last column.
    for n, part in enumerate(np.split(pool, node["ngram_counts"])[1:], start=1):
        grams = part.reshape(-1, n)
        own, first = slice(first, first + len(grams)), first + len(grams)
        if not grams.size or not node["min_gram_length"] <= n <= node["max_gram_length"]:
            continue
        gaps = views.positions(node["max_skip_count"] + 1 if n > 1 else 1, 1)
        places = [views.positions(length) + (gaps + 1) * i for i in range(n)]
        columns = [tokens[:, F.clip(at, 0, dims.subtract(length, 1))] for at in places]
        found = _find(grams, columns, len(vocabulary))
        slots = F.where((found >= 0) & (places[-1] < length), table(targets[own])[found], width)
        y = emit(adding, y, table(weights[own])[found], views.positions(batch, 2), slots)
    return y[:, :width] if x.ndim == 2 else y[0, :width]
