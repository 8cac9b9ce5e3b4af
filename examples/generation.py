"""The settings of a model that favour or forbid tokens, as `generate` of transformers has them.

Those of beam search do not apply, and sampling is as the caller asks (see `sampling.py`).
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from examples.settings import from_settings, read_optional_settings, read_settings

_FIXED_SETTINGS = {
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1.0,
    "exponential_decay_length_penalty": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1.0,
    "sequence_bias": None,
    "stop_strings": None,
    "watermarking_config": None,
}
_SPECIAL_TOKENS = ("decoder_start_token_id", "eos_token_id", "pad_token_id")


def read_generation(folder: Path) -> dict[str, Any]:
    """The fields of a model's `Config` that its generation settings give.

    A checkpoint without `generation_config.json` keeps those settings in `config.json`.
    """
    settings = read_optional_settings(folder / "generation_config.json", _FIXED_SETTINGS)
    settings = settings or read_settings(folder / "config.json", _FIXED_SETTINGS)
    stated = {name: value for name, value in settings.items() if value is not None}
    tokens = {name: stated[name] for name in _SPECIAL_TOKENS if name in stated}
    return {**tokens, "rules": from_settings(Rules, stated)}


def token_list(tokens: int | Sequence[int] | None) -> Sequence[int]:
    """A setting may name one token, several, or none."""
    return [tokens] if isinstance(tokens, int) else tokens or []


@dataclass(frozen=True)
class Rules:
    """The settings that favour or forbid tokens, under their names in `generation_config.json`."""

    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    bad_words_ids: Sequence[Sequence[int]] = ()
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    min_length: int = 0
    min_new_tokens: int | None = None
    forced_bos_token_id: int | None = None

    def choose(
        self,
        logits: npt.NDArray[np.float32],
        text: list[int],
        prompt_length: int,
        stop_tokens: Collection[int],
    ) -> int:
        """The likeliest token to follow `text`, which begins with the prompt."""
        is_seen, is_forbidden = np.zeros((2, len(logits)), bool)
        self.mark(is_seen, is_forbidden, text, prompt_length, stop_tokens)
        scores, seen, penalty = logits.copy(), logits[is_seen], self.repetition_penalty
        scores[is_seen] = np.where(seen < 0, seen * penalty, seen / penalty)
        scores[is_forbidden] = -np.inf
        return int(scores.argmax())

    def mark(
        self,
        is_seen: npt.NDArray[np.bool],
        is_forbidden: npt.NDArray[np.bool],
        text: list[int],
        prompt_length: int,
        stop_tokens: Collection[int],
    ) -> None:
        """Sets the flags of the tokens that are penalized after `text`, and of those ruled out."""
        if self.forced_bos_token_id is not None and len(text) == 1:
            is_forbidden[:] = np.arange(len(is_forbidden)) != self.forced_bos_token_id
            return
        if self.repetition_penalty != 1:
            is_seen[text] = True
        forbidden = self._forbidden(text, prompt_length, stop_tokens)
        is_forbidden[[token for token in forbidden if token < len(is_forbidden)]] = True

    def _forbidden(self, text: list[int], prompt_length: int, stops: Collection[int]) -> list[int]:
        phrases = [words for words in self.bad_words_ids if len(words) > 1 or words[0] not in stops]
        if size := self.no_repeat_ngram_size:
            phrases += [text[start : start + size] for start in range(len(text) - size + 1)]
        tokens = [last for *start, last in phrases if not start or text[-len(start) :] == start]
        tokens += self.suppress_tokens
        is_first_forced = self.forced_bos_token_id is not None and prompt_length == 1
        if len(text) == prompt_length + is_first_forced:
            tokens += self.begin_suppress_tokens
        fewest_new = self.min_new_tokens
        if len(text) < (self.min_length if fewest_new is None else prompt_length + fewest_new):
            tokens += stops
        return tokens
