"""The built-in converters, in a file for each family of ops.

A converter writes one op of ONNX with the functions of `F`. To add one, put it in the file of its
family, and add cases to `tests/onnx/op_cases.py`::

    @converts("Trilu")
    def trilu(node: OnnxNode, x: Tensor, k: Tensor | None = None) -> Tensor: ...

It serves every opset from 7 on that has the op, so it reads `node.opset` where they differ. An op
that is just one function of `F` is a row of a table in `elementwise`. A new file has to be listed
below. `common` holds the decorator, and broadcasting. `integer_products` and `dequantized` hold the
products of quantized tensors, the folder `microsoft` ONNX Runtime's own ops, and `classical` those
of `ai.onnx.ml`.

An op that ONNX defines by a function body needs no converter. It has one only if ours is quicker or
more exact, or if one of its older versions has no body.
"""

from stagec.onnx.importer.converters import (
    attention,
    classical,
    control,
    convolution,
    creation,
    determinants,
    elementwise,
    indexing,
    layout,
    loops,
    matmul,
    mel,
    ngrams,
    norms,
    optimizers,
    quantization,
    random,
    recurrent,
    reductions,
    regions,
    resampling,
    selection,
    sequences,
    signal,
    suppression,
)
from stagec.onnx.importer.converters.common import converters_in

BUILT_IN = converters_in(
    attention, control, convolution, creation, determinants, elementwise, indexing, layout, loops,
    matmul, mel, ngrams, norms, quantization, random, recurrent, reductions, resampling, regions,
    selection, sequences, signal, suppression,
)  # fmt: skip
#: The converters of ONNX's other domains.
OTHER_DOMAINS = {
    "ai.onnx.ml": classical.CONVERTERS,
    "ai.onnx.preview.training": converters_in(optimizers),
}
