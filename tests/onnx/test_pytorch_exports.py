"""Small models of `transformers`, through both of PyTorch's exporters, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import stagec.onnx
from benchmarks.workloads.onnx_exports import EXPORTERS, FAMILIES, export
from tests.onnx.texts import by_onnx_runtime, op_counts

pytestmark = pytest.mark.download

_LAYERS = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
_TEXT = {"vocab_size": 99, "intermediate_size": 64, **_LAYERS}
_WHISPER = {"d_model": 24, "encoder_layers": 3, "decoder_layers": 1, "max_source_positions": 20}
MODELS = {
    "ResNetForImageClassification": ("ResNet-50", {"hidden_sizes": [16, 32], "depths": [2, 2]}),
    "BertModel": ("BERT", _TEXT),
    "ViTForImageClassification": ("ViT", {"image_size": 32, "intermediate_size": 64, **_LAYERS}),
    "WhisperModel": ("Whisper encoder", _WHISPER),
    "GPT2LMHeadModel": ("GPT-2", {"vocab_size": 99, **_LAYERS}),
    "LlamaForCausalLM": ("GPT-2", {"num_key_value_heads": 2, **_TEXT}),
}


def assert_matches(graph, model, feeds):
    for ours, theirs in zip(graph.run(feeds), by_onnx_runtime(model, feeds), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max())


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("architecture", MODELS)
def test_an_exported_model(architecture, exporter, tmp_path):
    import torch
    import transformers

    (name, settings), kind = MODELS[architecture], getattr(transformers, architecture)
    family, config, path = FAMILIES[name], kind.config_class(**settings), tmp_path / "model.onnx"
    torch.manual_seed(0)
    with torch.no_grad():
        export(family, kind(config).eval(), exporter, path)
    graph = stagec.onnx.load(path)
    assert len(graph.kv_cache_info()) == (3 if name == "GPT-2" else 0)
    optimized = graph.copy()
    optimized.optimize()
    counts = op_counts(optimized)
    assert name == "ResNet-50" or (counts["Call"] >= 3 and not counts["Softmax"])
    graph.finalize()
    for sizes in ((3, 9), (1, 1)):
        assert_matches(graph, onnx.load(path), family.feeds(config, *sizes))


def test_minilm_as_published():
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    graph = stagec.onnx.load(path)
    graph.finalize()
    tokens = np.random.default_rng(0).integers(1000, 30_000, (2, 11))
    mask = (np.arange(11) < [[11], [6]]).astype(np.int64)
    feeds = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * mask}
    assert_matches(graph, onnx.load(path), feeds)
