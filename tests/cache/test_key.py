"""What enters a key, and what does not."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from stagec import BufferType, Dim, Quantization, TensorType, compilation
from stagec import functional as F
from stagec.compilation import as_subgraph
from stagec.compiler.cache.lookup import key_of
from stagec.runtime.target import (
    GpuTarget,
    detected_target,
    host_target,
    named_target,
)
from stagec.support.config import CPU_LEVELS
from tests.processes import ROOT, run_python

X = TensorType("float32", [4, 4])


def module(fn, *specs):
    return compilation.stage(fn)(*(specs or (X, X)))._program


def key(fn, *specs):
    return key_of(module(fn, *specs), host_target())


def test_programs_that_differ_have_different_keys():
    def doubled(x):
        return x + x

    def twice(x):
        return x + x

    keys = [
        key(lambda a, b: (a + b) * a),
        key(lambda a, b: (a + b) * b),
        key(lambda a, b: F.sin(a) - a),
        key(lambda a, b: a - F.sin(a)),
        key(lambda a, b: [a + b, a * b]),
        key(lambda a, b: [a + b, a * b][::-1]),
        key(lambda a, b: F.sum(a, axis=0)),
        key(lambda a, b: F.sum(a, axis=1)),
        key(lambda a, b: a * 0.0),
        key(lambda a, b: a * -0.0),
        key(lambda a, b: a * np.eye(4, dtype=np.float32)),
        key(lambda a, b: a * np.eye(4, k=1, dtype=np.float32)),
        key(lambda a, b: a * F.constant_external("w", X)),
        key(lambda a, b: a * F.constant_external("v", X)),
        key(lambda a, b: as_subgraph(doubled)(as_subgraph(doubled)(a))),
        key(lambda a, b: as_subgraph(twice)(as_subgraph(doubled)(a))),
        *(key(lambda s: F.asarray(s[0]), static) for static in [(1,), (True,), (1.0,)]),
        key(F.sin, X),
        key(F.sin, BufferType("float32", [4, 4])),
        key(F.sin, TensorType("float64", [4, 4])),
        key(F.sin, TensorType("float32", ["n", 4])),
        key(F.sin, TensorType("float32", [Dim("n", max=9), 4])),
    ]
    assert len(set(keys)) == len(keys)


def test_options_and_the_target_enter_the_key():
    plain, host = module(F.matmul), detected_target()
    formats = [("int8",), ("int4",), ("int4", 64), ("int4", 64, ["head.*"])]
    formats += [("int8", None, [], True)]
    modules = [replace(plain, quantization=Quantization(*format)) for format in formats]
    modules += [plain]
    targets = [*map(named_target, CPU_LEVELS), replace(host, features=host.features + ",-sha")]
    targets += [GpuTarget("sm_80"), GpuTarget("sm_90"), GpuTarget("sm_90", tf32=True)]
    keys = [key_of(m, host) for m in modules] + [key_of(plain, target) for target in targets]
    assert len(set(keys)) == len(keys)


def test_names_lines_structure_and_captured_weights_stay_out():
    zeros, ones = np.zeros((4, 400), np.float32), np.ones((4, 400), np.float32)

    def first(a, b):
        return as_subgraph(F.add, name="sum")(a, b) @ zeros

    def second(pair):
        return {"out": as_subgraph(F.add, name="plus")(*pair) @ ones}

    assert key(first) == key(second, (X, X))


@pytest.fixture
def checkout(tmp_path):
    for name in ("stagec", "lowering"):
        shutil.copytree(ROOT / name, tmp_path / "checkout" / name)
    return tmp_path / "checkout"


def test_the_compilers_sources_enter_the_key_but_not_their_place(checkout):
    code = "import stagec; print(stagec.compiler.cache.fingerprint.digest())"
    digests = [run_python(code, root=checkout)]
    assert digests == [run_python(code)]
    for name in ("stagec/compiler/codegen/cpu/loops.py", "lowering/cpu/to_llvm.pipeline"):
        (checkout / name).write_text((checkout / name).read_text().swapcase())
        digests.append(run_python(code, root=checkout))
    assert len(set(digests)) == 3


def test_a_process_whose_sources_were_edited_leaves_the_disk_alone(checkout):
    code = """
        import stagec
        with open("stagec/errors.py", "a") as file:
            file.write("# An edit that this process does not run.")
        stagec.compilation.compile(lambda x: x + 1)(stagec.TensorType("int32", []))
        print(stagec.cache.info().misses, stagec.cache.info().entries)
    """
    assert run_python(code, root=checkout) == "1 0"
