"""One large case of each heavy kernel, at batch 1. They are compiled, and never run."""

from stagec import TensorType, compilation, nn
from stagec import functional as F


def _weight(*shape):
    return F.constant_external("x".join(map(str, shape)), TensorType("float32", shape))


def _between_convolutions(layer):
    """`layer` on channels-last images, which is how it meets them inside a model."""
    return lambda x: F.moveaxis(layer(F.moveaxis(x, -1, 1)), 1, -1)


def _convolution(function, *weight, **options):
    return _between_convolutions(lambda x: F.relu(function(x, _weight(*weight), **options)))


def _mobile_block(x):
    wide = F.relu(F.conv2d(x, _weight(192, 32, 1, 1)))
    mixed = F.relu(F.conv2d(wide, _weight(192, 1, 3, 3), padding=1, groups=192))
    return x + F.conv2d(mixed, _weight(32, 192, 1, 1))


IMAGE, LARGE_IMAGE = (1, 56, 56, 128), (1, 112, 112, 128)
#: A function and the shapes of its arguments.
CASES = {
    "matmul": (lambda x: F.relu(x @ _weight(768, 768)), (128, 768)),
    "matmul of one row": (lambda x: x @ _weight(4096, 4096), (1, 4096)),
    "matmul of three vectors": (lambda x: x @ _weight(144, 24), (12544, 144)),
    "matmul of arguments": (lambda x, y: x @ y, (1024, 1024), (1024, 1024)),
    "conv1d": (_convolution(F.conv1d, 256, 256, 7, padding=9, dilation=3), (1, 400, 256)),
    "strided conv2d": (_convolution(F.conv2d, 128, 128, 3, 3, stride=2, padding=1), IMAGE),
    "conv3d": (_convolution(F.conv3d, 32, 32, 3, 3, 3, padding=1), (1, 16, 16, 16, 32)),
    "few filters": (_convolution(F.conv2d, 3, 128, 3, 3, stride=2, padding=1), LARGE_IMAGE),
    "spread filters": (_convolution(F.conv2d, 3, 128, 3, 3, padding=1), LARGE_IMAGE),
    "stem": (lambda x: F.conv2d(x, _weight(64, 3, 7, 7), stride=2, padding=3), (1, 3, 224, 224)),
    "winograd": (_convolution(F.conv2d, 256, 256, 3, 3, padding=1), (1, 28, 28, 256)),
    "transposed": (_convolution(F.conv_transpose2d, 128, 64, 4, 4, stride=2, padding=1), IMAGE),
    "depthwise": (_convolution(F.conv2d, 128, 1, 7, 7, padding=3, groups=128), IMAGE),
    "grouped": (_convolution(F.conv2d, 128, 4, 3, 3, padding=1, groups=32), IMAGE),
    "mobile block": (_between_convolutions(_mobile_block), (1, 112, 112, 32)),
    "attention": (lambda x: F.attention(x, x, x), (1, 6, 1024, 64)),
    "lstm": (lambda x: nn.LSTM(64, 2048)(x)[0], (64, 1, 64)),
    "layer norm": (lambda x: F.layer_norm(x, _weight(768)), (1, 4096, 768)),
    "softmax": (F.softmax, (1, 2048, 2048)),
    "group norm": (_between_convolutions(lambda x: F.group_norm(x, 32)), (1, 256, 256, 128)),
    "instance norm": (F.instance_norm, (1, 16, 1 << 19)),
    "resize": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), (1, 64, 256, 256)),
    "sort": (F.sort, (1 << 22,)),
}


def staged(name):
    function, *shapes = CASES[name]
    return compilation.stage(function)(*(TensorType("float32", shape) for shape in shapes))
