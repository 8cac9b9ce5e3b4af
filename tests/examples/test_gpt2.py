"""A tiny GPT-2 with random weights, against NumPy."""

import dataclasses

import numpy as np
import pytest

from examples import decoding, gpt2_model, gpt2_surgery
from examples.streaming import stream_text
from stagec.graph import OpCode
from tests.examples.checkpoints import byte_tokenizer, random_weights, write_checkpoint
from tests.examples.configs import GPT2 as CONFIG
from tests.examples.scripts import run_example
from tests.nn.helpers import bodies

TEXT = np.random.default_rng(0).integers(256, size=CONFIG.n_positions).tolist()


@pytest.fixture(scope="module")
def weights():
    return random_weights(gpt2_model.GPT2(CONFIG))


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer()


@pytest.fixture(scope="module")
def folder(tmp_path_factory, weights):
    stored = {f"transformer.{name}": array for name, array in weights.items()}
    folder = tmp_path_factory.mktemp("gpt2")
    return write_checkpoint(folder, stored, config=dataclasses.asdict(CONFIG))


def reference_logits(weights, tokens):
    """The logits at every position, in float64 and without a cache."""

    def linear(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    count = len(tokens)
    x = weights["wte.weight"][tokens].astype(np.float64) + weights["wpe.weight"][:count]
    for layer in (f"h.{index}" for index in range(CONFIG.n_layer)):
        packed = linear(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn")
        q, k, v = packed.reshape(count, 3, CONFIG.n_head, -1).transpose(1, 2, 0, 3)
        shares = np.tril(np.exp(q @ k.mT / np.sqrt(q.shape[-1])))
        mixed = shares / shares.sum(-1, keepdims=True) @ v
        x = x + linear(mixed.transpose(1, 0, 2).reshape(count, -1), f"{layer}.attn.c_proj")
        h = linear(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")
        h = 0.5 * h * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
        x = x + linear(h, f"{layer}.mlp.c_proj")
    return norm(x, "ln_f") @ weights["wte.weight"].T


@pytest.mark.parametrize("attend", [decoding.builtin_attention, decoding.composed_attention])
def test_one_program_serves_every_length(weights, attend):
    staged = gpt2_model.stage(CONFIG, attend)
    assert bodies(staged) == 1
    session = decoding.Session(CONFIG, staged.compile(weights))
    expected = reference_logits(weights, TEXT)
    for ends in ([40], [1, 2, 3], [17, 18, 25, 39, 40]):
        session.length = 0
        for end in ends:
            logits = session.feed(TEXT[session.length : end])
            np.testing.assert_allclose(logits, expected[end - 1], atol=1e-4)
    assert len(list(session.generate(TEXT[:38]))) == 3


def test_characters_that_span_tokens_are_streamed_whole(tokenizer):
    tokens = tokenizer.encode("aé世🙂").ids
    assert list(stream_text(tokens, tokenizer.decode)) == ["a", "é", "世", "🙂"]
    assert "".join(stream_text(tokens[:-1], tokenizer.decode)) == tokenizer.decode(tokens[:-1])


def test_the_script_streams_the_greedy_text(folder, weights, tokenizer):
    tokens = tokenizer.encode("Hé").ids
    for _ in range(5):
        tokens.append(int(reference_logits(weights, tokens)[-1].argmax()))
    finished = run_example("gpt2.py", "Hé", "--model", folder, "--tokens", 5)
    assert finished.returncode == 0, finished.stderr
    assert f"\n{tokenizer.decode(tokens)}\n" in finished.stdout
    assert "Compiled 3 layers" in finished.stdout
    assert "tokens/s" in finished.stdout


@pytest.mark.parametrize(("prompt", "message"), [("", "empty"), ("x" * 41, "41 tokens")])
def test_the_script_refuses_a_prompt_that_does_not_fit(folder, prompt, message):
    finished = run_example("gpt2.py", prompt, "--model", folder)
    assert finished.returncode == 1
    assert finished.stderr.startswith("error: ")
    assert message in finished.stderr


def test_surgery_on_the_graph(weights):
    tokens = np.array(TEXT[:5])
    graph = gpt2_surgery.traced(CONFIG, weights, len(tokens))
    cut = gpt2_surgery.cheapest_cut(graph)
    first, second = gpt2_surgery.split(graph, cut)
    (logits,) = gpt2_surgery.run(second, *gpt2_surgery.run(first, tokens))
    np.testing.assert_allclose(logits, reference_logits(weights, tokens)[-1], atol=1e-4)
    assert cut.bytes == 4 * len(tokens) * CONFIG.n_embd
    gpt2_surgery.swap_activation(graph)
    (body,) = graph.bodies()
    assert not body.find_nodes(OpCode.Gelu) and body.find_nodes(OpCode.Sigmoid)
    gpt2_surgery.tap_hidden_states(graph)
    assert graph.output_names() == ["logits", "hidden.0", "hidden.1", "hidden.2"]
