"""SmolLM2 from a float32 copy of its bfloat16 checkpoint, so that every format starts alike."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from examples import llama_model
from examples.decoding import Session
from examples.hub import model_folder
from stagec import Quantization

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def session(quantize: str | Quantization | None, context: int, all_logits: bool = False) -> Session:
    folder = model_folder(MODEL)
    config = llama_model.Config.read(folder)
    config = replace(config, dtype="float32", max_position_embeddings=context)
    checkpoint = llama_model.read_weights(folder)
    weights = {name: np.asarray(array).astype(np.float32) for name, array in checkpoint.items()}
    staged = llama_model.stage(config, all_logits=all_logits)
    return Session(config, staged.compile(weights, quantize=quantize))
