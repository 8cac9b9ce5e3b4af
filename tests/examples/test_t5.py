"""A tiny T5 with random weights, against NumPy."""

import dataclasses
import functools
import math
import re

import numpy as np
import pytest

from examples import t5_model
from tests.examples.checkpoints import byte_tokenizer, random_weights, write_checkpoint
from tests.examples.scripts import run_example
from tests.nn.helpers import bodies

PLAIN = t5_model.Config(
    vocab_size=256,
    d_model=20,
    d_kv=8,
    d_ff=24,
    num_heads=3,
    num_layers=2,
    relative_attention_num_buckets=8,
    relative_attention_max_distance=16,
)
FLAN = dataclasses.replace(
    PLAIN, num_decoder_layers=3, feed_forward_proj="gated-gelu", tie_word_embeddings=False
)


def name_in_checkpoint(name):
    last = "1" if name.startswith("encoder") else "2"
    name = re.sub(r"norms\.(\d)", r"layer.\1.layer_norm", name)
    name = name.replace("relative_", "block.0.SelfAttention.relative_")
    for number, part in ("0", "SelfAttention"), ("1", "EncDecAttention"), (last, "DenseReluDense"):
        name = name.replace(part, f"layer.{number}.{part}")
    return name


@functools.cache
def weights_of(config):
    weights = random_weights(t5_model.T5(config))
    # T5 keeps the scale of its scores in the queries' weights. Without it, rounding errors explode.
    weights |= {name: w / 3 for name, w in weights.items() if name.endswith(".q.weight")}
    return {name_in_checkpoint(name): w + ("norm" in name) for name, w in weights.items()}


def reference_logits(config, source, answer):
    """At each position of one answer, in float64, without padding and without a cache."""
    weights = weights_of(config)

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weights[f"{name}.weight"]

    def bucket(offset, is_encoder):
        count, distance = (4, abs(offset)) if is_encoder else (8, max(-offset, 0))
        if distance >= (exact := count // 2):
            distance = exact + int(math.log2(distance / exact) / math.log2(16 / exact) * exact)
        return min(distance, count - 1) + count * (is_encoder and offset > 0)

    def attention(x, seen, bias, name):
        q, k, v = (
            linear(y, f"{name}.{part}").reshape(-1, 3, 8).swapaxes(0, 1)
            for y, part in zip((x, seen, seen), "qkv", strict=True)
        )
        shares = np.exp(q @ k.mT + bias)
        mixed = shares / shares.sum(-1, keepdims=True) @ v
        return linear(mixed.swapaxes(0, 1).reshape(-1, 24), f"{name}.o")

    def feed_forward(x, name):
        if config is PLAIN:
            return linear(np.maximum(linear(x, f"{name}.wi"), 0), f"{name}.wo")
        h = linear(x, f"{name}.wi_0")
        h = h * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))) / 2
        return linear(h * linear(x, f"{name}.wi_1"), f"{name}.wo")

    def stack(name, depth, tokens, encoded=None):
        x = weights["shared.weight"][tokens].astype(np.float64)
        offsets = np.arange(len(x)) - np.arange(len(x))[:, None]
        table = weights[f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]
        bias = table.T[:, np.vectorize(bucket)(offsets, encoded is None)]
        if encoded is not None:
            bias = np.where(offsets > 0, -np.inf, bias)
        for layer in (f"{name}.block.{index}.layer" for index in range(depth)):
            h = norm(x, f"{layer}.0.layer_norm")
            x = x + attention(h, h, bias, f"{layer}.0.SelfAttention")
            if encoded is not None:
                h = norm(x, f"{layer}.1.layer_norm")
                x = x + attention(h, encoded, 0, f"{layer}.1.EncDecAttention")
            last = f"{layer}.{1 if encoded is None else 2}"
            x = x + feed_forward(norm(x, f"{last}.layer_norm"), f"{last}.DenseReluDense")
        return norm(x, f"{name}.final_layer_norm")

    x = stack("decoder", config.decoder_depth, answer, stack("encoder", config.num_layers, source))
    return linear(x / np.sqrt(20), "shared") if config is PLAIN else linear(x, "lm_head")


def reference_answer(config, source, count):
    answer = [0]
    for _ in range(count):
        answer.append(int(reference_logits(config, source, answer)[-1].argmax()))
    return answer[1:]


@pytest.mark.parametrize("config", [PLAIN, FLAN], ids=["plain", "flan"])
def test_two_programs_serve_every_padded_batch(tmp_path, config):
    weights = t5_model.read_weights(write_checkpoint(tmp_path, weights_of(config)))
    encoder, decoder = t5_model.stage_encoder(config), t5_model.stage_decoder(config)
    assert (bodies(encoder), bodies(decoder)) == (2, 1)
    session = t5_model.Session(config, encoder.compile(weights), decoder.compile(weights))
    rng = np.random.default_rng(0)
    for lengths, steps in ([1], 1), ([21, 1, 8], 19):
        tokens, answers = (rng.integers(256, size=(len(lengths), n)) for n in (max(lengths), steps))
        mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
        session.start(tokens, mask, capacity=2 * steps - 1)
        logits = np.stack([session.feed(column) for column in answers.T], axis=1)
        for row, length in enumerate(lengths):
            expected = reference_logits(config, tokens[row, :length], answers[row])
            np.testing.assert_allclose(logits[row], expected, atol=5e-5)


def test_the_script_ends_each_answer_by_itself(tmp_path):
    texts, tokenizer = ["hello", "no"], byte_tokenizer()
    first, second = (reference_answer(FLAN, tokenizer.encode(text).ids, 6) for text in texts)
    end = next(token for token in first[:-1] if token not in second)
    settings = dataclasses.asdict(FLAN) | {"eos_token_id": end}
    write_checkpoint(tmp_path, weights_of(FLAN), config=settings)
    finished = run_example("t5.py", *texts, "--model", tmp_path, "--tokens", 6)
    assert finished.returncode == 0, finished.stderr
    for text, answer in zip(texts, (first[: first.index(end) + 1], second), strict=True):
        padded = answer + [FLAN.pad_token_id] * (6 - len(answer))
        assert f"{text}\n  {tokenizer.decode(padded)}\n" in finished.stdout


def test_another_activation_is_refused():
    with pytest.raises(ValueError, match="gated-silu"):
        t5_model.Config(feed_forward_proj="gated-silu")
