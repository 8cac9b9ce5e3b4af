"""A decoder that was written for one text, run on several at different positions."""

import numpy as np
import pytest

from examples import gpt2_model
from examples.decoding import LayerCache, Session
from stagec import BufferType, TensorType, compilation, vmap
from tests.batching.helpers import op_names
from tests.examples.checkpoints import random_weights
from tests.examples.configs import GPT2 as CONFIG
from tests.helpers import assert_close


@pytest.mark.sweep
def test_each_text_has_its_own_cache_and_position():
    model = gpt2_model.GPT2(CONFIG)
    weights = random_weights(model)
    texts = np.random.default_rng(0).integers(CONFIG.vocab_size, size=(3, 6))
    buffer = BufferType("float32", ["batch", *CONFIG.cache_shape])
    staged = compilation.stage(vmap(model))(
        TensorType("int64", ["batch", "count"]),
        TensorType("int64", ["batch"]),
        [LayerCache(buffer, buffer)] * CONFIG.layer_count,
    )
    assert op_names(staged).count("attention") == 1

    run, single = staged.compile(weights), gpt2_model.stage(CONFIG).compile(weights)
    memory = np.zeros((CONFIG.layer_count, 2, 3, *CONFIG.cache_shape), np.float32)
    caches, positions = list(map(LayerCache._make, memory)), np.array([5, 1, 3])
    run(texts[:, :5], np.zeros(3, np.int64), caches)
    logits = run(texts[:, 5:], positions, caches).to_numpy()
    for text, position, actual in zip(texts, positions, logits, strict=True):
        assert_close(actual, Session(CONFIG, single).feed([*text[:position], text[5]]))
