"""The real T5 and FLAN-T5 against transformers."""

import numpy as np
import pytest

from examples import script, t5_model
from examples.hub import model_folder
from examples.t5 import TEXTS

pytestmark = pytest.mark.download

#: It is longer than the farthest distance that has a bucket of its own.
LONG_TEXT = "summarize: " + " ".join(f"On day {day}, it rained in the hills." for day in range(16))


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_logits_and_greedy_tokens(name):
    import torch
    import transformers

    folder = model_folder(name)
    reference = transformers.T5ForConditionalGeneration.from_pretrained(folder)
    reference.eval().requires_grad_(False)
    config, weights = t5_model.Config.read(folder), t5_model.read_weights(folder)
    programs = t5_model.stage_encoder(config), t5_model.stage_decoder(config)
    session = t5_model.Session(config, *(staged.compile(weights) for staged in programs))
    tokens, mask = script.padded_batch(script.read_tokenizer(folder), [*TEXTS, LONG_TEXT])
    batch = {"input_ids": torch.tensor(tokens), "attention_mask": torch.tensor(mask)}

    answers = reference.generate(**batch, max_new_tokens=24, do_sample=False, num_beams=1)
    assert (
        np.transpose(list(session.generate(tokens, mask, 24))).tolist() == answers[:, 1:].tolist()
    )

    expected = reference(**batch, decoder_input_ids=answers).logits.numpy()
    session.start(tokens, mask, answers.shape[1])
    logits = np.stack([session.feed(column) for column in answers.numpy().T], axis=1)
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)
