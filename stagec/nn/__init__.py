"""Layers and models, whose weights are named as in PyTorch checkpoints.

A layer takes PyTorch's arguments, and keeps its weights and settings as attributes under PyTorch's
names. One that has weights also takes the keyword `dtype` for them, float32 by default. The
activations, pools, `Flatten`, `Dropout` and `Identity` never become shared bodies, so they can fuse
with their neighbours.
"""

from stagec.nn.channel_norms import GroupNorm, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d
from stagec.nn.containers import ModuleList, Sequential
from stagec.nn.layers import BatchNorm2d, Conv2d, Embedding, LayerNorm, Linear, RMSNorm
from stagec.nn.module import Module, Parameter
from stagec.nn.recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from stagec.nn.upsampling import Upsample
from stagec.nn.weightless import (
    GELU,
    AdaptiveAvgPool2d,
    AvgPool2d,
    Dropout,
    Flatten,
    Identity,
    MaxPool2d,
    ReLU,
    SiLU,
)

__all__ = [
    "GELU",
    "GRU",
    "LSTM",
    "RNN",
    "AdaptiveAvgPool2d",
    "AvgPool2d",
    "BatchNorm2d",
    "Conv2d",
    "Dropout",
    "Embedding",
    "Flatten",
    "GRUCell",
    "GroupNorm",
    "Identity",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LSTMCell",
    "LayerNorm",
    "Linear",
    "MaxPool2d",
    "Module",
    "ModuleList",
    "Parameter",
    "RMSNorm",
    "RNNCell",
    "ReLU",
    "Sequential",
    "SiLU",
    "Upsample",
]
