"""Layers and models, whose weights are named as in PyTorch checkpoints."""

from stagec.nn.containers import ModuleList, Sequential
from stagec.nn.layers import Conv2d, Embedding, Linear
from stagec.nn.module import Module
from stagec.nn.norms import BatchNorm2d, LayerNorm, RMSNorm
from stagec.nn.parameter import Parameter

__all__ = [
    "BatchNorm2d",
    "Conv2d",
    "Embedding",
    "LayerNorm",
    "Linear",
    "Module",
    "ModuleList",
    "Parameter",
    "RMSNorm",
    "Sequential",
]
