"""Libraries for CPUs that are not at hand, whose real instructions run under QEMU."""

import platform
from dataclasses import replace

import numpy as np
import pytest

import stagec
from stagec import DType, Quantization, compilation, nn
from stagec import functional as F
from stagec.compiler.cache import exporting
from stagec.compiler.cache.layouts import pack_alike
from stagec.runtime.target import named_target
from tests.c_library.harness import build, failure_of, tool
from tests.helpers import sample
from tests.kernels.gguf_weights import in_blocks

pytestmark = [pytest.mark.sweep, pytest.mark.any_host]
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="its cc must be for x86-64")

TOOLS = {"aarch64": ("aarch64-linux-gnu-gcc", "qemu-aarch64"), "x86": ("cc", "qemu-x86_64")}
X, WEIGHTS = sample(24, 128), {"weight": sample(70, 128, seed=1), "bias": sample(70)}
INT8 = Quantization("int8", activations=True)


def linear(quantize=None):
    return compilation.compile(nn.Linear(128, 70), WEIGHTS, quantize=quantize)(X)


def with_features(level, *features):
    target = named_target(level)
    return replace(target, features=",".join(filter(None, [target.features, *features])))


def command_for(run, folder, level, cpu):
    """What runs the export of `run` on an emulated CPU, and prints its output for `X`."""
    compiler, emulator = TOOLS[level.partition("-")[0]]
    run.export_c(folder, target=level)
    X.tofile(folder / "x")
    program = build(folder, "run_once.c", "-static", compiler=compiler)
    return emulator, "-cpu", cpu, program, folder / "model.weights", folder / "x"


@pytest.mark.parametrize("quantize", [None, "int4", INT8], ids=["float32", "int4", "int8"])
@pytest.mark.parametrize(
    ("level", "features", "cpu"),
    [
        ("aarch64", [], "cortex-a53"),
        ("aarch64", ["+dotprod", "+i8mm"], "max"),
        pytest.param("x86-64", [], "Opteron_G1", marks=on_x86),
    ],
)
def test_weights_are_packed_as_the_target_reads_them(
    tmp_path, monkeypatch, quantize, level, features, cpu
):
    monkeypatch.setattr(exporting, "named_target", lambda _: with_features(level, *features))
    run = linear(quantize)
    found = np.array(tool(*command_for(run, tmp_path, level, cpu)).split(), np.float32)
    expected = np.ravel(run(X))
    # Where a target lacks the instructions, it does not round the activations.
    tolerance = (0.02 if quantize is INT8 else 1e-5) * abs(expected).max()
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def test_an_artifact_keeps_its_gguf_blocks_for_another_cpu(tmp_path):
    weights = {**WEIGHTS, "weight": in_blocks("Q4_0", 70, 128)}
    compilation.compile(nn.Linear(128, 70), weights)(X).export(tmp_path / "model.stagec")
    run = stagec.load(tmp_path / "model.stagec", weights)
    found = np.array(tool(*command_for(run, tmp_path, "aarch64", "max")).split(), np.float32)
    np.testing.assert_allclose(found, np.ravel(run(X)), rtol=0, atol=1e-4)
    assert (tmp_path / "model.weights").stat().st_size < 70 * 128


def test_a_layout_depends_on_the_instructions_for_dot_products():
    targets = named_target("x86-64-v3"), with_features("x86-64-v3", "+avxvnni")
    assert pack_alike(linear()._program.source, *targets)
    assert not pack_alike(linear(INT8)._program.source, *targets)


@pytest.mark.parametrize(
    ("level", "features", "cpu", "missing"),
    [
        ("aarch64", ["+dotprod", "+i8mm"], "neoverse-n1", "needs i8mm;"),
        pytest.param("x86-64-v2", [], "Opteron_G1", "sse4.2", marks=on_x86),
        pytest.param("x86-64-v3", [], "SandyBridge", "avx2", marks=on_x86),
        pytest.param("x86-64-v3", [], "Haswell,-xsave", "avx;", marks=on_x86),
        pytest.param("x86-64-v4", [], "Haswell", "needs avx512f,", marks=on_x86),
    ],
)
def test_a_cpu_without_the_instructions_gets_a_message(
    tmp_path, monkeypatch, level, features, cpu, missing
):
    monkeypatch.setattr(exporting, "named_target", lambda _: with_features(level, *features))
    message = failure_of(*command_for(linear(), tmp_path, level, cpu))
    assert "the model cannot run on this CPU" in message
    assert missing in message


@pytest.mark.parametrize("level", ["aarch64", pytest.param("x86-64", marks=on_x86)])
def test_no_conversion_needs_the_compilers_support_library(tmp_path, level):
    def convert(xs):
        halves = [x for x in xs if x.dtype.is_half]
        widened = [F.astype(x, dtype) for x in halves for dtype in DType]
        narrowed = [F.astype(x, half.dtype) for x in xs for half in halves]
        return widened, narrowed, [F.exp(x) % x for x in halves]

    arrays = [np.ones(19, dtype.dtype) for dtype in DType]
    compilation.compile(convert)(arrays).export_c(tmp_path, target=level)
    libraries = ["-nodefaultlibs", "-lc", "-lm", "-lpthread"]
    options = ["-shared", "-Wl,-z,defs", tmp_path / "model.o", *libraries]
    compiler, _ = TOOLS[level.partition("-")[0]]
    assert tool(compiler, *options, "-o", tmp_path / "libmodel.so") == ""
