"""llama.cpp and stagec do the same work in their race. It needs the extra `bench`."""

import numpy as np
import pytest

from benchmarks.peers import gguf_files, llama_cpp
from benchmarks.workloads import llamas
from stagec import Quantization

pytestmark = pytest.mark.sweep

SETTINGS = {
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 512,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
PROMPTS = [[5, 9, 33], [60, 7, 7, 12, 41, 3]]


def replies(texts):
    """Three tokens for each of `PROMPTS`."""
    for number, prompt in enumerate(PROMPTS):
        texts.read(number, prompt)
    tokens = [texts.next_tokens]
    for _ in range(2):
        texts.step()
        tokens.append(texts.next_tokens)
    return np.transpose(tokens).tolist()


def test_both_give_the_same_logits_and_continue_each_text_by_them(tmp_path, monkeypatch):
    pytest.importorskip("llama_cpp")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("STAGEC_NUM_THREADS", "1")
    llamas.write_random(SETTINGS, folder := tmp_path / "model")
    ours = llamas.Model(folder, Quantization("int8", activations=True), context=32)
    theirs = llama_cpp.Model(gguf_files.quantized(folder, "Q8_0"))
    assert ours.weight_bytes == pytest.approx(theirs.weight_bytes, rel=0.1)

    read, their_texts = ours.reader(), llama_cpp.Texts(theirs, 2, 32, flash_attention=True)
    expected = read(PROMPTS[1])
    allowed = 0.03 * np.abs(expected).max()
    np.testing.assert_allclose(their_texts.all_logits(PROMPTS[1]), expected, atol=allowed)
    for texts in (llamas.Texts(ours, 2), their_texts):
        for prompt, reply in zip(PROMPTS, replies(texts), strict=True):
            logits = read(prompt + reply[:-1])[-len(reply) :]
            assert (logits[range(len(reply)), reply] >= logits.max(1) - allowed).all()
