"""The built-in converters: each writes one op of ONNX with the functions of `F`.

An op that ONNX defines by a function body is here only if we have a quicker or an exacter form, or
if one of its older versions has no body.
"""

from stagec.onnx.importer.converters import (
    activations,
    attention,
    control,
    convolution,
    creation,
    elementwise,
    indexing,
    layout,
    linear,
    norms,
    pooling,
    quantization,
    recurrent,
    reductions,
    resize,
    sampling,
    sequences,
    spectra,
)

_MODULES = (
    activations, attention, control, convolution, creation, elementwise, indexing, layout, linear,
    norms, pooling, quantization, recurrent, reductions, resize, sampling, sequences, spectra,
)  # fmt: skip

BUILT_IN = {name: entry for module in _MODULES for name, entry in module.converts.entries.items()}
