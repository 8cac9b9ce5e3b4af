"""Edits GPT-2 as a graph: taps its hidden states, swaps its activation, and splits it in two."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

sys.path.append(str(Path(__file__).parents[1]))  # Finds `examples` from any folder.

from examples import gpt2_model, script
from examples.decoding import check_length
from examples.hub import model_folder
from stagec import DType, Tensor, TensorType
from stagec import functional as F
from stagec.graph import ModelGraph, Node, OpCode, Pattern, TensorSpec, ValueCut, trace


class NoCache:
    """Holds the keys and values of one run only, which leaves the graph without buffers."""

    def store(self, keys: Tensor, values: Tensor, start: Tensor) -> None:
        self.keys, self.values = keys, values


def attend(queries: Tensor, cache: Any, start: Tensor) -> Tensor:
    return F.attention(queries, cache.keys, cache.values, causal=True)


def traced(config: gpt2_model.Config, weights: Mapping[str, object], count: int) -> ModelGraph:
    """The graph from `count` tokens to the logits of the next one."""
    model = gpt2_model.GPT2(config, attend)

    def gpt2(tokens: Tensor) -> dict[str, Tensor]:
        return {"logits": model(tokens, 0, [NoCache() for _ in model.h])}

    return trace(gpt2, TensorType(DType.int64, [count]), weights=weights)


def layers_of(graph: ModelGraph) -> list[Node]:
    return [node for node in graph.nodes() if node.op_code is OpCode.Call]


def tap_hidden_states(graph: ModelGraph) -> None:
    for number, layer in enumerate(layers_of(graph)):
        graph.add_output(layer.output(), f"hidden.{number}")


def swap_activation(graph: ModelGraph) -> None:
    """One edit of the shared body changes every layer."""
    body = layers_of(graph)[0].body
    for _, _, gelu in body.find_pattern(Pattern.chain(OpCode.MatMul, OpCode.Add, OpCode.Gelu)):
        assert gelu is not None
        body.replace([gelu.output()], lambda x: x * F.sigmoid(1.702 * x), [gelu.input()])


def cheapest_cut(graph: ModelGraph) -> ValueCut:
    """Each stage gets at least a third of the layers."""
    layers = layers_of(graph)
    third = max(len(layers) // 3, 1)
    return graph.min_value_cut(before=layers[:third], after=layers[-third:])


def split(graph: ModelGraph, cut: ValueCut) -> tuple[ModelGraph, ModelGraph]:
    """Two models. The outputs of the first are the inputs of the second."""
    first, second = graph.copy(), graph.copy()
    for name in graph.output_names():
        first.remove_output(name)
    for value in cut.values:
        name = f"cut.{value.name}"
        first.add_output(first.value(value.name), name)
        received = second.add_input(TensorSpec(name, value.dtype, value.dims))
        second.replace_all_uses_with(second.value(value.name), received.output())
    second.optimize([])  # Drops what nothing reads any more.
    for name in graph.input_names():
        second.remove_input(name)
    return first, second


def run(graph: ModelGraph, *inputs: object) -> list[np.ndarray]:
    graph.finalize()
    return [output.to_numpy() for output in graph.run(inputs)]


def main() -> None:
    parser = script.option_parser(__doc__, model="openai-community/gpt2")
    parser.add_argument("prompt", nargs="?", default="The Eiffel Tower is in the city of")
    options = parser.parse_args()
    folder = model_folder(options.model)
    config, tokenizer = gpt2_model.Config.read(folder), script.read_tokenizer(folder)
    tokens = np.array(tokenizer.encode(script.valid_text(options.prompt)).ids, np.int64)
    check_length(config, len(tokens))
    graph = traced(config, gpt2_model.read_weights(folder), len(tokens))
    graph.to(options.device)

    def report(label: str, logits: np.ndarray) -> None:
        word, change = tokenizer.decode([int(logits.argmax())]), np.abs(logits - expected).max()
        print(f"{label}: next comes {word!r}; the logits differ by {change:.4f}")

    tapped = graph.copy()
    tap_hidden_states(tapped)
    expected, *states = run(tapped, tokens)
    report("As trained", expected)
    print("Norms of the last hidden state:", *(f"{np.linalg.norm(x[-1]):.0f}" for x in states))

    swapped = graph.copy()
    swap_activation(swapped)
    report("With a sigmoid GELU", *run(swapped, tokens))

    cut = cheapest_cut(graph)
    first, second = split(graph, cut)
    logits = run(second, *run(first, tokens))
    report(f"Split after layer {len(layers_of(first))}, where {cut.bytes} bytes cross", *logits)


if __name__ == "__main__":
    script.run_script(main)
