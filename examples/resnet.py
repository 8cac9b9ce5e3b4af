"""Says what images show, with ResNet-50."""

import argparse
import sys
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1]))  # Finds `examples` from any folder.

from examples import resnet_model, script
from examples.hub import model_folder
from examples.images import Preprocessor
from stagec import functional as F


def parse_options() -> argparse.Namespace:
    parser = script.option_parser(__doc__, model="microsoft/resnet-50")
    parser.add_argument("images", nargs="+", type=Path, help="image files, run as one batch")
    parser.add_argument(
        "--top", type=script.positive_int, default=5, help="how many classes to list for each"
    )
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    folder = model_folder(options.model)
    config, preprocessor = resnet_model.Config.read(folder), Preprocessor.read(folder)
    images = np.stack([preprocessor.pixels(file) for file in options.images])
    classify = script.compile_and_report(
        lambda: resnet_model.stage(config, images.shape).to(options.device),
        resnet_model.read_weights(folder),
        layers=3 * sum(config.depths) + 2,  # Three to a block, the first one, and the classifier.
    )
    labels = config.labels
    chances, classes = F.top_k(config.chances(classify(images)), min(options.top, len(labels)))
    for file, its_chances, its_classes in zip(
        options.images, chances.tolist(), classes.tolist(), strict=True
    ):
        print(script.valid_text(str(file)))
        for chance, index in zip(its_chances, its_classes, strict=True):
            print(f"{chance:7.1%}  {labels[index]}")


if __name__ == "__main__":
    script.run_script(main)
