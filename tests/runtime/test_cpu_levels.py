"""A cap on the CPU level has one host make and run the code of every level below its own."""

import numpy as np
import pytest

import stagec
from stagec import Tensor, compilation
from stagec import functional as F
from stagec.runtime import target
from stagec.runtime.target import detected_target, host_target, named_target
from stagec.support.config import CPU_LEVELS
from tests.kernels.harness import Compiled, normal

MET = [name for name in CPU_LEVELS if not named_target(name).obstacle_on(detected_target())]
needs_avx2 = pytest.mark.skipif("x86-64-v3" not in MET, reason="needs several levels of x86-64")
X = normal(13, 40)


@pytest.fixture(autouse=True)
def no_cap(monkeypatch):
    monkeypatch.delenv("STAGEC_CPU_LEVEL", raising=False)
    stagec.set_cpu_level(None)
    yield
    stagec.set_cpu_level(None)


def gram(x):
    return x @ x.T


@needs_avx2
@pytest.mark.parametrize("cap", MET)
def test_code_has_the_instructions_of_its_level(cap):
    stagec.set_cpu_level(cap)
    run = compilation.compile(gram)(X)
    np.testing.assert_allclose(run(X), gram(X), atol=1e-4)
    code = run.assembly()
    assert ("vfmadd" in code) == ("%ymm" in code or "%zmm" in code) == (cap >= "x86-64-v3")
    assert ("%zmm" in code) == (cap == "x86-64-v4")


@needs_avx2
@pytest.mark.parametrize("call", [stagec.jit(F.negative), lambda x: -Tensor(x)])
def test_programs_in_memory_serve_only_their_level(call):
    stagec.cache.clear()
    for cap in ["x86-64-v3", "x86-64", "x86-64-v3"]:
        stagec.set_cpu_level(cap)
        np.testing.assert_array_equal(call(X), -X)
    assert stagec.cache.info().misses == 2


@needs_avx2
def test_artifacts_meet_the_cap_and_callables_keep_their_code(tmp_path):
    high = compilation.compile(F.negative)(X)
    high.export(tmp_path / "high.stagec")
    stagec.set_cpu_level("x86-64")
    compilation.compile(F.negative)(X).export(tmp_path / "low.stagec")
    for run in (high, stagec.load(tmp_path / "low.stagec")):
        np.testing.assert_array_equal(run(X), -X)
    with pytest.raises(stagec.UnsupportedError, match="capped at x86-64"):
        stagec.load(tmp_path / "high.stagec")


def test_a_cap_never_raises_the_level(monkeypatch):
    monkeypatch.setattr(target, "detected_target", lambda: named_target("x86-64-v3"))
    monkeypatch.setenv("STAGEC_CPU_LEVEL", "x86-64-v4")
    assert (stagec.get_cpu_level(), host_target().cpu) == ("x86-64-v4", "x86-64-v3")
    stagec.set_cpu_level("x86-64-v2")
    assert host_target() == named_target("x86-64-v2")
    stagec.set_cpu_level("aarch64")
    with pytest.raises(stagec.InvalidValueError, match="no level of this CPU"):
        host_target()


def test_an_unknown_level_is_an_error(monkeypatch):
    for level in ("avx3", "", 3):
        with pytest.raises(stagec.InvalidValueError, match="must be one of x86-64, "):
            stagec.set_cpu_level(level)
    monkeypatch.setenv("STAGEC_CPU_LEVEL", "fast")
    with pytest.raises(stagec.InvalidValueError, match="STAGEC_CPU_LEVEL"):
        compilation.compile(F.negative)(X)


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_profiles_count_no_padding(quantize):
    def project(x):
        return x @ F.constant_external("w", stagec.TensorType("float32", [128, 136]))

    def counted(level):
        weights = {"w": normal(128, 136)}
        run = Compiled(project, [2, 128], level=level, weights=weights, quantize=quantize)
        return run.executable.linkage.launches[-1].bytes  # Those before it pack the weight.

    assert counted("baseline") == counted("avx512")
