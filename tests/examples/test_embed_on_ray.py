"""The Ray example, on a local instance and a tiny MiniLM with random weights."""

import dataclasses

import numpy as np
import pytest

from examples import minilm, minilm_model
from tests.examples.checkpoints import random_weights, write_checkpoint
from tests.examples.configs import MINILM as CONFIG
from tests.examples.scripts import run_example
from tests.processes import run_python

pytestmark = pytest.mark.ray


def test_workers_embed_the_corpus_without_compiling(tmp_path):
    weights = random_weights(minilm_model.MiniLM(CONFIG))
    folder = write_checkpoint(tmp_path, weights, config=dataclasses.asdict(CONFIG))
    sentences = [f"Sentence {'no. ' * (number % 4)}{number}" for number in range(11)]
    corpus, output = tmp_path / "corpus.txt", tmp_path / "vectors.npy"
    corpus.write_text("\n".join(sentences))
    done = run_example("embed_on_ray.py", corpus, "--model", folder, "--batch", 3, "-o", output)
    assert done.returncode == 0, done.stderr
    assert "0 of 2 workers compiled" in done.stdout
    embed = minilm_model.stage(CONFIG).compile(weights)
    expected = embed(*minilm.padded_batch(folder, CONFIG, sentences))
    np.testing.assert_allclose(np.load(output), expected, atol=1e-5)


def test_the_instance_is_on_loopback_and_weights_stay_in_the_object_store():
    code = """
        from examples.local_ray import local_ray
        from tests.deploying import model

        def mapping_of_weights(run):
            model.check(model.call(run))
            for line in open("/proc/self/maps"):
                low, high = (int(end, 16) for end in line.split()[0].split("-"))
                if low <= run._function.packed.block.ctypes.data < high:
                    return line

        run = model.stage().compile(model.WEIGHTS)
        with local_ray(1):
            import ray
            assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
            print(ray.get(ray.remote(mapping_of_weights).remote(ray.put(run))))
    """
    assert "plasma" in run_python(code)
