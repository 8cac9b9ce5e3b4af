"""A tiny ResNet with random weights, against NumPy."""

import dataclasses

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from examples import resnet_model
from stagec import Dim
from tests.examples.checkpoints import random_weights, write_checkpoint
from tests.examples.configs import RESNET as CONFIG
from tests.examples.scripts import run_example


@pytest.fixture(scope="module")
def weights():
    weights = random_weights(resnet_model.ResNet(CONFIG))
    return {name: w**2 + 0.1 if "running_var" in name else w for name, w in weights.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, weights):
    prefixes = {"embedder": "resnet.embedder.", "stages": "resnet.encoder.", "classifier": ""}
    return write_checkpoint(
        tmp_path_factory.mktemp("resnet"),
        {prefixes[name.split(".")[0]] + name: w for name, w in weights.items()},
        config=dataclasses.asdict(CONFIG),
        preprocessor_config={"size": {"shortest_edge": 16}, "crop_pct": 0.8},
    )


def windows(x, size, stride):
    padded = np.pad(x, [(0, 0), (0, 0), (size // 2,) * 2, (size // 2,) * 2])
    return sliding_window_view(padded, (size, size), axis=(2, 3))[:, :, ::stride, ::stride]


def reference_logits(weights, images):
    def conv(x, name, stride=1):
        filters = weights[f"{name}.convolution.weight"]
        x = np.einsum("nchwij,ocij->nohw", windows(x, filters.shape[-1], stride), filters)
        gain, bias, mean, variance = (
            weights[f"{name}.normalization.{part}"][:, None, None]
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        return (x - mean) / np.sqrt(variance + 1e-5) * gain + bias

    x = windows(conv(images.astype(np.float64), "embedder", 2).clip(0), 3, 2).max((-2, -1))
    for stage, index, stride in [(0, 0, 1), (0, 1, 1), (0, 2, 1), (1, 0, 2)]:
        block = f"stages.{stage}.layers.{index}"
        h = conv(conv(x, f"{block}.layer.0").clip(0), f"{block}.layer.1", stride).clip(0)
        residual = x if index else conv(x, f"{block}.shortcut", stride)
        x = (conv(h, f"{block}.layer.2") + residual).clip(0)
    return x.mean((2, 3)) @ weights["classifier.1.weight"].T + weights["classifier.1.bias"]


def test_one_program_serves_every_batch(weights):
    run = resnet_model.stage(CONFIG, (Dim("batch"), 3, 37, 30)).compile(weights)
    for batch in (1, 3):
        images = np.random.default_rng(batch).normal(size=(batch, 3, 37, 30)).astype(np.float32)
        np.testing.assert_allclose(run(images), reference_logits(weights, images), atol=1e-5)


@pytest.mark.sweep
def test_the_script_classifies_the_middle_of_an_image(folder, weights):
    pixels = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)
    Image.fromarray(pixels).convert("RGBA").save(folder / "noise.png")
    middle = pixels[None, 2:18, 7:23].transpose(0, 3, 1, 2) / 127.5 - 1
    shares = np.exp(reference_logits(weights, middle)[0])
    ranked = sorted(zip(shares / shares.sum(), CONFIG.id2label.values(), strict=True), reverse=True)
    finished = run_example("resnet.py", folder / "noise.png", "--model", folder)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.splitlines()[-3:] == [f"{p:7.1%}  {label}" for p, label in ranked]


def test_the_script_refuses_a_file_that_is_no_image(folder):
    finished = run_example("resnet.py", folder / "config.json", "--model", folder)
    assert finished.returncode == 1
    assert finished.stderr.startswith("error: cannot identify image file")
