"""Translates, summarizes or answers a batch of texts with T5, or with google/flan-t5-small."""

import argparse
import sys
import time
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1]))  # Finds `examples` from any folder.

from examples import script, t5_model
from examples.hub import model_folder

TEXTS = [
    "translate English to German: The house is wonderful.",
    "translate English to French: She reads long books in the garden every evening.",
    "translate English to Romanian: Good morning.",
]


def parse_options() -> argparse.Namespace:
    parser = script.option_parser(__doc__, model="google-t5/t5-small")
    parser.add_argument("texts", nargs="*", default=TEXTS)
    parser.add_argument(
        "--tokens", type=script.positive_int, default=64, help="the most tokens of an answer"
    )
    script.add_quantize_option(parser)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    folder = model_folder(options.model)
    config, tokenizer = t5_model.Config.read(folder), script.read_tokenizer(folder)
    tokens, mask = script.padded_batch(tokenizer, options.texts)
    weights = t5_model.read_weights(folder)
    encode = script.compile_and_report(
        lambda: t5_model.stage_encoder(config).to(options.device),
        weights,
        config.num_layers,
        options.quantize,
    )
    decode = script.compile_and_report(
        lambda: t5_model.stage_decoder(config).to(options.device),
        weights,
        config.decoder_depth,
        options.quantize,
    )

    started = time.perf_counter()
    steps = list(t5_model.Session(config, encode, decode).generate(tokens, mask, options.tokens))
    seconds = time.perf_counter() - started
    for text, answer in zip(options.texts, np.transpose(steps).tolist(), strict=True):
        print(f"{script.valid_text(text)}\n  {tokenizer.decode(answer)}")
    print(f"\nEncoded {mask.sum()} tokens and decoded {len(steps)} steps in {seconds:.2f} s")


if __name__ == "__main__":
    script.run_script(main)
