"""Ranks sentences by how close their meaning is to the first one's, with MiniLM."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import numpy.typing as npt

sys.path.append(str(Path(__file__).parents[1]))  # Finds `examples` from any folder.

from examples import minilm_model, script
from examples.hub import model_folder
from examples.settings import read_settings

SENTENCES = [
    "How can I make my program run faster?",
    "The soup needs a little more salt.",
    "An optimizing compiler speeds up code.",
    "She ran the marathon in under three hours.",
    "Profile first, to learn where the time goes.",
]


def parse_options() -> argparse.Namespace:
    parser = script.option_parser(__doc__, model="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument(
        "--composed", action="store_true", help="compose attention, GELU and the norms by hand"
    )
    options = parser.parse_args()
    if len(options.sentences) < 2:
        parser.error("give at least two sentences")
    return options


def longest_sentence(folder: Path, config: minilm_model.Config) -> int:
    """How many tokens the model reads. A sentence model may set fewer than it has positions."""
    file = folder / "sentence_bert_config.json"
    settings = read_settings(file) if file.exists() else {}
    return settings.get("max_seq_length") or config.max_position_embeddings


def padded_batch(
    folder: Path, config: minilm_model.Config, sentences: Sequence[str]
) -> tuple[npt.NDArray[np.int64], npt.NDArray[np.int64]]:
    """The tokens and the mask of the sentences, cut to what the model reads."""
    tokenizer = script.read_tokenizer(folder)
    tokenizer.enable_truncation(longest_sentence(folder, config))
    return script.padded_batch(tokenizer, sentences)


def main() -> None:
    options = parse_options()
    folder = model_folder(options.model)
    config = minilm_model.Config.read(folder)
    tokens, mask = padded_batch(folder, config, options.sentences)
    embed = script.compile_and_report(
        lambda: minilm_model.stage(config, composed=options.composed).to(options.device),
        minilm_model.read_weights(folder),
        config.num_hidden_layers,
    )
    vectors = embed(tokens, mask)
    similarities = (vectors[1:] @ vectors[0]).tolist()

    first, *others = map(script.valid_text, options.sentences)
    print(first)
    for similarity, sentence in sorted(zip(similarities, others, strict=True), reverse=True):
        print(f"{similarity:7.3f}  {sentence}")


if __name__ == "__main__":
    script.run_script(main)
