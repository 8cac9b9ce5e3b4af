"""Architectures of `transformers`, tiny and with random weights, and inputs for them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

Feeds = dict[str, np.ndarray]

#: The batch and the scale of each of the three sizes that a model is run at.
SIZES = ((2, 3), (3, 5), (1, 2))
_VOCABULARY = 96

#: A config gets each of these settings that it has.
_SMALL: dict[str, Any] = {
    name: value
    for value, names in [
        (_VOCABULARY, "vocab_size decoder_vocab_size"),
        (64, "intermediate_size ffn_dim d_ff d_inner n_inner hidden_dim dff ffn_hidden_size"),
        (64, "encoder_ffn_dim decoder_ffn_dim intermediate_size_mlp dense_intermediate_size"),
        (32, "hidden_size d_model n_embd dim emb_dim embedding_size word_embed_proj_dim"),
        (32, "pooler_hidden_size pooler_output_size projection_dim attention_hidden_size"),
        (32, "input_embedding_size output_embedding_size"),
        (16, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
        (16, "kv_lora_rank q_lora_rank"),
        (8, "head_dim d_kv d_head v_head_dim kv_channels"),
        (4, "qk_rope_head_dim qk_nope_head_dim rotary_dim"),
        (4, "num_attention_heads n_head n_heads num_heads"),
        (4, "encoder_attention_heads decoder_attention_heads"),
        (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
        (2, "num_key_value_heads num_experts_per_tok moe_k"),
        (2, "num_hidden_layers n_layer n_layers num_layers"),
        (2, "encoder_layers decoder_layers num_decoder_layers"),
        (1, "n_group topk_group first_k_dense_replace pad_token_id bos_token_id"),
        (2, "eos_token_id decoder_start_token_id"),
        (6, "sliding_window"),
    ]
    for name in names.split()
}


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _tokens(batch: int, length: int) -> np.ndarray:
    return np.random.default_rng(length).integers(3, _VOCABULARY, (batch, length))


def text(batch: int, scale: int) -> Feeds:
    """Tokens, of which each row has fewer than the one before."""
    length = 2 * scale + 1
    mask = np.arange(length) < length - np.arange(batch)[:, None]
    return {"input_ids": _tokens(batch, length), "attention_mask": mask.astype(np.int64)}


def bare_text(batch: int, scale: int) -> Feeds:
    return {"input_ids": _tokens(batch, 2 * scale + 1)}


def translation(batch: int, scale: int) -> Feeds:
    return text(batch, scale) | {"decoder_input_ids": _tokens(batch, scale + 1)}


def fixed_images(batch: int, scale: int) -> Feeds:
    return {"pixel_values": _normal(batch, 3, 32, 32)}


def images(batch: int, scale: int) -> Feeds:
    return {"pixel_values": _normal(batch, 3, 32 * scale, 32 * scale + 32)}


def images_and_text(batch: int, scale: int) -> Feeds:
    return text(batch, scale) | fixed_images(batch, scale)


def sounds(batch: int, scale: int) -> Feeds:
    return {"input_values": _normal(batch, 211 * scale)}


def mono_sounds(batch: int, scale: int) -> Feeds:
    return {"input_values": _normal(batch, 1, 211 * scale)}


def transcription(batch: int, scale: int) -> Feeds:
    return {"input_features": _normal(batch, 80, 40), "decoder_input_ids": _tokens(batch, scale)}


class Architecture(NamedTuple):
    """The inputs for a batch and a scale, and the settings that `_SMALL` does not give."""

    feeds: Callable[[int, int], Feeds]
    settings: Mapping[str, Any] = {}


def _alike(names: str, feeds: Callable[[int, int], Feeds], **settings: Any) -> dict[str, Any]:
    return dict.fromkeys(names.split(), Architecture(feeds, settings))


_PATCHES = {"image_size": 32, "patch_size": 8}
_TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
_TOWER |= {"num_attention_heads": 4}
_STAGES = {"hidden_sizes": [16, 32], "depths": [1, 2]}
_SPEECH = {"conv_dim": [16, 16], "conv_stride": [5, 2], "conv_kernel": [10, 3]}
_SPEECH |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
_PYRAMID = {"num_encoder_blocks": 2, "sr_ratios": [2, 1], "patch_sizes": [7, 3], "strides": [4, 2]}
_PYRAMID |= {"num_attention_heads": [1, 2], "mlp_ratios": [2, 2], **_STAGES}

#: By `model_type`.
ARCHITECTURES: dict[str, Architecture] = {
    **_alike(
        """albert bert bert-generation camembert convbert data2vec-text deberta deberta-v2
        distilbert electra ernie eurobert flaubert ibert megatron-bert mpnet nomic_bert rembert
        roberta roberta-prelayernorm roformer splinter xlm xlm-roberta xlm-roberta-xl xlnet
        layoutlm clip_text_model""",
        text,
    ),
    **_alike("squeezebert", text, q_groups=2, k_groups=2, v_groups=2),
    **_alike("luke", text, entity_vocab_size=8),
    **_alike("mobilebert", text, intra_bottleneck_size=16),
    **_alike("modernbert", text, local_attention=4, cls_token_id=1, sep_token_id=2),
    **_alike("big_bird", text, attention_type="original_full", sep_token_id=2),
    **_alike("longformer", text, attention_window=4),
    **_alike("esm", text, mask_token_id=0, position_embedding_type="rotary"),
    **_alike("fnet", bare_text),
    **_alike(
        """apertus arcee biogpt bitnet bloom codegen cohere cohere2 ctrl diffllama ernie4_5 exaone4
        falcon gemma gemma2 gemma3_text glm glm4 gpt2 gpt_bigcode gpt_neox gptj granite helium llama
        ministral mistral mpt nemotron olmo olmo2 olmo3 openai-gpt opt persimmon phi phi3 qwen2
        qwen3 seed_oss smollm3 stablelm starcoder2 xglm""",
        text,
    ),
    **_alike("gpt_neo", text, attention_types=[[["global", "local"], 1]], window_size=4),
    **_alike("granitemoe gpt_oss mixtral olmoe phimoe qwen2_moe qwen3_moe", text),
    **_alike("deepseek_v3", text, num_key_value_heads=4, head_dim=4),
    **_alike("lfm2", text, layer_types=["conv", "full_attention"]),
    **_alike("mamba falcon_mamba", text, state_size=4),
    **_alike("rwkv", bare_text),
    **_alike(
        """bart blenderbot blenderbot-small m2m_100 marian mbart mt5 mvp pegasus plbart t5 umt5""",
        translation,
    ),
    **_alike("longt5", translation, local_radius=3),
    **_alike(
        """beit clip_vision_model data2vec-vision deit ijepa siglip_vision_model vit vit_msn""",
        fixed_images,
        **_PATCHES,
    ),
    **_alike("dinov2 dinov2_with_registers dinov3_vit", images, **_PATCHES),
    **_alike("yolos", images, image_size=[32, 32], patch_size=8, num_detection_tokens=4),
    **_alike("dpt", fixed_images, backbone_out_indices=[0, 1], **_PATCHES),
    **_alike("resnet", images, **_STAGES),
    **_alike("regnet", images, groups_width=8, **_STAGES),
    **_alike("bit", images, num_groups=2, **_STAGES),
    **_alike("convnext convnextv2", images, num_stages=2, **_STAGES),
    **_alike("mobilenet_v1 mobilenet_v2", images, depth_multiplier=0.25),
    **_alike("mobilevitv2", images, width_multiplier=0.125, n_attn_blocks=[1, 1, 1]),
    **_alike(
        "efficientnet", images, width_coefficient=0.125, depth_coefficient=0.2, hidden_dim=160
    ),
    **_alike("segformer glpn", images, **_PYRAMID),
    **_alike("pvt_v2", images, **_PYRAMID),
    **_alike("poolformer", images, num_encoder_blocks=2, **_STAGES),
    **_alike("swin swinv2", images, embed_dim=16, depths=[2, 2], num_heads=[2, 2], window_size=4),
    **_alike("focalnet", images, embed_dim=16, **_STAGES),
    **_alike(
        "clip siglip",
        images_and_text,
        text_config=_TOWER | {"vocab_size": _VOCABULARY, "bos_token_id": 1, "eos_token_id": 2},
        vision_config=_TOWER | _PATCHES,
    ),
    **_alike(
        "data2vec-audio hubert unispeech wav2vec2 wav2vec2-conformer wavlm", sounds, **_SPEECH
    ),
    **_alike("sew", sounds, **_SPEECH),
    **_alike(
        "encodec",
        mono_sounds,
        num_filters=4,
        upsampling_ratios=[4, 2],
        codebook_size=16,
        target_bandwidths=[24.0],
    ),
    **_alike("whisper", transcription, max_source_positions=20, begin_suppress_tokens=None),
}


def build(name: str) -> Any:
    """The base model of an architecture, in evaluation mode, with the same weights each time.

    `transformers` starts biases at zero, norms at one and matrices so small that a mistake in a
    layer would hardly show. So every parameter is drawn anew, as are codebooks and statistics.
    """
    import torch
    import transformers

    kind = transformers.CONFIG_MAPPING[name]
    usual = kind().to_dict()
    settings = {key: value for key, value in _SMALL.items() if key in usual}
    settings = {key: x for key, x in settings.items() if not isinstance(usual[key], list | tuple)}
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(kind(**settings | ARCHITECTURES[name].settings))
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.ndim > 1:
            parameter.data.normal_(std=max(parameter[0].numel(), 1) ** -0.5)
        elif parameter.is_floating_point():
            parameter.data += torch.randn_like(parameter) / 10
    for key, buffer in model.named_buffers():
        if key.endswith(("codebook.embed", "running_mean", "running_var")):
            buffer += torch.rand_like(buffer) / 2
    return model.float().eval().requires_grad_(False)
