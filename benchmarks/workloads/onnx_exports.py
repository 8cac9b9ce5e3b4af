"""Models of `transformers`, as each of PyTorch's two exporters writes them with dynamic sizes."""

from __future__ import annotations

import contextlib
import inspect
import io
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.peers import exports, runtimes
from benchmarks.workloads.padding import padding_mask
from examples.hub import model_folder

EXPORTERS = ("torchscript", "dynamo")

Feeds = dict[str, np.ndarray]


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def images(config: Any, batch: int, length: int) -> Feeds:
    size = getattr(config, "image_size", 224)
    return {"pixel_values": _normal(batch, 3, size, size)}


def spectrograms(config: Any, batch: int, length: int) -> Feeds:
    return {"input_features": _normal(batch, config.num_mel_bins, 2 * config.max_source_positions)}


def sentences(config: Any, batch: int, length: int) -> Feeds:
    tokens = np.random.default_rng(0).integers(0, config.vocab_size, (batch, length))
    return {"input_ids": tokens, "attention_mask": padding_mask(batch, length)}


def continuation(config: Any, batch: int, length: int, past: int = 5) -> Feeds:
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    shape = batch, heads, past, config.hidden_size // config.num_attention_heads
    caches = _normal(2 * config.num_hidden_layers, *shape)
    return {
        "input_ids": sentences(config, batch, length)["input_ids"],
        "attention_mask": np.ones((batch, past + length), np.int64),
        **dict(zip(_cache_names(config, "past_key_values"), caches, strict=True)),
    }


def _cache_names(config: Any, prefix: str) -> list[str]:
    layers = range(config.num_hidden_layers)
    return [f"{prefix}.{layer}.{part}" for layer in layers for part in ("key", "value")]


def first_output(model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {"output": model(**inputs)[0]}


def _encode(model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    return first_output(model.encoder, inputs)


def _decode(model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    import transformers

    tokens, mask, *past = inputs.values()
    cache = transformers.DynamicCache(config=model.config)
    for number, layer in enumerate(cache.layers):
        layer.lazy_initialization(past[2 * number], past[2 * number + 1])
        layer.keys, layer.values = past[2 * number : 2 * number + 2]
    logits = model(input_ids=tokens, attention_mask=mask, past_key_values=cache).logits
    present = (part for layer in cache.layers for part in (layer.keys, layer.values))
    return {"logits": logits} | dict(
        zip(_cache_names(model.config, "present"), present, strict=True)
    )


class Family(NamedTuple):
    """A checkpoint, its class, its inputs for a batch and a length, and how to call it."""

    checkpoint: str
    architecture: str
    feeds: Callable[..., Feeds]
    call: Callable[[Any, Mapping[str, Any]], dict[str, Any]] = first_output


FAMILIES = {
    "ResNet-50": Family("microsoft/resnet-50", "ResNetForImageClassification", images),
    "BERT": Family("google-bert/bert-base-uncased", "BertModel", sentences),
    "ViT": Family("google/vit-base-patch16-224", "ViTForImageClassification", images),
    "Whisper encoder": Family("openai/whisper-tiny", "WhisperModel", spectrograms, _encode),
    "GPT-2": Family("openai-community/gpt2", "GPT2LMHeadModel", continuation, _decode),
}


def _dynamic_axes(name: str, is_decoder: bool) -> dict[int, str]:
    if name.startswith("past"):
        return {0: "batch", 2: "past"}
    if name == "attention_mask":
        return {0: "batch", 1: "total" if is_decoder else "length"}
    return {0: "batch", 1: "length"} if name == "input_ids" else {0: "batch"}


def export(family: Family, model: Any, exporter: str, path: Path) -> None:
    """Writes `model`, which is of the family's architecture, as one file."""
    feeds = family.feeds(model.config, 2, 7)
    axes = {name: _dynamic_axes(name, family.call is _decode) for name in feeds}
    write_onnx(model, family.call, feeds, axes, exporter, path)


def write_onnx(
    model: Any,
    call: Callable[[Any, Mapping[str, Any]], dict[str, Any]],
    feeds: Feeds,
    axes: Mapping[str, dict[int, str]],
    exporter: str,
    path: Path,
) -> None:
    """Exports what `call` does with `model`. `axes` names the dynamic axes of each input."""
    import torch

    class Flat(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *tensors: Any) -> Any:
            return tuple(call(model, dict(zip(feeds, tensors, strict=True))).values())

    tensors = {name: torch.tensor(array) for name, array in feeds.items()}
    is_dynamo = exporter == "dynamo"
    sizes = {"dynamic_shapes": (tuple(axes.values()),)} if is_dynamo else {"dynamic_axes": axes}
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(
            Flat().eval(),
            tuple(tensors.values()),
            str(path),
            input_names=list(feeds),
            output_names=list(call(model, tensors)),
            dynamo=is_dynamo,
            external_data=False,
            **sizes,
        )


def config_of(name: str) -> Any:
    """The settings of a family's checkpoint, under the names that all families share."""
    import transformers

    return transformers.AutoConfig.from_pretrained(model_folder(FAMILIES[name].checkpoint))


def exported(name: str, exporter: str) -> Path:
    """The file of a family's real checkpoint, which is made on first use."""
    family = FAMILIES[name]
    folder = model_folder(family.checkpoint)

    def write(path: Path) -> None:
        export(family, runtimes.pretrained(family.architecture, folder), exporter, path)

    return exports.cached(folder, f"{exporter} {inspect.getsource(write_onnx)}", write)
