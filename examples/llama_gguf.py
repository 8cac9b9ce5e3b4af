"""Reads a Llama from a GGUF file, as llama.cpp's converter writes it: sizes, weights and text."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from examples.chat_template import Template
from examples.llama_model import Config, RopeScaling
from stagec import Tensor, load_weights

#: Our name for each of GGUF's.
_NAMES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "blk": "layers",
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
#: Tokens that end a reply, although a file may not say so.
_ENDS_OF_TURNS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>")
#: How Llama 3 cuts a text into words.
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


@dataclass(frozen=True)
class _ScalingByFrequency(RopeScaling):
    """The converter turns the settings of Llama 3 into a factor for each frequency."""

    factors: tuple[float, ...] = ()

    def apply(self, frequencies: Tensor) -> Tensor:
        return frequencies / np.array(self.factors, np.float32)


class LlamaFile:
    """A GGUF file of the architecture "llama", or the first file of a split one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._weights = load_weights(path).renamed(_our_name)  # It refuses a damaged file.
        self._fields = gguf.GGUFReader(path).fields
        if (architecture := self._setting("general.architecture")) != "llama":
            raise ValueError(f"{path} holds a model of the architecture {architecture}, not llama")

    def _setting(self, key: str, default: Any = ...) -> Any:
        if key in self._fields:
            return self._fields[key].contents()
        if default is ...:
            raise ValueError(f"{self.path} lacks the setting {key}")
        return default

    def config(self) -> Config:
        width = self._setting("llama.embedding_length")
        heads = self._setting("llama.attention.head_count")
        head_size = self._setting("llama.attention.key_length", width // heads)
        if self._setting("llama.rope.dimension_count", head_size) != head_size:
            raise ValueError(f"{self.path} rotates only a part of each head, which is unsupported")
        tokens = self._setting("tokenizer.ggml.tokens", [])
        ends = [self._setting(f"tokenizer.ggml.{x}_token_id", None) for x in ("eos", "eot", "eom")]
        ends += [tokens.index(text) for text in _ENDS_OF_TURNS if text in tokens]
        table = self._weights.stored.get("embed_tokens.weight")
        return Config(
            vocab_size=table.shape[0] if table else len(tokens),
            hidden_size=width,
            intermediate_size=self._setting("llama.feed_forward_length"),
            num_hidden_layers=self._setting("llama.block_count"),
            num_attention_heads=heads,
            num_key_value_heads=self._setting("llama.attention.head_count_kv", heads),
            head_dim=head_size,
            max_position_embeddings=self._setting("llama.context_length"),
            rms_norm_eps=self._setting("llama.attention.layer_norm_rms_epsilon"),
            rope_theta=self._setting("llama.rope.freq_base", Config.rope_theta),
            rope_scaling=self._rope_scaling(),
            tie_word_embeddings="lm_head.weight" not in self._weights,
            eos_token_id=sorted(set(ends) - {None}),
        )

    def _rope_scaling(self) -> RopeScaling | None:
        if "rope_freqs.weight" in self._weights:
            return _ScalingByFrequency(
                1, factors=tuple(self._weights["rope_freqs.weight"].tolist())
            )
        kind = self._setting("llama.rope.scaling.type", "linear")
        if kind not in ("none", "linear"):
            raise ValueError(f"{self.path} scales its positions by {kind}, which is unsupported")
        factor = self._setting("llama.rope.scaling.factor", 1.0) if kind == "linear" else 1.0
        return RopeScaling(factor) if factor not in (0, 1) else None

    def weights(self, config: Config) -> dict[str, Any]:
        """As `llama_model.Llama` has them. Those in a block format stay in it."""
        weights = {}
        for name, weight in self._weights.items():
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                # llama.cpp rotates neighboring features, where we pair the halves of a head.
                pairs = np.arange(len(weight)).reshape(-1, config.head_size // 2, 2)
                weight = weight[pairs.swapaxes(1, 2).ravel()]
            weights[name] = weight if weight.dtype == np.float32 else weight.astype(np.float32)
        return weights

    def template(self) -> Template:
        source, tokens = self._setting("tokenizer.chat_template", None), self._tokens()
        if source is None:
            raise ValueError(f"{self.path} has no chat template; choose a model tuned for chat")
        ids = {x: self._setting(f"tokenizer.ggml.{x}_token_id", None) for x in ("bos", "eos")}
        return Template(source, {f"{x}_token": tokens[i] for x, i in ids.items() if i is not None})

    def _tokens(self) -> list[str]:
        tokens: list[str] = self._setting("tokenizer.ggml.tokens")
        return tokens

    def tokenizer(self) -> Tokenizer:
        kind = self._setting("tokenizer.ggml.model")
        if kind not in ("gpt2", "llama"):
            raise ValueError(f"{self.path} has the unsupported tokenizer {kind!r}")
        tokens = self._tokens()
        vocabulary = {text: number for number, text in enumerate(tokens)}
        tokenizer = self._byte_level(vocabulary) if kind == "gpt2" else self._pieces(vocabulary)
        added = gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED
        tokenizer.add_tokens(
            [
                AddedToken(text, special=type == gguf.TokenType.CONTROL, normalized=False)
                for text, type in zip(
                    tokens, self._setting("tokenizer.ggml.token_type"), strict=True
                )
                if type in added
            ]
        )
        return tokenizer

    def _byte_level(self, vocabulary: dict[str, int]) -> Tokenizer:
        kind = self._setting("tokenizer.ggml.pre", "gpt-2")
        merges = [tuple(merge.split(" ")) for merge in self._setting("tokenizer.ggml.merges")]
        is_llama3 = kind in ("llama3", "llama-bpe", "llama-v3")
        if not is_llama3 and kind not in ("gpt-2", "smollm"):
            raise ValueError(f"{self.path} cuts its text as {kind!r}, which is unsupported")
        cuts: list[Any] = (
            [pre_tokenizers.Digits(individual_digits=True)] if kind == "smollm" else []
        )
        cuts += [pre_tokenizers.Split(Regex(_LLAMA3_WORDS), "isolated")] if is_llama3 else []
        cuts.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not is_llama3))
        tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=is_llama3))
        tokenizer.pre_tokenizer, tokenizer.decoder = (
            pre_tokenizers.Sequence(cuts),
            decoders.ByteLevel(),
        )
        return tokenizer

    def _pieces(self, vocabulary: dict[str, int]) -> Tokenizer:
        """SentencePiece joins any two pieces that make a token, and the best token first."""
        scores = self._setting("tokenizer.ggml.scores")
        splits = (
            (text[:cut], text[cut:])
            for text in sorted(vocabulary, key=lambda text: -scores[vocabulary[text]])
            for cut in range(1, len(text))
        )
        merges = [pair for pair in splits if pair[0] in vocabulary and pair[1] in vocabulary]
        tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
        has_prefix = self._setting("tokenizer.ggml.add_space_prefix", True)
        prefix = [normalizers.Prepend(_SPACE)] if has_prefix else []
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(has_prefix))])
        return tokenizer


def _our_name(name: str) -> str:
    return re.sub(r"[a-z_]+", lambda word: _NAMES.get(word[0], word[0]), name)
