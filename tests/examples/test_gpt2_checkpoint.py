"""The real GPT-2 against transformers. PyTorch is imported only when these tests are selected."""

import itertools

import numpy as np
import pytest

from examples import decoding, gpt2_model
from examples.hub import model_folder

pytestmark = pytest.mark.download

PROMPT = "The most important job of a compiler is"


@pytest.fixture(scope="module")
def folder():
    return model_folder("openai-community/gpt2")


@pytest.fixture(scope="module")
def reference(folder):
    import transformers

    return transformers.GPT2LMHeadModel.from_pretrained(folder).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def encode(folder):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return lambda text: tokenizer.encode(text).ids


@pytest.fixture(scope="module", params=[decoding.builtin_attention, decoding.composed_attention])
def session(request, folder):
    config = gpt2_model.Config.read(folder)
    staged = gpt2_model.stage(config, request.param)
    return decoding.Session(config, staged.compile(gpt2_model.read_weights(folder)))


@pytest.mark.parametrize("length", [1, 7, 128, 1024])
def test_logits(session, reference, encode, length):
    import torch

    tokens = encode(f"{PROMPT} to be right. " * 100)[:length]
    expected = reference(torch.tensor([tokens]), logits_to_keep=1).logits[0, 0].numpy()
    session.length = 0
    np.testing.assert_allclose(session.feed(tokens), expected, rtol=0, atol=1e-3)
    assert session.length == length


def test_greedy_tokens(session, reference, encode):
    import torch

    prompt = encode(PROMPT)
    text = reference.generate(torch.tensor([prompt]), max_new_tokens=32, do_sample=False)
    generated = list(itertools.islice(session.generate(prompt), 32))
    assert len(generated) == 32
    assert prompt + generated == text[0].tolist()


def test_pytorch_parameters_are_accepted_as_weights():
    import torch

    from stagec import compilation, nn

    theirs = torch.nn.Sequential(
        torch.nn.Conv2d(2, 4, 2, padding="same"),
        torch.nn.BatchNorm2d(4),
        torch.nn.RMSNorm(5),
        torch.nn.Linear(5, 3),
    ).eval()
    ours = nn.Sequential(
        nn.Conv2d(2, 4, 2, padding="same"), nn.BatchNorm2d(4), nn.RMSNorm(5), nn.Linear(5, 3)
    )
    x = torch.linspace(-1, 1, 50).reshape(1, 2, 5, 5)
    run = compilation.compile(ours, weights=theirs.state_dict(keep_vars=True))(x)
    np.testing.assert_allclose(run(x), theirs(x).detach().numpy(), atol=1e-5)
