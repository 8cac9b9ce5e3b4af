"""The built-in converters: each writes one op of ONNX with the functions of `F`.

An op that ONNX defines by a function body is here only if we have a quicker or an exacter form, or
if one of its older versions has no body.
"""

from stagec.onnx.importer.converters import (
    control,
    convolution,
    creation,
    elementwise,
    indexing,
    layout,
    matmul,
    norms,
    quantization,
    recurrent,
    reductions,
    resampling,
    sequences,
    signal,
)

_MODULES = (
    control, convolution, creation, elementwise, indexing, layout, matmul, norms, quantization,
    recurrent, reductions, resampling, sequences, signal,
)  # fmt: skip

BUILT_IN = {name: entry for module in _MODULES for name, entry in module.converts.entries.items()}
