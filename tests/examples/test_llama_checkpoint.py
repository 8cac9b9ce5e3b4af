"""The real SmolLM2 against transformers, which computes in float32."""

import dataclasses
import itertools

import numpy as np
import pytest

from examples import llama_model
from examples.chat import Chat
from examples.chat_template import ChatTemplate
from examples.decoding import Session
from examples.hub import model_folder
from examples.script import read_tokenizer

pytestmark = pytest.mark.download


@pytest.fixture(scope="module")
def folder():
    return model_folder("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def reference(folder):
    import transformers

    model = transformers.LlamaForCausalLM.from_pretrained(folder, dtype="float32")
    return model.eval().requires_grad_(False)


@pytest.fixture(scope="module")
def text(folder):
    return read_tokenizer(folder).encode("A compiler must first of all be right. " * 200).ids


def start_session(folder, **options):
    config = dataclasses.replace(llama_model.Config.read(folder), max_position_embeddings=1024)
    staged = llama_model.stage(config, **options)
    return Session(config, staged.compile(llama_model.read_weights(folder)))


@pytest.fixture(scope="module", params=[False, True], ids=["builtin", "composed"])
def session(request, folder):
    return start_session(folder, composed=request.param)


@pytest.mark.parametrize("length", [1, 7, 128, 1024])
def test_logits(session, reference, text, length):
    import torch

    expected = reference(torch.tensor([text[:length]]), logits_to_keep=1).logits[0, 0].numpy()
    session.length = 0
    np.testing.assert_allclose(session.feed(text[:length]), expected, rtol=0, atol=1e-3)


def test_all_logits(folder, reference, text):
    import torch

    expected = reference(torch.tensor([text[:50]])).logits[0].numpy()
    logits = start_session(folder, all_logits=True).feed(text[:50])
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)


def test_greedy_tokens(session, reference, text):
    import torch

    expected = reference.generate(torch.tensor([text[:4]]), max_new_tokens=32, do_sample=False)
    generated = list(itertools.islice(session.generate(text[:4]), 32))
    assert text[:4] + generated == expected[0].tolist()


def test_a_chat_of_several_turns(folder, session, reference):
    import transformers

    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    chat = Chat(session, read_tokenizer(folder), ChatTemplate(folder))
    turns = []
    for message in ("What is the capital of France?", "And of Italy? 🙂"):
        turns.append({"role": "user", "content": message})
        prompt = theirs.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        tokens = reference.generate(**prompt, max_new_tokens=24, do_sample=False)
        answer = theirs.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
        assert "".join(chat.reply(message, 24)) == answer
        turns.append({"role": "assistant", "content": answer})
    assert "Paris" in turns[1]["content"]
