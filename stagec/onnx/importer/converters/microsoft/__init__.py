"""Converters of the ops that ONNX Runtime's optimizers, quantizers and model builders write.

ONNX has no schemas for these ops, so a converter's own signature defines its op: see `signatures`.
All but a few are in the domain `com.microsoft`.
"""

from stagec.onnx.importer.converters.common import converters_in
from stagec.onnx.importer.converters.microsoft import (
    attention,
    blockwise,
    fused,
    grouped_attention,
    norms,
    older,
    quantized,
    recurrent,
    rotary,
)

#: The domain, and its only version.
OPSET = "com.microsoft", 1
CONVERTERS = (
    converters_in(attention, blockwise, fused, grouped_attention, norms, older, recurrent, rotary)
    | quantized.CONVERTERS
)
#: ONNX Runtime puts these in the standard domain, though ONNX does not know them.
IN_STANDARD_DOMAIN = {"SimplifiedLayerNormalization": norms.simplified_layer_norm} | older.DROPPED
