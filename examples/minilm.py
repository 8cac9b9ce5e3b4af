"""Ranks sentences by how close their meaning is to the first one's, with MiniLM."""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import SupportsFloat

import numpy as np
import numpy.typing as npt

sys.path.append(str(Path(__file__).parents[1]))  # Finds `examples` from any folder.

from examples import minilm_model, script
from examples.hub import model_folder
from examples.settings import chosen, read_optional_settings

SENTENCES = [
    "How can I make my program run faster?",
    "The soup needs a little more salt.",
    "An optimizing compiler speeds up code.",
    "She ran the marathon in under three hours.",
    "Profile first, to learn where the time goes.",
]

Similarity = Callable[[npt.NDArray[np.float32], npt.NDArray[np.float32]], SupportsFloat]
SIMILARITIES: dict[str, Similarity] = {
    "cosine": lambda a, b: a @ b / (np.linalg.norm(a) * np.linalg.norm(b)),
    "dot": lambda a, b: a @ b,
    "euclidean": lambda a, b: -np.linalg.norm(a - b),
    "manhattan": lambda a, b: -np.abs(a - b).sum(),
}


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


def padded_batch(
    folder: Path, config: minilm_model.Config, sentences: Sequence[str]
) -> tuple[npt.NDArray[np.int64], npt.NDArray[np.int64]]:
    """The tokens and the mask of the sentences, after the model's prompt and cut to its length."""
    tokenizer = script.read_tokenizer(folder)
    of_tokenizer = read_optional_settings(folder / "tokenizer_config.json")
    of_encoder = read_optional_settings(folder / "sentence_bert_config.json")
    overall = read_optional_settings(folder / "config_sentence_transformers.json")
    longest = of_encoder.get("max_seq_length") or of_tokenizer.get("model_max_length") or math.inf
    tokenizer.enable_truncation(
        int(min(longest, config.max_position_embeddings)),
        direction=of_tokenizer.get("truncation_side", "right"),
    )
    prompt = (overall.get("prompts") or {}).get(overall.get("default_prompt_name")) or ""
    texts = [prompt + sentence for sentence in sentences]
    if of_encoder.get("do_lower_case"):
        texts = [text.lower() for text in texts]
    return script.padded_batch(tokenizer, texts)


def read_similarity(folder: Path) -> Similarity:
    """The measure that the model was trained for."""
    overall = read_optional_settings(folder / "config_sentence_transformers.json")
    return chosen("similarity_fn_name", overall.get("similarity_fn_name") or "cosine", SIMILARITIES)


def main() -> None:
    options = parse_options()
    folder = model_folder(options.model)
    config, measure = minilm_model.Config.read(folder), read_similarity(folder)
    tokens, mask = padded_batch(folder, config, options.sentences)
    embed = script.compile_and_report(
        lambda: minilm_model.stage(config, composed=options.composed).to(options.device),
        minilm_model.read_weights(folder),
        config.num_hidden_layers,
    )
    vectors = embed(tokens, mask).to_numpy()
    similarities = [float(measure(vector, vectors[0])) for vector in vectors[1:]]

    first, *others = map(script.valid_text, options.sentences)
    print(first)
    for similarity, sentence in sorted(zip(similarities, others, strict=True), reverse=True):
        print(f"{similarity:7.3f}  {sentence}")


if __name__ == "__main__":
    script.run_script(main)
