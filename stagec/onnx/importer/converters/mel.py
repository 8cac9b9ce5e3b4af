"""The converter of `MelWeightMatrix`."""

from __future__ import annotations

from stagec import functional as F
from stagec.frontend.functions import views
from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.ir.dtypes import DType
from stagec.onnx.importer.converters.common import converts
from stagec.onnx.importer.node import OnnxNode
from stagec.onnx.importer.schemas import dtype_of

#: A frequency `f` has the pitch `_MELS * log10(1 + f / _KNEE)`.
_MELS, _KNEE = 2595, 700


@converts("MelWeightMatrix")
def mel_weights(node: OnnxNode, bands: Tensor, length: Tensor, *numbers: Tensor) -> Tensor:
    """Each band is a triangle, whose corners are rounded down to bins of the spectrum."""
    count, size = node.size(bands, "num_mel_bins"), node.size(length, "dft_length")
    rate, *edges = (convert(F.reshape(x, ()), DType.float64) for x in numbers)
    low, high = (_MELS * F.log10(1 + edge / _KNEE) for edge in edges)
    pitches = low + convert(views.positions(count + 2), F.float64) * ((high - low) / (count + 2))
    corners = F.floor(_KNEE * (10 ** (pitches / _MELS) - 1) * (size + 1) / rate)
    first, peak, last = (views.narrowed(corners, 0, i, count) for i in range(3))
    bins = convert(views.positions(size // 2 + 1, 1), DType.float64)
    slopes = F.where(bins < peak, (bins - first) / (peak - first), (last - bins) / (last - peak))
    weights = F.where(bins == peak, 1, F.where((bins > first) & (bins < last), slopes, 0))
    return convert(weights, dtype_of(node["output_datatype"]))
