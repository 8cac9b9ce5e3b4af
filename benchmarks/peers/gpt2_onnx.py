"""Writes GPT-2 as an ONNX graph in the form that suits ONNX Runtime.

The graph is built from its fused operators directly, so nothing hangs on an optimizer matching
an exporter's patterns. GroupQueryAttention updates a preallocated cache in place.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from benchmarks.peers import exports
from benchmarks.peers.onnx_graph import Graph
from examples.gpt2_model import Config, read_weights


def cache_names(config: Config) -> list[str]:
    """The graph has an input `past.NAME` and an output `present.NAME` for each of these."""
    return [f"h.{layer}.{part}" for layer in range(config.n_layer) for part in ("keys", "values")]


def cached_export(folder: Path) -> Path:
    """The ONNX file of a checkpoint."""
    recipe = Path(__file__).read_text()
    return exports.cached(folder, recipe, lambda path: onnx.save(_Exporter(folder).export(), path))


class _Exporter(Graph):
    def __init__(self, folder: Path) -> None:
        super().__init__(read_weights(folder))
        self.config = Config.read(folder)

    def export(self) -> Any:
        self._add_nodes()
        declare, names = helper.make_tensor_value_info, cache_names(self.config)
        cache_type = TensorProto.FLOAT, self.config.cache_shape
        inputs = [
            declare("tokens", TensorProto.INT64, [1, "count"]),
            declare("positions", TensorProto.INT64, [1, "count"]),
            declare("last_position", TensorProto.INT32, [1]),
            declare("length", TensorProto.INT32, []),
            *(declare(f"past.{name}", *cache_type) for name in names),
        ]
        outputs = [
            declare("logits", TensorProto.FLOAT, [1, self.config.vocab_size]),
            *(declare(f"present.{name}", *cache_type) for name in names),
        ]
        return self.model(inputs, outputs)

    def _add_nodes(self) -> None:
        residual = self.node("Gather", self.weight("wte.weight"), "tokens")
        update = self.node("Gather", self.weight("wpe.weight"), "positions")
        for layer in (f"h.{index}" for index in range(self.config.n_layer)):
            x, residual = self._add_and_norm(residual, update, f"{layer}.ln_1")
            x = self._attention(self._linear(x, f"{layer}.attn.c_attn"), layer)
            update = self._linear(x, f"{layer}.attn.c_proj")
            x, residual = self._add_and_norm(residual, update, f"{layer}.ln_2")
            x = self.node("FastGelu", self._linear(x, f"{layer}.mlp.c_fc"))
            update = self._linear(x, f"{layer}.mlp.c_proj")
        x, _ = self._add_and_norm(residual, update, "ln_f")
        last = self.node("Gather", x, self.constant(np.int64(-1)), axis=1)
        head = self.constant(np.asarray(self.weights["wte.weight"]).T)
        self.node("MatMul", last, head, outputs=["logits"])

    def _linear(self, x: str, name: str) -> str:
        product = self.node("MatMul", x, self.weight(f"{name}.weight"))
        return self.node("Add", product, self.weight(f"{name}.bias"))

    def _add_and_norm(self, residual: str, update: str, name: str) -> tuple[str, str]:
        """The normalized sum, and the sum itself."""
        normalized, total = f"{name}.output", f"{name}.sum"
        self.node(
            "SkipLayerNormalization",
            update,
            residual,
            self.weight(f"{name}.weight"),
            self.weight(f"{name}.bias"),
            outputs=[normalized, "", "", total],
            epsilon=self.config.layer_norm_epsilon,
        )
        return normalized, total

    def _attention(self, packed_qkv: str, layer: str) -> str:
        past = f"past.{layer}.keys", f"past.{layer}.values"
        return self.node(
            "GroupQueryAttention",
            *(packed_qkv, "", "", *past, "last_position", "length"),
            outputs=[f"{layer}.mixed", f"present.{layer}.keys", f"present.{layer}.values"],
            num_heads=self.config.n_head,
            kv_num_heads=self.config.n_head,
        )
