"""ResNet with bottleneck blocks, such as ResNet-50, in `stagec.nn`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from examples.settings import from_settings, read_settings
from stagec import Dim, DType, Tensor, TensorType, compilation, load_weights, nn
from stagec import functional as F

_FIXED_SETTINGS = {
    "model_type": "resnet",
    "layer_type": "bottleneck",
    "hidden_act": "relu",
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
}


@dataclass(frozen=True)
class Config:
    """A model's sizes, under their names in `config.json` and with the defaults of that format."""

    num_channels: int = 3
    embedding_size: int = 64
    hidden_sizes: Sequence[int] = (256, 512, 1024, 2048)
    depths: Sequence[int] = (3, 4, 6, 3)
    id2label: Mapping[str, str] = field(default_factory=lambda: {"0": "LABEL_0", "1": "LABEL_1"})
    problem_type: str | None = None

    @staticmethod
    def read(folder: Path) -> Config:
        return from_settings(Config, read_settings(folder / "config.json", _FIXED_SETTINGS))

    @property
    def labels(self) -> list[str]:
        """The name of each class, in the order of the logits."""
        return [self.id2label[str(index)] for index in range(len(self.id2label))]

    def chances(self, logits: Tensor) -> Tensor:
        """The classes exclude each other, unless the model was trained to judge each alone."""
        if self.problem_type == "regression":
            raise ValueError("problem_type is 'regression', so the model's results are no chances")
        is_each_alone = self.problem_type == "multi_label_classification" or len(self.labels) == 1
        return F.sigmoid(logits) if is_each_alone else F.softmax(logits)


class ConvNorm(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1) -> None:
        self.convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
        self.normalization = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.normalization(self.convolution(x))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        narrow = outputs // 4
        keeps_shape = inputs == outputs and stride == 1
        self.shortcut = None if keeps_shape else ConvNorm(inputs, outputs, 1, stride)
        self.layer = (
            ConvNorm(inputs, narrow, 1),
            ConvNorm(narrow, narrow, 3, stride),
            ConvNorm(narrow, outputs, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        reduce, convolve, expand = self.layer
        residual = x if self.shortcut is None else self.shortcut(x)
        return F.relu(expand(F.relu(convolve(F.relu(reduce(x))))) + residual)


class Stage(nn.Module):
    """Blocks that work at one resolution, to which the first of them brings the input."""

    def __init__(self, inputs: int, outputs: int, stride: int, depth: int) -> None:
        later = (Bottleneck(outputs, outputs) for _ in range(depth - 1))
        self.layers = nn.Sequential(Bottleneck(inputs, outputs, stride), *later)

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


class ResNet(nn.Module):
    def __init__(self, config: Config) -> None:
        widths = [config.embedding_size, *config.hidden_sizes]
        self.embedder = ConvNorm(config.num_channels, widths[0], 7, stride=2)
        self.stages = [
            Stage(widths[index], widths[index + 1], 1 if index == 0 else 2, depth)
            for index, depth in enumerate(config.depths)
        ]
        self.classifier = nn.Sequential(average_pixels, nn.Linear(widths[-1], len(config.labels)))

    def forward(self, images: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.embedder(images)), 3, stride=2, padding=1)
        for blocks in self.stages:
            x = blocks(x)
        return self.classifier(x)


def average_pixels(x: Tensor) -> Tensor:
    return F.mean(x, axis=(2, 3))


def stage(config: Config, shape: Sequence[int | Dim] | None = None) -> compilation.StagedGraph:
    """The program from normalized float32 images to a row of logits for each.

    `shape` is `[batch, channels, height, width]`, by default any number of 224 by 224 images.
    """
    if shape is None:
        shape = Dim("batch", min=1), config.num_channels, 224, 224
    return compilation.stage(ResNet(config))(TensorType(DType.float32, shape))


def read_weights(folder: Path) -> Mapping[str, object]:
    """A checkpoint's weights, without the outer levels of their names that `ResNet` lacks."""
    weights = load_weights(folder)
    return weights.renamed(
        lambda name: name.removeprefix("resnet.embedder.").removeprefix("resnet.encoder.")
    )
