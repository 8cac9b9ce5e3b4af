"""The parts of a tiny checkpoint with random weights."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers


def random_weights(model, spread=0.3):
    rng = np.random.default_rng(0)
    return {
        name: rng.normal(0, spread, parameter.shape).astype(parameter.dtype.dtype)
        for name, parameter in model.named_parameters()
    }


def byte_tokenizer():
    """One token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def write_settings(folder, **files):
    for name, settings in files.items():
        (folder / f"{name}.json").write_text(json.dumps(settings))
    return folder


def write_checkpoint(folder, weights, **files):
    save_file(weights, folder / "model.safetensors")
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return write_settings(folder, **files)
