"""T5-small: encoding a padded batch, and decoding with a cache. Each ends in the next logits."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.peers import runtimes
from benchmarks.suite import STAGEC, Case, Suite, Turn
from benchmarks.timing import after
from benchmarks.workloads.decoding import DECODE, DECODE_STEPS
from benchmarks.workloads.padding import padding_mask
from examples import t5_model
from examples.hub import model_folder

MODEL = "google-t5/t5-small"
_ENCODE = "encode 8x128 tokens, and one step"
_ANSWER = np.random.default_rng(1).integers(2, 32_000, DECODE_STEPS)


def _turn(
    case: str,
    start: Callable[[np.ndarray, np.ndarray], object],
    feed: Callable[[np.ndarray], object],
) -> Turn:
    batch, steps = (8, 1) if case == _ENCODE else (1, DECODE_STEPS)
    mask = padding_mask(batch, 128)
    encode = partial(start, np.random.default_rng(0).integers(2, 32_000, mask.shape) * mask, mask)

    def decode() -> object:
        return [feed(np.full(batch, token)) for token in _ANSWER[:steps]][-1]

    def both() -> object:
        encode()
        return decode()

    return after(lambda: None, both) if case == _ENCODE else after(encode, decode)


def on_stagec(case: str) -> Turn:
    folder = model_folder(MODEL)
    config, weights = t5_model.Config.read(folder), t5_model.read_weights(folder)
    programs = t5_model.stage_encoder(config), t5_model.stage_decoder(config)
    session = t5_model.Session(config, *(staged.compile(weights) for staged in programs))
    return _turn(case, partial(session.start, capacity=DECODE_STEPS), session.feed)


def on_pytorch(case: str) -> Turn:
    """The model of `transformers`, which projects the encoded text in its first step."""
    torch = runtimes.pytorch()
    model = runtimes.pretrained("T5ForConditionalGeneration", model_folder(MODEL))
    state: dict[str, Any] = {}

    def start(tokens: np.ndarray, mask: np.ndarray) -> None:
        state.update(attention_mask=torch.tensor(mask), cache=None)
        state["encoder_outputs"] = model.encoder(
            input_ids=torch.tensor(tokens), attention_mask=state["attention_mask"]
        )

    def feed(tokens: np.ndarray) -> object:
        output = model(decoder_input_ids=torch.tensor(tokens[:, None]), use_cache=True, **state)
        state["cache"] = output.past_key_values
        return output.logits[:, 0]

    return _turn(case, start, feed)


SUITE = Suite(
    "T5",
    [Case(_ENCODE, 1.1), Case(DECODE, 1.15, tokens=DECODE_STEPS)],
    {STAGEC: on_stagec},
    {"PyTorch eager": on_pytorch},
    rounds=5,
)
