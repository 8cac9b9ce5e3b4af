"""A tiny MiniLM with random weights, against NumPy."""

import dataclasses
import math

import numpy as np
import pytest

from examples import minilm_model
from tests.examples.checkpoints import byte_tokenizer, random_weights, write_checkpoint
from tests.examples.configs import MINILM as CONFIG
from tests.examples.scripts import run_example
from tests.nn.helpers import bodies


@pytest.fixture(scope="module")
def weights():
    weights = random_weights(minilm_model.MiniLM(CONFIG))
    return {name: w + ("LayerNorm.weight" in name) for name, w in weights.items()}


def reference_vector(weights, tokens):
    """One sentence's vector, in float64 and without padding."""

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    def heads(x, name):
        return linear(x, name).reshape(len(x), 3, 8).transpose(1, 0, 2)

    x = weights["embeddings.word_embeddings.weight"][tokens].astype(np.float64)
    x += weights["embeddings.position_embeddings.weight"][: len(tokens)]
    x = norm(x + weights["embeddings.token_type_embeddings.weight"][0], "embeddings")
    for layer in (f"layer.{index}" for index in range(CONFIG.num_hidden_layers)):
        q, k, v = (heads(x, f"{layer}.attention.self.{name}") for name in ("query", "key", "value"))
        shares = np.exp(q @ k.mT / np.sqrt(8))
        mixed = (shares / shares.sum(-1, keepdims=True) @ v).transpose(1, 0, 2).reshape(x.shape)
        x = norm(x + linear(mixed, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
        h = linear(x, f"{layer}.intermediate.dense")
        h = h * (1 + np.vectorize(math.erf)(h / np.sqrt(2))) / 2
        x = norm(x + linear(h, f"{layer}.output.dense"), f"{layer}.output")
    return x.mean(0) / np.linalg.norm(x.mean(0))


def check_batch(run, weights, lengths):
    tokens = np.random.default_rng(0).integers(256, size=(len(lengths), max(lengths)))
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    expected = [reference_vector(weights, row[:n]) for row, n in zip(tokens, lengths, strict=True)]
    np.testing.assert_allclose(run(tokens, mask), expected, atol=1e-5)


@pytest.mark.parametrize("composed", [False, True])
def test_one_program_serves_every_padded_batch(weights, composed):
    staged = minilm_model.stage(CONFIG, composed=composed)
    assert bodies(staged) == 1
    run = staged.compile(weights)
    for lengths in ([1], [33], [5, 1, 17], [8, 8, 3, 2, 7]):
        check_batch(run, weights, lengths)


def test_a_fixed_shape(weights):
    check_batch(minilm_model.stage(CONFIG, (2, 9)).compile(weights), weights, [4, 9])


def test_the_script_ranks_truncated_sentences(tmp_path, weights):
    write_checkpoint(
        tmp_path,
        {name.replace("layer.", "encoder.layer."): w for name, w in weights.items()},
        config=dataclasses.asdict(CONFIG),
        sentence_bert_config={"max_seq_length": 12},
    )
    sentences = ["a black cat", "42", "a black cat sat on a mat"]
    first, far, near = (
        reference_vector(weights, byte_tokenizer().encode(text).ids[:12]) for text in sentences
    )
    finished = run_example("minilm.py", *sentences, "--model", tmp_path)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.splitlines()[-2:] == [
        f"{first @ near:7.3f}  {sentences[2]}",
        f"{first @ far:7.3f}  {sentences[1]}",
    ]
