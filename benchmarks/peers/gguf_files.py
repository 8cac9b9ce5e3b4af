"""Writes a Llama's checkpoint as GGUF, and has llama.cpp's own quantizer shrink that file."""

from __future__ import annotations

import ctypes
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.peers import exports, runtimes
from examples import llama_model


def quantized(checkpoint: Path, format: str) -> Path:
    """The model in a `format` such as "Q4_K_M", with no tokenizer."""
    source = exports.cached(checkpoint, "GGUF", partial(_write, checkpoint), ".gguf")
    write = partial(_quantize, source, format)
    return exports.cached(checkpoint, f"GGUF {format}", write, f"-{format}.gguf")


def _write(checkpoint: Path, path: Path) -> None:
    """The matrices are written as bfloat16, which the checkpoint must have too."""
    import gguf

    config = llama_model.Config.read(checkpoint)
    assert config.dtype == "bfloat16" and config.rope_scaling is None
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.context_length)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.layer_count)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.cached_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_size)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layer_count)
    for name, weight in llama_model.read_weights(checkpoint).items():
        array = np.asarray(weight)
        their_name = names.get_name(f"model.{name}", try_suffixes=[".weight"])
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            array = _pairs_side_by_side(array, config.head_size)
        if array.ndim == 1:
            writer.add_tensor(their_name, array.astype(np.float32))
        else:
            bfloat16 = gguf.GGMLQuantizationType.BF16
            writer.add_tensor(their_name, array.view(np.uint8), raw_dtype=bfloat16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _pairs_side_by_side(matrix: np.ndarray, head_size: int) -> np.ndarray:
    """llama.cpp rotates neighboring features, where the checkpoint pairs the halves of a head."""
    halves = matrix.reshape(-1, 2, head_size // 2, matrix.shape[1])
    return halves.swapaxes(1, 2).reshape(matrix.shape)


def _quantize(source: Path, format: str, path: Path) -> None:
    api = runtimes.llama_cpp()
    options = api.llama_model_quantize_default_params()
    options.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{format}")
    if api.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantize {source} to {format}")
