"""Programs in C and C++ that link a library, the example among them."""

import itertools
import re

import numpy as np
import pytest

from examples import decoding, gpt2_model
from examples.hub import model_folder
from stagec import TensorType, compilation
from stagec import functional as F
from tests.c_library.harness import PROGRAMS, STRICT, build, failure_of, tool
from tests.examples.checkpoints import random_weights
from tests.examples.configs import GPT2 as CONFIG
from tests.examples.scripts import ROOT, run_example

EXAMPLE, SANITIZED = ROOT / "examples/c/generate.c", "-fsanitize=address"
PROMPTS = [[1, 2, 3], [7], list(range(100, 130)), [255, 0] * 20]
AWKWARD = 'a */ b /* ??/ " \\ 100%s %n é\n#error'


def listed(tokens):
    return ",".join(map(str, tokens))


def generated(session, prompts, count):
    return [listed(itertools.islice(session.generate(prompt), count)) for prompt in prompts]


@pytest.fixture(scope="module")
def gpt2():
    return gpt2_model.stage(CONFIG).compile(random_weights(gpt2_model.GPT2(CONFIG)))


@pytest.fixture(scope="module")
def example(gpt2, tmp_path_factory):
    gpt2.export_c(folder := tmp_path_factory.mktemp("gpt2"), "gpt2")
    return build(folder, EXAMPLE, SANITIZED)


def test_the_example_generates_pythons_tokens_from_four_threads(gpt2, example):
    expected = generated(decoding.Session(CONFIG, gpt2), PROMPTS, 20)
    weights = example.with_name("gpt2.weights")
    assert tool(example, weights, 20, *map(listed, PROMPTS)).split() == expected
    assert tool(example, weights, 20, listed(PROMPTS[2])).split() == expected[2:3]


def test_the_example_reports_a_damaged_file_and_a_bad_token(example, tmp_path):
    weights, damaged = example.with_name("gpt2.weights"), tmp_path / "damaged.weights"
    contents = bytearray(weights.read_bytes())
    contents[len(contents) // 2] ^= 1
    damaged.write_bytes(contents)
    assert failure_of(example, damaged, "5", *"1234").count("is damaged") == 4
    assert "index 256 is out of range" in failure_of(example, weights, "5", "1,256")
    assert "a prompt is 1 to 40 token ids" in failure_of(example, weights, "5", listed([1] * 41))


@pytest.mark.download
def test_the_example_with_the_real_gpt2(tmp_path):
    assert run_example("c/export.py", tmp_path).returncode == 0
    folder = model_folder("openai-community/gpt2")
    config = gpt2_model.Config.read(folder)
    run = gpt2_model.stage(config).compile(gpt2_model.read_weights(folder))
    prompts = [[464, 749, 1593, 1693, 286, 257, 17050, 318], *PROMPTS[:3]]
    expected = generated(decoding.Session(config, run), prompts, 24)
    program = build(tmp_path, EXAMPLE, SANITIZED)
    assert tool(program, tmp_path / "gpt2.weights", 24, *map(listed, prompts)).split() == expected
    assert (tmp_path / "gpt2.o").stat().st_size < 10**6
    (tmp_path / "gpt2.weights").unlink()


@pytest.fixture(scope="module")
def two_models(tmp_path_factory):
    folder, spec = tmp_path_factory.mktemp("two"), TensorType("float32", ["n"])
    compilation.compile(lambda xs: xs[AWKWARD] * 2)({AWKWARD: spec}).export_c(folder, "first")
    # The object has functions of its own by this name, which must stay apart from the API's.
    compilation.compile(lambda x: F.sum(x))(spec).export_c(folder, "stagec_pool")
    return folder


@pytest.mark.parametrize(
    ("compiler", "options"),
    [
        ("cc", ["-std=c99"]),
        pytest.param("cc", ["-static"], marks=pytest.mark.sweep),
        pytest.param("c++", ["-std=c++11", "-xc++"], marks=pytest.mark.sweep),
    ],
)
def test_two_models_link_into_one_program(two_models, compiler, options):
    program = build(two_models, "two_models.c", *options, compiler=compiler)
    printed = tool(program, two_models / "first.weights", two_models / "stagec_pool.weights")
    path = f"xs[{AWKWARD!r}]"
    assert printed == f"12\ninput 0 ({path}) must be float32[n], but its rank is 0\n{path}\n-1 1\n"


def test_a_shared_library_survives_forks_and_leaves_nothing_behind(library, tmp_path):
    folder, program = library.weights.parent, tmp_path / "lifetimes"
    tool("cc", *STRICT, SANITIZED, f"-I{folder}", PROGRAMS / "lifetimes.c", "-ldl", "-o", program)
    assert tool(program, folder / "libmodel.so", library.weights) == ""


@pytest.mark.sweep
def test_closing_frees_the_outputs_whose_size_depends_on_the_data(tmp_path):
    x = np.array([3, -1, 2, 3], np.float32)
    x.tofile(tmp_path / "x")
    compilation.compile(lambda x: F.unique_values(x[x > 0]))(x).export_c(tmp_path)
    program = build(tmp_path, "run_once.c", SANITIZED)
    assert tool(program, tmp_path / "model.weights", tmp_path / "x").split() == ["2", "3"]


@pytest.mark.sweep
def test_the_example_on_aarch64(gpt2, tmp_path):
    gpt2.export_c(tmp_path, "gpt2", "aarch64")
    program = build(tmp_path, EXAMPLE, "-static", compiler="aarch64-linux-gnu-gcc")
    printed = tool("qemu-aarch64", program, tmp_path / "gpt2.weights", 8, listed(PROMPTS[2]))
    assert printed.split() == generated(decoding.Session(CONFIG, gpt2), PROMPTS[2:3], 8)


@pytest.mark.sweep
def test_the_program_in_the_manual(tmp_path, monkeypatch):
    page = (ROOT / "docs/c-library.md").read_text()
    script, source = (re.search(f"(?s)```{kind}\n(.*?)```", page)[1] for kind in ("python", "c"))
    monkeypatch.chdir(tmp_path)
    exec(script, {})
    (tmp_path / "main.c").write_text(source)
    assert tool(build(tmp_path / "build", tmp_path / "main.c", SANITIZED)) == "10\n"
