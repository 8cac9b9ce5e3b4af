"""Embeds a corpus with MiniLM on Ray: compiled once, with one copy of the weights on each node."""

import argparse
import itertools
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

sys.path.append(str(Path(__file__).parents[1]))  # Finds `examples` from any folder.

import stagec
from examples import minilm, minilm_model, script
from examples.hub import model_folder
from examples.local_ray import local_ray

Batch = tuple[npt.NDArray[np.int64], npt.NDArray[np.int64]]


class Worker:
    """Gets the compiled model from the object store, and reads its weights where they lie."""

    def __init__(self, model: stagec.compilation.CompiledFunction) -> None:
        stagec.set_num_threads(1)  # Ray gives each worker one core.
        self.model = model

    def embed(self, batch: Batch) -> Any:
        return self.model(*batch).to_numpy()

    def has_compiled(self) -> bool:
        return "mlir" in sys.modules or stagec.cache.info().misses > 0


def parse_options() -> argparse.Namespace:
    parser = script.option_parser(__doc__, model="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("corpus", nargs="?", type=Path, help="a text file, one sentence a line")
    parser.add_argument("-o", "--output", type=Path, help="a .npy file for the vectors")
    parser.add_argument("--workers", type=script.positive_int, default=2)
    parser.add_argument("--batch", type=script.positive_int, default=32, help="sentences a call")
    return parser.parse_args()


def embed_all(model: object, batches: list[Batch], worker_count: int) -> Any:
    """The vectors of all batches, in order, from the Ray instance that is running."""
    import ray

    shared = ray.put(model)
    actor: Any = ray.remote(num_cpus=1)(Worker)
    workers = [actor.remote(shared) for _ in range(worker_count)]
    turns = zip(itertools.cycle(workers), batches)
    vectors = np.concatenate(ray.get([worker.embed.remote(batch) for worker, batch in turns]))
    compiled = sum(ray.get([worker.has_compiled.remote() for worker in workers]))
    print(f"{compiled} of {worker_count} workers compiled anything")
    return vectors


def main() -> None:
    options = parse_options()
    corpus = minilm.SENTENCES
    if options.corpus is not None:
        if options.output and options.output.exists() and options.output.samefile(options.corpus):
            raise ValueError(f"the output would replace the corpus {options.corpus}")
        with options.corpus.open(encoding="utf-8-sig") as lines:
            corpus = [line.removesuffix("\n") for line in lines]
    if not corpus:
        raise ValueError(f"{options.corpus} is empty")
    folder = model_folder(options.model)
    config = minilm_model.Config.read(folder)
    batches = [
        minilm.padded_batch(folder, config, corpus[start : start + options.batch])
        for start in range(0, len(corpus), options.batch)
    ]
    model = script.compile_and_report(
        lambda: minilm_model.stage(config),
        minilm_model.read_weights(folder),
        config.num_hidden_layers,
    )
    with local_ray(options.workers):
        started = time.perf_counter()
        vectors = embed_all(model, batches, options.workers)
        print(f"Embedded {len(vectors)} sentences in {time.perf_counter() - started:.2f} s")
    if options.output is not None:
        with options.output.open("wb") as file:  # Given a name, NumPy may add a suffix to it.
            np.save(file, vectors)


if __name__ == "__main__":
    script.run_script(main)
