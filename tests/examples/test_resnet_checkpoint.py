"""The real ResNet-50 against transformers."""

import numpy as np
import pytest
from PIL import Image

from examples import resnet_model
from examples.hub import model_folder
from examples.images import Preprocessor

pytestmark = pytest.mark.download


@pytest.fixture(scope="module")
def folder():
    return model_folder("microsoft/resnet-50")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Smooth random pictures: a wide one, a tall one and a small one."""
    folder, rng = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for width, height in [(641, 480), (300, 517), (50, 50)]:
        coarse = Image.fromarray(rng.integers(256, size=(12, 12, 3), dtype=np.uint8))
        coarse.resize((width, height)).save(folder / f"{width}.png")
    return sorted(folder.iterdir())


def test_pixels(folder, files):
    import transformers

    theirs = transformers.ConvNextImageProcessorPil.from_pretrained(folder)
    for file in files:
        with Image.open(file) as image:
            expected = theirs(image)["pixel_values"][0]
        np.testing.assert_allclose(Preprocessor.read(folder).pixels(file), expected, atol=1e-6)


@pytest.mark.parametrize(("shape", "batches"), [((1, 3, 224, 224), [1]), (None, [1, 3])])
def test_logits(folder, files, shape, batches):
    import torch
    import transformers

    reference = transformers.ResNetForImageClassification.from_pretrained(folder).eval()
    images = np.stack([Preprocessor.read(folder).pixels(file) for file in files])
    expected = reference(torch.from_numpy(images)).logits.detach().numpy()
    staged = resnet_model.stage(resnet_model.Config.read(folder), shape)
    run = staged.compile(resnet_model.read_weights(folder))
    for batch in batches:
        np.testing.assert_allclose(run(images[:batch]), expected[:batch], rtol=0, atol=1e-3)
