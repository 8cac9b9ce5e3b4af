"""Writes GPT-2 as the C library `gpt2`, for which `generate.c` is a program."""

import argparse
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))  # Finds `examples` from any folder.

from examples import gpt2_model, script
from examples.hub import model_folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where gpt2.h, gpt2.o and gpt2.weights go")
    parser.add_argument(
        "--model", default="openai-community/gpt2", help="a name on the hub, or a folder"
    )
    parser.add_argument("--target", help="a level of CPUs such as x86-64-v3; by default this CPU")
    script.add_quantize_option(parser)
    options = parser.parse_args()

    checkpoint = model_folder(options.model)
    staged = gpt2_model.stage(gpt2_model.Config.read(checkpoint))
    run = staged.compile(gpt2_model.read_weights(checkpoint), quantize=options.quantize)
    run.export_c(options.folder, "gpt2", options.target)


if __name__ == "__main__":
    script.run_script(main)
