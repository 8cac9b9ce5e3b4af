"""Architectures of many families, at their real widths and with fewer layers.

The sizes are a mix of powers of two and others, as a kernel may suit only one of the two kinds.
"""

from __future__ import annotations

from typing import Any

from benchmarks.workloads.random_models import Architecture, Shape


def _text(model: str, options: dict[str, Any], small: Shape, large: Shape) -> Architecture:
    return Architecture("text", model, options, small, large, ("tokens", "attention_mask"))


def _images(size: int, batch: int = 1) -> Shape:
    return batch, 3, size, size


def _transformer(layers: int, width: int, heads: int, feed_forward: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "intermediate_size": feed_forward,
    }


_BASE = _transformer(2, 768, 12, 3072)
_DECODER = {"vocab_size": 10_000, "use_cache": False}

#: The architectures that stagec's kernels may be tuned to.
TUNED = {
    "ConvNeXt": Architecture(
        "vision",
        "ConvNextModel",
        {"depths": [1, 1, 3, 1], "layer_scale_init_value": 0.5},
        _images(128),
        _images(224, batch=3),
    ),
    "MobileNetV2": Architecture(
        "vision", "MobileNetV2Model", {"tf_padding": False}, _images(224), _images(256, batch=4)
    ),
    "RegNet": Architecture(
        "vision", "RegNetModel", {"depths": [1, 1, 2, 1]}, _images(128), _images(224, batch=3)
    ),
    "Swin": Architecture(
        "vision", "SwinModel", {"depths": [2, 2, 2, 1]}, _images(224), _images(224, batch=3)
    ),
    "DETR": Architecture(
        "detection",
        "DetrForObjectDetection",
        {
            "backbone_config": {
                "model_type": "resnet",
                "depths": [1, 1, 1, 1],
                "out_features": ["stage4"],
            },
            "encoder_layers": 2,
            "decoder_layers": 2,
            "num_labels": 91,
        },
        _images(256),
        (1, 3, 480, 640),
    ),
    "YOLO": Architecture(
        "detection",
        "networks.Yolo",
        {"widths": [32, 64, 128, 256, 512], "classes": 80},
        _images(256),
        (1, 3, 480, 640),
    ),
    "SegFormer": Architecture(
        "segmentation",
        "SegformerForSemanticSegmentation",
        {"depths": [1, 1, 1, 1], "num_labels": 150},
        _images(224),
        _images(512),
    ),
    "U-Net": Architecture(
        "segmentation",
        "networks.UNet",
        {"widths": [64, 128, 256], "classes": 21},
        _images(64),
        _images(136),
    ),
    "DDPM U-Net": Architecture(
        "diffusion",
        "networks.DiffusionUNet",
        {"channels": 3, "widths": [128, 256, 256]},
        _images(32),
        _images(72),
        inputs=("x", "time"),
        fixed_shapes={"time": (1,)},
    ),
    "VAE decoder": Architecture(
        "diffusion",
        "networks.LatentDecoder",
        {"widths": [512, 256, 128]},
        (1, 4, 9, 9),
        (1, 4, 32, 32),
    ),
    "Wav2Vec2": Architecture("audio", "Wav2Vec2Model", _BASE, (1, 16_000), (1, 65_536)),
    "Whisper encoder": Architecture(
        "audio",
        "WhisperModel",
        {"encoder_layers": 1, "decoder_layers": 0},
        (1, 80, 3000),
        (2, 80, 3000),
        part="encoder",
    ),
    "HiFi-GAN": Architecture(
        "audio",
        "SpeechT5HifiGan",
        {"resblock_kernel_sizes": [3, 7], "resblock_dilation_sizes": [[1, 3], [1, 5]]},
        (1, 16, 80),
        (1, 100, 80),
    ),
    "DAC decoder": Architecture(
        "audio",
        "DacModel",
        {"downsampling_ratios": [4, 8], "hidden_size": 1024, "decoder_hidden_size": 768},
        (1, 1024, 25),
        (1, 1024, 128),
        part="decoder",
    ),
    "RoBERTa": _text("RobertaModel", _BASE | {"vocab_size": 10_000}, (1, 32), (4, 129)),
    "T5 encoder": _text("T5EncoderModel", {"num_layers": 2, **_DECODER}, (1, 33), (4, 256)),
    "Llama": _text(
        "LlamaForCausalLM",
        _transformer(2, 960, 15, 2560) | {"num_key_value_heads": 5, **_DECODER},
        (1, 17),
        (1, 256),
    ),
    "OPT": _text("OPTForCausalLM", {"num_hidden_layers": 2, **_DECODER}, (1, 16), (1, 257)),
    "LSTM": Architecture(
        "recurrent",
        "networks.Recurrent",
        {"cell": "LSTM", "width": 650, "scores": 10_000},
        (1, 35),
        (8, 64),
        inputs=("tokens",),
    ),
    "CRNN": Architecture(
        "recurrent", "networks.Crnn", {"letters": 37}, (1, 1, 32, 100), (8, 1, 32, 256)
    ),
}

#: These show whether a fix carries over to other models. Never tune a kernel to one of them.
HELD_OUT = {
    "EfficientNet": Architecture(
        "vision",
        "EfficientNetModel",
        {"width_coefficient": 1.0, "depth_coefficient": 0.5, "hidden_dim": 1280},
        _images(224),
        _images(256, batch=4),
    ),
    "ViT": Architecture("vision", "ViTModel", _BASE, _images(224), _images(224, batch=3)),
    "YOLOS": Architecture(
        "detection",
        "YolosForObjectDetection",
        _transformer(2, 384, 6, 1536) | {"image_size": [256, 256], "num_labels": 91},
        _images(256),
        _images(256, batch=5),
    ),
    "DeepLabV3": Architecture(
        "segmentation",
        "MobileNetV2ForSemanticSegmentation",
        {"output_stride": 8, "tf_padding": False, "num_labels": 21},
        _images(128),
        _images(385),
    ),
    "Latent U-Net": Architecture(
        "diffusion",
        "networks.DiffusionUNet",
        {"channels": 4, "widths": [320, 640], "heads": 8, "prompt_width": 768},
        (1, 4, 16, 16),
        (1, 4, 36, 36),
        inputs=("x", "time", "prompt"),
        fixed_shapes={"time": (1,), "prompt": (1, 77, 768)},
    ),
    "Conformer": Architecture(
        "audio",
        "Wav2Vec2BertModel",
        _transformer(1, 1024, 16, 4096),
        (1, 50, 160),
        (1, 512, 160),
    ),
    "EnCodec decoder": Architecture(
        "audio", "EncodecModel", {}, (1, 128, 32), (1, 128, 225), part="decoder"
    ),
    "DeBERTa": _text(
        "DebertaV2Model",
        _BASE
        | {
            "vocab_size": 10_000,
            "relative_attention": True,
            "position_buckets": 256,
            "pos_att_type": ["p2c", "c2p"],
        },
        (1, 31),
        (4, 128),
    ),
    "GPT-NeoX": _text("GPTNeoXForCausalLM", _BASE | _DECODER, (1, 32), (1, 255)),
    "GRU": Architecture(
        "recurrent",
        "networks.Recurrent",
        {"cell": "GRU", "width": 256, "scores": 50, "bidirectional": True},
        (1, 32),
        (15, 129),
        inputs=("tokens",),
    ),
}
