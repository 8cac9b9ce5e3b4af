"""Writes GPT-2 as an ONNX graph in the form that suits ONNX Runtime.

The graph is built from its fused operators directly, so nothing hangs on an optimizer matching
an exporter's patterns. GroupQueryAttention updates a preallocated cache in place.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.peers import exports
from examples.gpt2_model import Config, read_weights

_MICROSOFT = "com.microsoft"
_FUSED_OPERATORS = ("FastGelu", "GroupQueryAttention", "SkipLayerNormalization")


def cache_names(config: Config) -> list[str]:
    """The graph has an input `past.NAME` and an output `present.NAME` for each of these."""
    return [f"h.{layer}.{part}" for layer in range(config.n_layer) for part in ("keys", "values")]


def cached_export(folder: Path) -> Path:
    """The ONNX file of a checkpoint."""
    recipe = Path(__file__).read_text()
    return exports.cached(folder, recipe, lambda path: onnx.save(_Exporter(folder).model(), path))


class _Exporter:
    """Collects the nodes and initializers of the graph."""

    def __init__(self, folder: Path) -> None:
        self.config, self.weights = Config.read(folder), read_weights(folder)
        self.nodes: list[Any] = []
        self.initializers: list[Any] = []

    def model(self) -> Any:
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
        graph = helper.make_graph(self.nodes, "gpt2", inputs, outputs, self.initializers)
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid(_MICROSOFT, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def _add_nodes(self) -> None:
        residual = self._node("Gather", self._weight("wte.weight"), "tokens")
        update = self._node("Gather", self._weight("wpe.weight"), "positions")
        for layer in (f"h.{index}" for index in range(self.config.n_layer)):
            x, residual = self._add_and_norm(residual, update, f"{layer}.ln_1")
            x = self._attention(self._linear(x, f"{layer}.attn.c_attn"), layer)
            update = self._linear(x, f"{layer}.attn.c_proj")
            x, residual = self._add_and_norm(residual, update, f"{layer}.ln_2")
            x = self._node("FastGelu", self._linear(x, f"{layer}.mlp.c_fc"))
            update = self._linear(x, f"{layer}.mlp.c_proj")
        x, _ = self._add_and_norm(residual, update, "ln_f")
        last = self._node("Gather", x, self._constant("minus_one", np.int64(-1)), axis=1)
        head = self._constant("head", np.asarray(self.weights["wte.weight"]).T)
        self._node("MatMul", last, head, outputs=["logits"])

    def _linear(self, x: str, name: str) -> str:
        product = self._node("MatMul", x, self._weight(f"{name}.weight"))
        return self._node("Add", product, self._weight(f"{name}.bias"))

    def _add_and_norm(self, residual: str, update: str, name: str) -> tuple[str, str]:
        """The normalized sum, and the sum itself."""
        normalized, total = f"{name}.output", f"{name}.sum"
        self._node(
            "SkipLayerNormalization",
            update,
            residual,
            self._weight(f"{name}.weight"),
            self._weight(f"{name}.bias"),
            outputs=[normalized, "", "", total],
            epsilon=self.config.layer_norm_epsilon,
        )
        return normalized, total

    def _attention(self, packed_qkv: str, layer: str) -> str:
        past = f"past.{layer}.keys", f"past.{layer}.values"
        return self._node(
            "GroupQueryAttention",
            *(packed_qkv, "", "", *past, "last_position", "length"),
            outputs=[f"{layer}.mixed", f"present.{layer}.keys", f"present.{layer}.values"],
            num_heads=self.config.n_head,
            kv_num_heads=self.config.n_head,
        )

    def _node(
        self, operator: str, *inputs: str, outputs: list[str] | None = None, **attributes: Any
    ) -> str:
        """Adds a node, and gives the name of its first output."""
        outputs = outputs or [f"{operator}.{len(self.nodes)}"]
        domain = _MICROSOFT if operator in _FUSED_OPERATORS else ""
        self.nodes.append(helper.make_node(operator, inputs, outputs, domain=domain, **attributes))
        return outputs[0]

    def _weight(self, name: str) -> str:
        return self._constant(name, self.weights[name])

    def _constant(self, name: str, data: object) -> str:
        self.initializers.append(numpy_helper.from_array(np.asarray(data), name))
        return name
