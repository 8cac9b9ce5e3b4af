"""Published ONNX models that make and detect speech, and inputs for them."""

from __future__ import annotations

from importlib import metadata
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from examples.hub import model_file
from examples.piper_voice import LJSPEECH, Voice

Feeds: TypeAlias = dict[str, np.ndarray[Any, Any]]

#: "The birch canoe slid on the smooth planks.", so that no benchmark needs espeak-ng.
_PHONEMES = "ðə bˈɜːtʃ kənˈuː slˈɪd ɒnðə smˈuːð plˈaŋks."  # noqa: RUF001
#: Kokoro's numbers for a few words, between its two marks of silence.
_TOKENS = [0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 3, 16, 50, 43, 102, 4, 0]


def piper_file() -> Path:
    return model_file(LJSPEECH)


def piper_feeds() -> Feeds:
    """Without noise, every runtime makes the same sound."""
    return Voice.read(model_file(f"{LJSPEECH}.json")).inputs(_PHONEMES, noise=0)


def kokoro_file(name: str = "model") -> Path:
    return model_file(f"onnx-community/Kokoro-82M-v1.0-ONNX/onnx/{name}.onnx")


def kokoro_feeds() -> Feeds:
    """The style is made up, so the sound is no real voice."""
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32)
    return {"input_ids": np.array([_TOKENS]), "style": style, "speed": np.ones(1, np.float32)}


def silero_file() -> Path:
    """It is found without importing its package, which would import PyTorch."""
    files = metadata.files("silero-vad") or []
    return Path(next(file for file in files if file.name == "silero_vad.onnx").locate())


def silero_feeds() -> Feeds:
    """32 ms at 16 kHz, after the 64 samples that came before."""
    chunk = np.random.default_rng(0).normal(0, 0.1, (1, 64 + 512)).astype(np.float32)
    return {"input": chunk, "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16_000)}
