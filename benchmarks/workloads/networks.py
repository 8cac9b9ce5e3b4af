"""Networks that `transformers` does not have, in plain PyTorch."""
# mypy: allow-subclassing-any

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.nn import functional


def _convolution(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> Any:
    return nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2)


def _unit(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, activation: Any = nn.SiLU
) -> Any:
    convolution = _convolution(inputs, outputs, kernel, stride)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


def _doubled(x: Any) -> Any:
    return functional.interpolate(x, scale_factor=2.0)


class _CrossStage(nn.Module):
    """Sends half of the channels through a residual block, and joins all that it has made."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        half = outputs // 2
        self.enter, self.leave = _unit(inputs, outputs, 1), _unit(3 * half, outputs, 1)
        self.block = nn.Sequential(_unit(half, half), _unit(half, half))

    def forward(self, x: Any) -> Any:
        kept, changed = self.enter(x).chunk(2, dim=1)
        return self.leave(torch.cat([kept, changed, changed + self.block(changed)], dim=1))


class Yolo(nn.Module):
    """A one-stage detector with a pyramid of features. It gives boxes and scores at 3 scales."""

    def __init__(self, widths: Sequence[int], classes: int) -> None:
        super().__init__()
        self.stem = _unit(3, widths[0], stride=2)
        self.stages = nn.ModuleList(
            nn.Sequential(_unit(a, b, stride=2), _CrossStage(b, b)) for a, b in pairwise(widths)
        )
        scales = widths[::-1][:3]
        self.pooled = _unit(4 * scales[0], scales[0], 1)
        self.merges = nn.ModuleList(_CrossStage(a + b, b) for a, b in pairwise(scales))
        self.heads = nn.ModuleList(
            nn.Sequential(_unit(width, width), _convolution(width, 4 + classes, 1))
            for width in scales
        )

    def forward(self, x: Any) -> Any:
        features = [self.stem(x)]
        for stage in self.stages:
            features.append(stage(features[-1]))
        pools = [features.pop()]
        for _ in range(3):
            pools.append(functional.max_pool2d(pools[-1], 5, stride=1, padding=2))
        scales = [self.pooled(torch.cat(pools, dim=1))]
        for merge in self.merges:
            scales.append(merge(torch.cat([_doubled(scales[-1]), features.pop()], dim=1)))
        found = [head(scale).flatten(2) for head, scale in zip(self.heads, scales, strict=True)]
        return torch.cat(found, dim=2).sigmoid()


class UNet(nn.Module):
    """The U-Net of segmentation: pooling on the way down, and transposed convolutions up."""

    def __init__(self, widths: Sequence[int], classes: int) -> None:
        super().__init__()
        upwards = list(pairwise(widths[::-1]))
        self.first = self._block(3, widths[0])
        self.down = nn.ModuleList(self._block(a, b) for a, b in pairwise(widths))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(a, b, 2, stride=2) for a, b in upwards)
        self.up = nn.ModuleList(self._block(2 * b, b) for _, b in upwards)
        self.last = _convolution(widths[0], classes, 1)

    @staticmethod
    def _block(inputs: int, outputs: int) -> Any:
        return nn.Sequential(*(_unit(n, outputs, activation=nn.ReLU) for n in (inputs, outputs)))

    def forward(self, x: Any) -> Any:
        x, skips = self.first(x), []
        for block in self.down:
            skips.append(x)
            x = block(functional.max_pool2d(x, 2))
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x = block(torch.cat([enlarge(x), skips.pop()], dim=1))
        return self.last(x)


def _normalized_convolution(inputs: int, outputs: int) -> Any:
    return nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), _convolution(inputs, outputs))


class _Residual(nn.Module):
    """The block of diffusion models. A U-Net adds the embedding of its time step in the middle."""

    def __init__(self, inputs: int, outputs: int, step_width: int = 0) -> None:
        super().__init__()
        self.first = _normalized_convolution(inputs, outputs)
        self.second = _normalized_convolution(outputs, outputs)
        self.step = nn.Linear(step_width, outputs) if step_width else None
        self.skip = nn.Identity() if inputs == outputs else _convolution(inputs, outputs, 1)

    def forward(self, x: Any, step: Any = None) -> Any:
        hidden = self.first(x)
        if self.step is not None:
            hidden = hidden + self.step(step)[:, :, None, None]
        return self.skip(x) + self.second(hidden)


class _Attention(nn.Module):
    def __init__(self, width: int, source_width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.head_width = heads, width // heads
        self.query, self.out = nn.Linear(width, width), nn.Linear(width, width)
        self.key, self.value = nn.Linear(source_width, width), nn.Linear(source_width, width)

    def forward(self, x: Any, source: Any) -> Any:
        parts = self.query(x), self.key(source), self.value(source)
        heads = [p.reshape(p.shape[0], -1, self.heads, self.head_width) for p in parts]
        mixed = functional.scaled_dot_product_attention(*(p.transpose(1, 2) for p in heads))
        return self.out(mixed.transpose(1, 2).flatten(2))


class _PixelAttention(nn.Module):
    """Attention among the pixels, and then to a prompt if it has a `prompt_width`."""

    def __init__(self, width: int, heads: int = 1, prompt_width: int = 0) -> None:
        super().__init__()
        self.norm, self.among = nn.GroupNorm(32, width), _Attention(width, width, heads)
        self.prompted = _PromptAttention(width, heads, prompt_width) if prompt_width else None

    def forward(self, x: Any, prompt: Any = None) -> Any:
        pixels = self.norm(x).flatten(2).transpose(1, 2)
        pixels = self.among(pixels, pixels)
        if self.prompted is not None:
            pixels = self.prompted(pixels, prompt)
        return x + pixels.transpose(1, 2).reshape(x.shape)


class _PromptAttention(nn.Module):
    """Cross-attention, and a gated feed-forward layer."""

    def __init__(self, width: int, heads: int, prompt_width: int) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = _Attention(width, prompt_width, heads)
        self.widen, self.narrow = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)

    def forward(self, x: Any, prompt: Any) -> Any:
        x = x + self.attention(self.first_norm(x), prompt)
        value, gate = self.widen(self.second_norm(x)).chunk(2, dim=-1)
        return x + self.narrow(value * functional.gelu(gate))


class DiffusionUNet(nn.Module):
    """One step of denoising, with one block at each level and attention at the lowest."""

    def __init__(
        self, channels: int, widths: Sequence[int], heads: int = 1, prompt_width: int = 0
    ) -> None:
        super().__init__()
        first, step_width, upwards = widths[0], 4 * widths[0], list(pairwise(widths[::-1]))
        self.frequencies = 10_000 ** -torch.linspace(0, 1, first // 2)
        self.embed = nn.Sequential(
            nn.Linear(first, step_width), nn.SiLU(), nn.Linear(step_width, step_width), nn.SiLU()
        )
        self.first = _convolution(channels, first)
        self.shrink = nn.ModuleList(_convolution(width, width, stride=2) for width in widths[:-1])
        self.down = nn.ModuleList(_Residual(a, b, step_width) for a, b in pairwise(widths))
        self.attention = _PixelAttention(widths[-1], heads, prompt_width)
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(a, b, 4, 2, padding=1) for a, b in upwards)
        self.up = nn.ModuleList(_Residual(2 * b, b, step_width) for _, b in upwards)
        self.last = _normalized_convolution(first, channels)

    def forward(self, x: Any, time: Any, prompt: Any = None) -> Any:
        angles = time[:, None] * self.frequencies
        step = self.embed(torch.cat([angles.sin(), angles.cos()], dim=1))
        x, skips = self.first(x), []
        for shrink, block in zip(self.shrink, self.down, strict=True):
            skips.append(x)
            x = block(shrink(x), step)
        x = self.attention(x, prompt)
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x = block(torch.cat([enlarge(x), skips.pop()], dim=1), step)
        return self.last(x)


class LatentDecoder(nn.Module):
    """The decoder of the autoencoder that turns the latents of a diffusion model into an image."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.first = nn.Sequential(_convolution(4, widths[0]), _PixelAttention(widths[0]))
        self.up = nn.ModuleList(_Residual(a, b) for a, b in pairwise(widths))
        self.last = _normalized_convolution(widths[-1], 3)

    def forward(self, x: Any) -> Any:
        x = self.first(x)
        for block in self.up:
            x = block(_doubled(x))
        return self.last(x)


class Recurrent(nn.Module):
    """Scores each token of a text with a `cell`, which is "LSTM" or "GRU"."""

    def __init__(self, cell: str, width: int, scores: int, bidirectional: bool = False) -> None:
        super().__init__()
        self.embed = nn.Embedding(10_000, width)
        self.cells = getattr(nn, cell)(
            width, width, num_layers=2, batch_first=True, bidirectional=bidirectional
        )
        self.score = nn.Linear(2 * width if bidirectional else width, scores)

    def forward(self, tokens: Any) -> Any:
        return self.score(self.cells(self.embed(tokens))[0])


class Crnn(nn.Module):
    """Reads a line of text 32 pixels high: convolutions, and then an LSTM along the columns."""

    def __init__(self, letters: int) -> None:
        super().__init__()
        self.features = nn.Sequential()
        pools = [(2, 2), (2, 2), (2, 1), (2, 1)]
        for (a, b), pool in zip(pairwise([1, 64, 128, 256, 512]), pools, strict=True):
            self.features.extend([_unit(a, b, activation=nn.ReLU), nn.MaxPool2d(pool)])
        self.features.append(nn.Conv2d(512, 512, (2, 1)))
        self.cells = nn.LSTM(512, 256, bidirectional=True)
        self.score = nn.Linear(512, letters)

    def forward(self, x: Any) -> Any:
        columns = self.features(x)[:, :, 0].permute(2, 0, 1)
        return self.score(self.cells(columns)[0])
