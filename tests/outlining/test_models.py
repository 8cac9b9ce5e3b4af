"""Flat models get one body for each kind of layer, and launch the kernels that they did before."""

import pytest

from stagec.compiler.passes.outline import outline
from tests.outlining import models
from tests.outlining.harness import checked_outline, launches, relisted, site_counts

#: Each model, with the number of sites of each body.
MODELS = {
    models.gpt2: [4],
    models.gpt2_by_hand: [4],
    models.llama: [4],
    models.llama_by_hand: [4],
    models.bert: [4],
    models.bert_by_hand: [4],
    # The first block of a stage has a convolution in its shortcut.
    models.resnet: [3, 3],
    models.past_and_present: [4],
    models.whisper: [5, 4],
    models.two_towers: [4, 4],
    models.alternating: [4],
    models.scaled_by_depth: [4],
    models.arrays_for_weights: [4],
    models.side_heads: [4],
}


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.__name__)
def test_layers_share_a_body_at_no_cost_in_any_order_of_nodes(model):
    module = model()
    shared = checked_outline(module)
    assert site_counts(shared.entry) == MODELS[model]
    assert launches(shared) == launches(module)
    assert site_counts(outline(relisted(module, 0)).entry) == MODELS[model]
    assert outline(shared) is shared
