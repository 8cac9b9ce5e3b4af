"""The deep transformer on MAX, with one subgraph for all layers."""

from __future__ import annotations

from typing import Any

import numpy as np

from benchmarks.first_result import model
from benchmarks.first_result.model import HEAD_SIZE, HEADS, TOKENS, WIDTH


def first_result(x: np.ndarray, weights: model.Weights) -> object:
    from max.driver import CPU
    from max.dtype import DType
    from max.engine import InferenceSession
    from max.graph import DeviceRef, Graph, TensorType, Weight, ops

    device = DeviceRef.CPU()
    hidden_type = TensorType(DType.float32, x.shape, device)

    def layer(x: Any) -> Any:
        w = {
            name: Weight(name, DType.float32, shape, device, _placeholder=True)
            for name, shape in model.SHAPES.items()
        }
        causal = np.triu(np.full((TOKENS, TOKENS), -1e30, np.float32), 1)
        h = ops.layer_norm(x, w["norm1.weight"], w["norm1.bias"], model.EPSILON)
        h = (h @ w["qkv.weight"] + w["qkv.bias"]).reshape([TOKENS, 3, HEADS, HEAD_SIZE])
        h = h.permute([1, 2, 0, 3])
        scores = h[0] @ h[1].transpose(1, 2) * HEAD_SIZE**-0.5
        h = ops.softmax(scores + ops.constant(causal, DType.float32, device)) @ h[2]
        x = x + h.transpose(0, 1).reshape([TOKENS, WIDTH]) @ w["out.weight"] + w["out.bias"]
        h = ops.layer_norm(x, w["norm2.weight"], w["norm2.bias"], model.EPSILON)
        h = ops.gelu(h @ w["up.weight"] + w["up.bias"], approximate="tanh")
        return x + h @ w["down.weight"] + w["down.bias"]

    with Graph("transformer", input_types=[hidden_type]) as graph:
        with graph.add_subgraph("layer", input_types=[hidden_type]) as body:
            body.output(layer(body.inputs[0]))
        (hidden,) = graph.inputs
        for index in range(model.LAYERS):
            (hidden,) = ops.call(body, hidden, prefix=f"{index}.")
        graph.output(hidden)
    session = InferenceSession(devices=[CPU()])  # MAX 26.7 aborts if given `num_threads`.
    return session.load(graph, weights_registry=model.by_name(weights)).execute(x)[0].to_numpy()


if __name__ == "__main__":
    model.time_first_result(first_result)
