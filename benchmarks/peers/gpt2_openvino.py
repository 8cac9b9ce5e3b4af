"""GPT-2 as a stateful OpenVINO model, the form in which OpenVINO runs language models.

Its CPU plugin fuses each cache with the attention that reads it, and then appends in place.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers import runtimes
from examples.gpt2_model import Config, read_weights


def model(folder: Path) -> Any:
    """From new tokens, their positions, a mask to add to the scores and the beams, to logits."""
    config, weights = Config.read(folder), read_weights(folder)
    openvino = runtimes.openvino()
    ops, heads, head_size = openvino.opset13, config.n_head, config.cache_shape[-1]
    tokens, positions = (ops.parameter([1, -1], np.int64) for _ in range(2))
    mask, beams = ops.parameter([1, 1, -1, -1], np.float32), ops.parameter([-1], np.int32)
    assignments = []

    def weight(name: str) -> Any:
        return ops.constant(np.array(weights[name]))

    def linear(x: Any, name: str) -> Any:
        transposed = ops.constant(np.asarray(weights[f"{name}.weight"]).T.copy())
        return ops.matmul(x, transposed, False, True) + weight(f"{name}.bias")

    def norm(x: Any, name: str) -> Any:
        x = ops.mvn(x, np.array([2]), True, config.layer_norm_epsilon, "inside_sqrt")
        return x * weight(f"{name}.weight") + weight(f"{name}.bias")

    def append_to_cache(new: Any, name: str) -> Any:
        info = openvino.op.util.VariableInfo()
        info.data_shape = openvino.PartialShape([-1, heads, -1, head_size])
        info.data_type, info.variable_id = openvino.Type.f32, name
        variable = openvino.op.util.Variable(info)
        past = ops.read_value(
            ops.constant(np.zeros((1, heads, 0, head_size), np.float32)), variable
        )
        present = ops.concat([ops.gather(past, beams, 0), new], 2)
        assignments.append(ops.assign(present, variable))
        return present

    embedding, swap = weight("wte.weight"), np.array([0, 2, 1, 3])
    x = ops.gather(embedding, tokens, 0) + ops.gather(weight("wpe.weight"), positions, 0)
    for layer in (f"h.{index}" for index in range(config.n_layer)):
        packed = linear(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn")
        queries, keys, values = (
            ops.transpose(ops.reshape(part, [0, 0, heads, head_size], True), swap)
            for part in ops.split(packed, 2, 3).outputs()
        )
        keys, values = append_to_cache(keys, f"{layer}.k"), append_to_cache(values, f"{layer}.v")
        h = ops.transpose(ops.scaled_dot_product_attention(queries, keys, values, mask), swap)
        x = x + linear(ops.reshape(h, [0, 0, config.n_embd], True), f"{layer}.attn.c_proj")
        h = ops.gelu(linear(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc"), "tanh")
        x = x + linear(h, f"{layer}.mlp.c_proj")
    logits = ops.matmul(norm(ops.gather(x, [-1], 1), "ln_f"), embedding, False, True)
    return openvino.Model([ops.result(logits)], assignments, [tokens, positions, mask, beams])
