"""A tiny Llama with random bfloat16 weights, against NumPy."""

import dataclasses
import itertools

import numpy as np
import pytest

from examples import llama_model
from examples.chat import Chat
from examples.chat_template import ChatTemplate
from examples.decoding import Session
from stagec import DType
from tests.examples.checkpoints import (
    byte_tokenizer,
    random_weights,
    write_checkpoint,
    write_settings,
)
from tests.examples.configs import LLAMA as CONFIG
from tests.examples.scripts import run_example
from tests.nn.helpers import bodies

TEXT = np.random.default_rng(0).integers(256, size=CONFIG.context_length).tolist()
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:"


@pytest.fixture(scope="module")
def weights():
    weights = random_weights(llama_model.Llama(CONFIG))
    weights["lm_head.weight"][94:] = 0  # Leaves printable ASCII as the likeliest tokens.
    return weights


@pytest.fixture(scope="module")
def folder(tmp_path_factory, weights):
    stored = {name if "lm_head" in name else f"model.{name}": w for name, w in weights.items()}
    return write_checkpoint(
        tmp_path_factory.mktemp("llama"),
        stored,
        config=dataclasses.asdict(CONFIG),
        tokenizer_config={"chat_template": TEMPLATE, "bos_token": {"content": "^"}},
    )


@pytest.fixture(scope="module")
def run(folder):
    return llama_model.stage(CONFIG).compile(llama_model.read_weights(folder))


def reference_logits(weights, tokens):
    """The logits at every position, in float64 and without a cache."""
    weights = {name.removesuffix(".weight"): w.astype(np.float64) for name, w in weights.items()}
    count = len(tokens)
    turns = np.exp(1j * np.outer(np.arange(count), CONFIG.rope_theta ** -(np.arange(4) / 4)))

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * weights[name]

    def heads(x, name):
        return (x @ weights[name].T).reshape(count, -1, 8).transpose(1, 0, 2)

    def rotated(x):
        return (x[..., :4] + 1j * x[..., 4:]) * turns

    x = weights["embed_tokens"][tokens]
    for layer in (f"layers.{index}" for index in range(CONFIG.layer_count)):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (heads(h, f"{layer}.self_attn.{name}_proj") for name in "qkv")
        scores = (rotated(q) @ rotated(k).repeat(3, 0).conj().mT).real
        shares = np.tril(np.exp(scores / np.sqrt(8)))
        mixed = shares / shares.sum(-1, keepdims=True) @ v.repeat(3, 0)
        x = x + mixed.transpose(1, 0, 2).reshape(count, -1) @ weights[f"{layer}.self_attn.o_proj"].T
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (h @ weights[f"{layer}.mlp.{name}_proj"].T for name in ("gate", "up"))
        x = x + gate / (1 + np.exp(-gate)) * up @ weights[f"{layer}.mlp.down_proj"].T
    return norm(x, "norm") @ weights.get("lm_head", weights["embed_tokens"]).T


def reference_tokens(weights, prompt, count):
    text = list(prompt)
    for _ in range(count):
        text.append(int(reference_logits(weights, text)[-1].argmax()))
    return text[len(prompt) :]


def reference_reply(weights, prompt):
    tokenizer = byte_tokenizer()
    return tokenizer.decode(reference_tokens(weights, tokenizer.encode(prompt).ids, 4))


def test_one_program_serves_every_length(weights, run):
    session, expected = Session(CONFIG, run), reference_logits(weights, TEXT)
    for ends in ([48], [1, 2, 3], [17, 18, 25, 47, 48]):
        session.length = 0
        for end in ends:
            logits = session.feed(TEXT[session.length : end])
            np.testing.assert_allclose(logits, expected[end - 1], atol=1e-5)


def test_all_logits_of_a_composed_model_with_tied_weights(weights):
    config = dataclasses.replace(CONFIG, tie_word_embeddings=True)
    tied = {name: array for name, array in weights.items() if name != "lm_head.weight"}
    staged = llama_model.stage(config, composed=True, all_logits=True)
    assert bodies(staged) == 1
    assert {type.dtype for type in staged.weights.values()} == {DType.bfloat16}
    session = Session(config, staged.compile(tied))
    logits = np.concatenate([session.feed(part) for part in (TEXT[:9], TEXT[9:10], TEXT[10:])])
    assert logits.dtype == np.float32
    np.testing.assert_allclose(logits, reference_logits(tied, TEXT), atol=1e-5)
    assert list(session.generate(TEXT[:45])) == reference_tokens(tied, TEXT[:45], 4)


def test_resuming_feeds_only_what_the_cache_lacks(weights, run):
    fed = []

    def counted(tokens, start, caches):
        fed.append(len(tokens))
        return run(tokens, start, caches)

    session = Session(CONFIG, counted)
    for prompt in (TEXT[:10], TEXT[:15], TEXT[:15], TEXT[:4] + TEXT[20:23]):
        assert [next(session.resume(prompt))] == reference_tokens(weights, prompt, 1)
    assert fed == [10, 5, 1, 3]


def test_any_stop_token_ends_the_text(weights, run):
    tokens = reference_tokens(weights, TEXT[:5], 6)
    config = dataclasses.replace(CONFIG, eos_token_id=[255, tokens[-1]])
    expected = itertools.takewhile(lambda token: token != tokens[-1], tokens)
    assert list(Session(config, run).generate(TEXT[:5])) == list(expected)


def test_a_chat_forgets_its_oldest_turns_but_not_its_instructions(weights, folder, run):
    instructions = [{"role": "system", "content": "Hi"}]
    chat = Chat(Session(CONFIG, run), byte_tokenizer(), ChatTemplate(folder), instructions)
    _, second, third = ("".join(chat.reply(text, 4)) for text in ("first", "second", "third one"))
    assert third == reference_reply(weights, f"^s:Hi;u:second;a:{second};u:third one;a:")
    with pytest.raises(ValueError, match="context holds 48"):
        list(chat.reply("x" * 48, 4))
    assert [turn["content"] for turn in chat.history] == ["second", second, "third one", third]


def test_the_script_holds_a_conversation(weights, folder):
    first = reference_reply(weights, "^u:Hé;a:")
    second = reference_reply(weights, f"^u:Hé;a:{first};u:Why?;a:")
    finished = run_example("chat.py", "--model", folder, "--tokens", 4, typed="Hé\n\nWhy?\n")
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.endswith(f"You: Hé\nModel: {first}\n\nYou: Why?\nModel: {second}\n\n")


@pytest.mark.sweep
def test_the_script_answers_several_messages_at_once(folder):
    def printed(*arguments):
        options = "--model", folder, "--tokens", 6, "--top-k", 20, "--cache", "int8"
        return run_example("chat.py", *options, *arguments).stdout.partition("You: ")[2]

    first, second = printed("--seed", 3, "Hi"), printed("--seed", 4, "Why not?")
    assert printed("--seed", 3, "--parallel", "Hi", "Why not?") == f"{first}You: {second}"


@pytest.mark.parametrize(
    "settings",
    [
        {"torch_dtype": "float16", "rope_theta": 5.0, "rope_scaling": None},
        {"dtype": "float16", "rope_parameters": {"rope_type": "default", "rope_theta": 5.0}},
    ],
)
def test_old_and_new_configurations_are_read(tmp_path, settings):
    config = llama_model.Config.read(write_settings(tmp_path, config=settings))
    assert config == llama_model.Config(dtype="float16", rope_theta=5.0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gpt2"}, "model_type must be 'llama'"),
        ({"rope_scaling": {"factor": 8}}, "rope_scaling must be None"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "rope_type must be 'default'"),
        ([], "JSON object"),
    ],
)
def test_other_architectures_are_refused(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        llama_model.Config.read(write_settings(tmp_path, config=settings))


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "no chat template"), ("{% if", "failed"), ("{{ raise_exception('Why') }}", "Why")],
)
def test_a_bad_chat_template_is_reported(tmp_path, template, message):
    write_settings(tmp_path, tokenizer_config={"chat_template": template})
    with pytest.raises(ValueError, match=message):
        ChatTemplate(tmp_path).render([])
