"""The tiny Llama as a GGUF file, with the names and the order of rows that llama.cpp has."""

import dataclasses

import gguf
import numpy as np
import pytest

from examples import llama_model
from examples.decoding import Session
from examples.llama_gguf import LlamaFile
from stagec.runtime.weights.block_array import BlockArray
from tests.examples.checkpoints import byte_tokenizer, random_weights
from tests.examples.configs import LLAMA
from tests.examples.scripts import run_example
from tests.kernels.gguf_weights import write_gguf

CONFIG = dataclasses.replace(LLAMA, hidden_size=32, intermediate_size=64, dtype="float32")
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}"


def describe(writer):
    writer.add_context_length(CONFIG.context_length)
    writer.add_embedding_length(CONFIG.hidden_size)
    writer.add_feed_forward_length(CONFIG.intermediate_size)
    writer.add_block_count(CONFIG.layer_count)
    writer.add_head_count(CONFIG.num_attention_heads)
    writer.add_head_count_kv(CONFIG.cached_heads)
    writer.add_key_length(CONFIG.head_size)
    writer.add_layer_norm_rms_eps(CONFIG.rms_norm_eps)
    writer.add_rope_freq_base(CONFIG.rope_theta)
    letters = sorted(byte_tokenizer().get_vocab())[:-2]
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([*letters, "hi", "<s>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * 255 + [gguf.TokenType.CONTROL])
    writer.add_token_merges(["h i"])
    writer.add_bos_token_id(255)
    writer.add_chat_template(TEMPLATE)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A file, and the weights that it stands for."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, CONFIG.layer_count)
    weights, stored = random_weights(llama_model.Llama(CONFIG)), {}
    for name, w in weights.items():
        if w.ndim == 2 and w.shape[1] % 32 == 0:
            w = BlockArray("Q8_0", gguf.quantize(w, gguf.GGMLQuantizationType.Q8_0), w.shape[1])
            weights[name] = np.asarray(w)
        if "q_proj" in name or "k_proj" in name:
            w = w[np.arange(len(w)).reshape(-1, 2, CONFIG.head_size // 2).swapaxes(1, 2).ravel()]
        stored[names.get_name(name if "lm_head" in name else f"model.{name}", [".weight"])] = w
    # Dividing each frequency by one factor is the linear scaling.
    stored["rope_freqs.weight"] = np.full(CONFIG.head_size // 2, 2, np.float32)
    return write_gguf(tmp_path_factory.mktemp("gguf") / "llama.gguf", stored, describe), weights


@pytest.mark.sweep
def test_the_logits_are_those_of_the_checkpoint(model):
    file, scaled = LlamaFile(model[0]), llama_model.RopeScaling(2)
    config, original = file.config(), dataclasses.replace(CONFIG, rope_scaling=scaled)
    logits = [
        Session(each, llama_model.stage(each).compile(weights)).feed([5, 200, 17, 9])
        for each, weights in ((config, file.weights(config)), (original, model[1]))
    ]
    np.testing.assert_allclose(*logits, atol=1e-4)


def test_the_tokenizer_and_the_template_come_from_the_file(model):
    file = LlamaFile(model[0])
    text = file.template().render([{"role": "user", "content": "hi!"}])
    assert file.tokenizer().encode(text).ids == [255, 254, 0]
    assert file.tokenizer().decode([255, 254, 0]) == "hi!"


def test_pieces_are_joined_by_their_scores(tmp_path):
    def describe_pieces(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(["▁", "a", "b", "▁a", "ab", "<0x21>"])
        writer.add_token_scores([-9.0, -9.0, -9.0, -2.0, -1.0, 0.0])
        writer.add_token_types([gguf.TokenType.NORMAL] * 5 + [gguf.TokenType.BYTE])

    tokenizer = LlamaFile(write_gguf(tmp_path / "a.gguf", {}, describe_pieces)).tokenizer()
    assert tokenizer.encode("ab a!").ids == [0, 4, 3, 5]
    assert tokenizer.decode([0, 4, 3, 5]) == "ab a!"


@pytest.mark.sweep
def test_the_chat_takes_the_file(model):
    finished = run_example("chat.py", "--model", model[0], "--activations", "--tokens", 3, "hi")
    assert "Model: " in finished.stdout, finished.stderr
