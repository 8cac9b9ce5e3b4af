"""The real MiniLM against transformers."""

import numpy as np
import pytest

from examples import minilm_model
from examples.hub import model_folder
from examples.minilm import SENTENCES, padded_batch

pytestmark = pytest.mark.download


@pytest.mark.parametrize("composed", [False, True])
def test_sentence_vectors(composed):
    import torch
    import transformers

    folder = model_folder("sentence-transformers/all-MiniLM-L6-v2")
    reference = transformers.BertModel.from_pretrained(folder).eval().requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    config = minilm_model.Config.read(folder)
    run = minilm_model.stage(config, composed=composed).compile(minilm_model.read_weights(folder))

    for sentences in (["Héllo"], SENTENCES, ["", "More than the model reads. " * 100]):
        batch = tokenizer(
            sentences, padding=True, truncation=True, max_length=256, return_tensors="pt"
        )
        states = reference(**batch).last_hidden_state * batch["attention_mask"][:, :, None]
        expected = torch.nn.functional.normalize(states.sum(1)).numpy()
        vectors = run(*padded_batch(folder, config, sentences))
        np.testing.assert_allclose(vectors, expected, rtol=0, atol=1e-5)
