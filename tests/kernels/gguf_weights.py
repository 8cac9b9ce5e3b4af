"""Random weights in the block formats of GGUF."""

import gguf
import numpy as np

from stagec.runtime.weights.block_array import BlockArray

#: The bytes of a block that hold float16 numbers, if those are not the first two.
_FLOATS = {
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), slice(0, 4)),
    "Q2_K": slice(80, 84),
    "Q3_K": slice(108, 110),
    "Q6_K": slice(208, 210),
}


def in_blocks(format, *shape, seed=0):
    """Every bit is random, except that the scales are moderate."""
    span, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]
    rng = np.random.default_rng([seed, *shape])
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // span, size), np.uint8)
    floats = blocks[..., _FLOATS.get(format, slice(0, 2))].view(np.float16)
    floats[...] = rng.standard_normal(floats.shape) / span / 8
    return BlockArray(format, blocks.reshape(*shape[:-1], -1), shape[-1])


def write_gguf(path, weights, prepare=lambda writer: None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    prepare(writer)
    for name, weight in weights.items():
        if isinstance(weight, BlockArray):
            kind = gguf.GGMLQuantizationType[weight.block_format]
            writer.add_tensor(name, weight.blocks, raw_dtype=kind)
        elif weight.dtype.name == "bfloat16":
            writer.add_tensor(name, weight.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(name, weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
