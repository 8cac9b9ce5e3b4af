import numpy as np
import onnx

import stagec.onnx
from stagec import functional as F

text = """<ir_version: 10, opset_import: ["": 18]>
flatten (float[batch, length, 4] x) => (float[batch, n] y) <int64[1] rest = {-1}> {
    first = Shape<end = 1>(x)
    shape = Concat<axis = 0>(first, rest)
    y = Reshape(x, shape)
}"""
onnx.save(onnx.parser.parse_model(text), "model.onnx")

graph = stagec.onnx.load("model.onnx")
assert str(graph.output_values()[0].type) == "float32[batch, 4*length]"
graph.finalize()
assert graph.run({"x": np.ones((2, 3, 4), np.float32)})[0].shape == (2, 12)

@stagec.onnx.register_converter("QuickGelu", domain="com.microsoft")
def quick_gelu(node, x):
    return x * F.sigmoid(node.get("alpha", 1.702) * x)


stagec.onnx.unregister_converter("QuickGelu", domain="com.microsoft")
