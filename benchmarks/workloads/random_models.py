"""Builds a model with random weights, makes up its inputs, and exports it to ONNX."""

from __future__ import annotations

import importlib
import inspect
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from benchmarks.peers import exports, runtimes
from benchmarks.workloads.padding import padding_mask

Shape: TypeAlias = tuple[int, ...]

#: Runtimes may differ by this share of the largest output.
TOLERANCE = 1e-3
_TOKENS = 10_000


@dataclass(frozen=True)
class Architecture:
    """A model, and two shapes of its first input. The axes in which they differ are dynamic.

    `model` is a class of `transformers` with the `options` of its config, or "networks." and a
    class of that module with its arguments. Only the submodule `part` runs, if one is named.
    The `inputs` are passed in order. The first is random floats, unless it is named "tokens".
    Each later one is an "attention_mask", or random floats of a shape in `fixed_shapes`.
    """

    family: str
    model: str
    options: Mapping[str, Any]
    small: Shape
    large: Shape
    inputs: tuple[str, ...] = ("x",)
    fixed_shapes: Mapping[str, Shape] = field(default_factory=dict)
    part: str = ""

    def feeds(self, shape: Shape, seed: int = 0) -> dict[str, np.ndarray]:
        random = np.random.default_rng(seed)

        def feed(name: str) -> np.ndarray:
            if name == "tokens":
                return random.integers(3, _TOKENS, shape)  # The first few stand for padding.
            if name == "attention_mask":
                return padding_mask(*shape)
            return random.standard_normal(self.fixed_shapes.get(name, shape), np.float32)

        return {name: feed(name) for name in self.inputs}

    def dynamic_axes(self) -> dict[str, dict[int, str]]:
        sizes = enumerate(zip(self.small, self.large, strict=True))
        axes = {axis: f"axis{axis}" for axis, (small, large) in sizes if small != large}
        return {name: axes for name in self.inputs if name not in self.fixed_shapes}


def _construct(architecture: Architecture) -> Any:
    """A module from the inputs, in order, to one tensor."""
    torch = runtimes.pytorch()
    module, _, name = architecture.model.rpartition(".")
    if module:
        networks = importlib.import_module(f"{__package__}.{module}")
        return getattr(networks, name)(**architecture.options)

    import transformers

    transformers.logging.set_verbosity_error()
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**architecture.options))

    class FirstOutput(torch.nn.Module):  # type: ignore[misc,name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.model = model.get_submodule(architecture.part)

        def forward(self, first: Any, *others: Any) -> Any:
            output = self.model(first, **dict(zip(architecture.inputs[1:], others, strict=True)))
            return output if isinstance(output, torch.Tensor) else output[0]

    return FirstOutput()


def _randomize(model: Any) -> None:
    """Gives each layer weights that keep the scale of its input, and biases that are not zero.

    The weights that training starts from let the signal die out in a deep net, or switch whole
    branches off. A wrong kernel would then not show in the output.
    """
    nn = runtimes.pytorch().nn
    for layer in list(model.modules()):
        if nn.utils.parametrize.is_parametrized(layer, "weight"):
            nn.utils.parametrize.remove_parametrizations(layer, "weight")
        if isinstance(layer, nn.ConvTranspose1d | nn.ConvTranspose2d):
            terms = layer.weight[:, 0].numel() / np.prod(layer.stride)
            layer.weight.normal_(0, terms**-0.5)
        elif isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d):
            layer.weight.normal_(0, layer.weight[0].numel() ** -0.5)
        elif "Norm" in type(layer).__name__ and getattr(layer, "weight", None) is not None:
            layer.weight.normal_(1, 0.1)
        if isinstance(getattr(layer, "bias", None), nn.Parameter):
            layer.bias.normal_(0, 0.1)


def _calibrate(model: Any, tensors: tuple[Any, ...]) -> None:
    """Sets the statistics of each batch norm to those of its input, as training would."""
    nn = runtimes.pytorch().nn
    norms = [m for m in model.modules() if isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d)]

    def record(norm: Any, inputs: tuple[Any, ...]) -> None:
        # All channels share one mean and variance, since a pooled channel has only one value.
        norm.running_mean.fill_(inputs[0].mean())
        norm.running_var.fill_(inputs[0].var())

    hooks = [norm.register_forward_pre_hook(record) for norm in norms]
    if hooks:
        model(*tensors)
    for hook in hooks:
        hook.remove()


def _tensors(architecture: Architecture, shape: Shape, seed: int = 0) -> tuple[Any, ...]:
    return tuple(map(runtimes.pytorch().tensor, architecture.feeds(shape, seed).values()))


def build(architecture: Architecture) -> Any:
    """The module. Refuses one whose output for another input would pass the check of agreement."""
    runtimes.pytorch().manual_seed(0)
    model = _construct(architecture).eval()
    _randomize(model)
    _calibrate(model, _tensors(architecture, architecture.small))
    one, other = (model(*_tensors(architecture, architecture.small, seed)) for seed in (0, 1))
    change = float((one - other).abs().max() / one.abs().max())
    if not 10 * TOLERANCE < change < np.inf:
        raise ValueError(
            f"another input changes the output of {architecture.model} by {change:.3g} of its "
            "largest value, so comparing outputs would prove nothing"
        )
    return model


def exported(architecture: Architecture) -> Path:
    """The one ONNX file for both shapes, which is made on first use."""

    def write(path: Path) -> None:
        with warnings.catch_warnings(action="ignore"):
            runtimes.pytorch().onnx.export(
                build(architecture),
                _tensors(architecture, architecture.large),
                str(path),
                input_names=list(architecture.inputs),
                dynamic_axes=architecture.dynamic_axes(),
                dynamo=False,
            )

    sources = [inspect.getsource(f) for f in (_construct, _randomize, _calibrate, write)]
    if architecture.model.startswith("networks."):
        sources.append(Path(__file__).with_name("networks.py").read_text())
    versions = [metadata.version(package) for package in ("torch", "transformers")]
    return exports.cached(None, repr((architecture, sources, versions)), write)
