"""Many conversations of a tiny Llama in one batch, and the draws of their tokens."""

import dataclasses
import itertools

import numpy as np
import pytest

from examples import llama_model
from examples.batching import Batch, stage_batch
from examples.generation import Rules
from examples.sampling import Draws, Sampling, sample
from stagec import Dim, TensorType, compilation
from tests.examples.checkpoints import random_weights
from tests.examples.configs import LLAMA
from tests.examples.test_llama import TEXT, reference_logits

CONFIG = dataclasses.replace(LLAMA, rules=Rules(repetition_penalty=1.3, no_repeat_ngram_size=2))
MODEL = llama_model.Llama(CONFIG)
WEIGHTS = random_weights(MODEL)
SAMPLINGS = [Sampling(), Sampling(1.5, seed=1), Sampling(0.8, 5, seed=2), Sampling(1, 0, 0.5, 3)]
PROMPTS = [TEXT[:9], TEXT[9:10], TEXT[:44], TEXT[20:26]]


@pytest.fixture(scope="module")
def run():
    return stage_batch(MODEL, CONFIG).compile(WEIGHTS)


def take(reply, count):
    return list(itertools.islice(reply, count))


def likeliest(prompt, count):
    text = list(prompt)
    for _ in range(count):
        text.append(CONFIG.rules.choose(reference_logits(WEIGHTS, text)[-1], text, len(prompt), ()))
    return text[len(prompt) :]


def test_conversations_join_and_leave_and_get_the_tokens_they_would_alone(run):
    cases = list(zip(SAMPLINGS, PROMPTS, strict=True))
    alone = [take(Batch(CONFIG, run, 1).join(how).resume(prompt), 8) for how, prompt in cases]
    assert alone[0] == likeliest(PROMPTS[0], 8)
    assert len(alone[2]) == 5, "the context is full"
    shapes = []

    def counted(tokens, *others):
        shapes.append(tokens.shape)
        return run(tokens, *others)

    batch = Batch(CONFIG, counted, 3)
    first, second, third = (batch.join(how) for how in SAMPLINGS[:3])
    replies = [each.resume(x) for each, x in zip((first, second, third), PROMPTS, strict=False)]
    made = [take(reply, count) for reply, count in zip(replies, (2, 2, 8), strict=True)]
    batch.leave(second)
    assert take(batch.join(SAMPLINGS[3]).resume(PROMPTS[3]), 8) == alone[3]
    assert [made[0] + take(replies[0], 6), made[1], made[2]] == [alone[0], alone[1][:2], alone[2]]
    assert shapes == [(1, 9), (1, 1), (1, 1), (2, 1), (1, 44), *[(3, 1)] * 4, (1, 6), *[(2, 1)] * 7]


def test_a_later_turn_reads_only_what_the_cache_lacks(run):
    conversation = Batch(CONFIG, run, 1).join()
    prompt = [*TEXT[:9], *take(conversation.resume(TEXT[:9]), 3), *TEXT[:4]]
    assert conversation.cached == 11
    assert take(conversation.resume(prompt), 3) == likeliest(prompt, 3)


def test_misuse_is_reported(run):
    batch = Batch(CONFIG, run, 1)
    conversation = batch.join()
    with pytest.raises(ValueError, match="room for 1"):
        batch.join()
    next(reply := conversation.resume([1]))
    with pytest.raises(ValueError, match="still replying"):
        next(conversation.resume([2]))
    batch.leave(conversation)
    with pytest.raises(ValueError, match="has left"):
        next(reply)
    for wrong in ({"temperature": -1}, {"temperature": np.nan}, {"top_p": 0}, {"top_k": -1}):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            Sampling(**wrong)


@pytest.mark.sweep
@pytest.mark.parametrize("composed", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8"])
def test_a_narrow_cache_gives_nearly_the_likeliest_tokens(dtype, composed):
    run = stage_batch(llama_model.Llama(LLAMA, composed), LLAMA, dtype).compile(WEIGHTS)
    batch = Batch(LLAMA, run, 2, dtype)
    prompts = TEXT[:9], TEXT[9:12]
    steps = take(zip(*(batch.join().resume(prompt) for prompt in prompts), strict=True), 12)
    for prompt, tokens in zip(prompts, zip(*steps, strict=True), strict=True):
        logits = reference_logits(WEIGHTS, [*prompt, *tokens])[len(prompt) - 1 : -1]
        assert (logits.max(1) - logits[range(12), tokens]).max() < 0.03 * logits.std()


@pytest.mark.sweep
def test_logits_that_are_not_finite_disturb_no_other_row():
    batch = Dim("batch")
    run = compilation.compile(sample)(TensorType("float32", [batch, 3]), Draws.types(batch, 3))
    logits = np.float32([[np.nan, 1, 2], [0, np.inf, 1], [-np.inf] * 3, [0, 0, 99]])
    _, infinite, _, ordinary = run(logits, Draws.of([Sampling(1)] * 4, range(4), 3)).to_numpy()
    assert (infinite, ordinary) == (1, 2)


def test_tokens_are_drawn_with_their_probabilities():
    batch, count = Dim("batch"), 1000
    run = compilation.compile(sample)(TensorType("float32", [batch, 5]), Draws.types(batch, 5))
    odds = np.array([1, 8, 0, 4, 2])
    logits = np.tile(np.log(odds, out=np.full(5, -np.inf), where=odds > 0), (count, 1))
    for sampling, expected in [
        (Sampling(), [0, 1, 0, 0, 0]),
        (Sampling(1), odds),
        (Sampling(0.5), odds**2),
        (Sampling(1, top_k=3), [0, 8, 0, 4, 2]),
        (Sampling(1, top_p=0.85), [0, 8, 0, 4, 2]),
        (Sampling(1, top_k=3, top_p=0.85), [0, 8, 0, 4, 0]),
    ]:
        *rows, _, ranks = Draws.of([sampling], [0], 5)
        evenly = np.linspace(1, 0, count, endpoint=False)[:, None]
        draws = Draws(*(row.repeat(count, 0) for row in rows), evenly, ranks)
        drawn = np.bincount(run(logits.astype(np.float32), draws).to_numpy(), minlength=5)
        np.testing.assert_allclose(drawn, count * np.divide(expected, sum(expected)), atol=1.01)
        assert not drawn[np.equal(expected, 0)].any()
