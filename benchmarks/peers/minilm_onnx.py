"""MiniLM as an ONNX graph of ONNX Runtime's fused operators.

Its transformer optimizer aims for this graph, but does not recognize the attention of an export.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from benchmarks.peers.onnx_graph import Graph
from examples.minilm_model import Config, read_weights


def model(folder: Path) -> Any:
    """From tokens and their mask, with the padding last, to a unit vector for each row."""
    config, graph = Config.read(folder), Graph(read_weights(folder))
    node, weight, epsilon = graph.node, graph.weight, config.layer_norm_eps

    def project(x: str, name: str) -> tuple[str, str]:
        """The product, and the bias that the next operator adds."""
        transposed = graph.constant(np.asarray(graph.weights[f"{name}.weight"]).T)
        return node("MatMul", x, transposed), weight(f"{name}.bias")

    def norm_weights(name: str) -> list[str]:
        return [weight(f"{name}.LayerNorm.{part}") for part in ("weight", "bias")]

    def output(x: str, residual: str, name: str) -> str:
        product, bias = project(x, f"{name}.dense")
        operands = product, residual, *norm_weights(name), bias
        return node("SkipLayerNormalization", *operands, epsilon=epsilon)

    def packed(name: str, part: str) -> str:
        parts = [graph.weights[f"{name}.{role}.{part}"] for role in ("query", "key", "value")]
        return graph.constant(np.concatenate(parts).T)

    tokens, mask = (node("Cast", name, to=TensorProto.INT32) for name in ("tokens", "mask"))
    token_types = node("Sub", tokens, tokens)
    tables = [
        weight(f"embeddings.{x}_embeddings.weight") for x in ("word", "position", "token_type")
    ]
    operands = tokens, token_types, *tables, *norm_weights("embeddings"), mask
    x = node("EmbedLayerNormalization", *operands, outputs=["embedded", "lengths"], epsilon=epsilon)
    for layer in (f"layer.{index}" for index in range(config.num_hidden_layers)):
        qkv = [packed(f"{layer}.attention.self", part) for part in ("weight", "bias")]
        h = node("Attention", x, *qkv, "lengths", num_heads=config.num_attention_heads)
        x = output(h, x, f"{layer}.attention.output")
        h = node("BiasGelu", *project(x, f"{layer}.intermediate.dense"))
        x = output(h, x, f"{layer}.output")
    second_axis = graph.constant([1])
    shares = node("Unsqueeze", node("Cast", mask, to=TensorProto.FLOAT), second_axis)
    node("LpNormalization", node("Squeeze", node("MatMul", shares, x), second_axis), outputs=["y"])

    declare = helper.make_tensor_value_info
    inputs = [declare(name, TensorProto.INT64, ["batch", "length"]) for name in ("tokens", "mask")]
    return graph.model(inputs, [declare("y", TensorProto.FLOAT, ["batch", config.hidden_size])])
