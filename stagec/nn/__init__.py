"""Layers and models, whose weights are named as in PyTorch checkpoints.

A layer takes PyTorch's arguments, and keeps its weights and settings as attributes under PyTorch's
names. One that has weights also takes the keyword `dtype` for them, float32 by default. The
activations, pools, `Flatten`, `Dropout` and `Identity` never become shared bodies, so they can fuse
with their neighbours.
"""

from stagec.nn.channel_norms import GroupNorm, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d
from stagec.nn.containers import ModuleList, Sequential
from stagec.nn.convolution import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)
from stagec.nn.layers import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    Embedding,
    LayerNorm,
    Linear,
    RMSNorm,
)
from stagec.nn.module import Module, Parameter
from stagec.nn.pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
)
from stagec.nn.recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from stagec.nn.upsampling import Upsample
from stagec.nn.weightless import GELU, Dropout, Flatten, Identity, LeakyReLU, ReLU, SiLU

__all__ = [
    "GELU",
    "GRU",
    "LSTM",
    "RNN",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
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
    "LeakyReLU",
    "Linear",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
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
