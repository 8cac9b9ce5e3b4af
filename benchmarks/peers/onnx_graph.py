"""Builds an ONNX graph node by node, from a checkpoint's weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

_MICROSOFT = "com.microsoft"
_FUSED_OPERATORS = (
    "Attention",
    "BiasGelu",
    "EmbedLayerNormalization",
    "FastGelu",
    "GroupQueryAttention",
    "SkipLayerNormalization",
)


class Graph:
    """Collects nodes and initializers. Values are known by their names."""

    def __init__(self, weights: Mapping[str, Any]) -> None:
        self.weights = weights
        self._nodes: list[Any] = []
        self._initializers: list[Any] = []

    def node(
        self, operator: str, *inputs: str, outputs: list[str] | None = None, **attributes: Any
    ) -> str:
        """Adds a node, and gives its first output."""
        outputs = outputs or [f"{operator}.{len(self._nodes)}"]
        domain = _MICROSOFT if operator in _FUSED_OPERATORS else ""
        self._nodes.append(helper.make_node(operator, inputs, outputs, domain=domain, **attributes))
        return outputs[0]

    def weight(self, name: str) -> str:
        return self.constant(self.weights[name])

    def constant(self, data: object) -> str:
        name = f"constant.{len(self._initializers)}"
        self._initializers.append(numpy_helper.from_array(np.asarray(data), name))
        return name

    def model(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
        graph = helper.make_graph(self._nodes, "model", inputs, outputs, self._initializers)
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid(_MICROSOFT, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)
