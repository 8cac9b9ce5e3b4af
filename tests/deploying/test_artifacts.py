"""`run.export` and `stagec.load`."""

import platform
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from msgspec import structs
from safetensors.numpy import save_file

import stagec
from stagec import BufferType, TensorType, compilation
from stagec import functional as F
from stagec.ir.locations import shareable
from stagec.runtime.artifacts import files
from stagec.runtime.cpu import machine_code
from stagec.runtime.target import host_target, named_target
from stagec.support.config import CPU_LEVELS
from tests.deploying import model
from tests.deploying.model import OTHER_WEIGHTS, WEIGHTS, call, check
from tests.processes import WITHOUT_MLIR, run_python

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86-64 code")


def test_a_loaded_callable_is_like_the_exported_one(run, path):
    loaded = stagec.load(path)
    np.testing.assert_array_equal(call(loaded).y, call(run).y)
    assert loaded.assembly() == run.assembly()
    assert (loaded.stats.kernels, list(loaded.stats.times)) == (run.stats.kernels, ["load"])
    program = run._program.executable.program
    checks = tuple(structs.replace(c, location=shareable(c.location)) for c in program.checks)
    assert loaded._program.executable.program == structs.replace(program, checks=checks)
    with pytest.raises(IndexError, match="index 20") as caught:
        call(loaded, np.array([20]))
    assert caught.value.location.file == "model.py"
    with pytest.raises(stagec.InvalidValueError, match="scale is static"):
        loaded({"tokens": model.TOKENS}, scale=1.0)


def test_all_of_a_loaded_callable_works_without_mlir(path):
    code = """
        import pickle, stagec
        from tests.deploying.model import *
        path = sys.argv[1]
        run = stagec.load(path)
        check(call(run))
        check(run.profile({"tokens": TOKENS}, scale=0.5).result)
        check(call(pickle.loads(pickle.dumps(run))))
        run.bind(OTHER_WEIGHTS).export(path)
        check(call(stagec.load(path)), OTHER_WEIGHTS)
        try:
            run.export(path, weights=False, target="aarch64")
        except stagec.UnsupportedError as error:
            print(error.message)
    """
    assert "needs MLIR" in run_python(WITHOUT_MLIR, code, arguments=[path])


def test_weights_are_optional_and_captured_ones_always_travel(run, path):
    check(call(stagec.load(path, OTHER_WEIGHTS)), OTHER_WEIGHTS)
    size = path.stat().st_size
    run.export(path, weights=False)
    assert path.stat().st_size < size - WEIGHTS["w"].nbytes
    with pytest.raises(stagec.WeightError, match="not bound"):
        call(stagec.load(path))
    with pytest.raises(stagec.WeightError, match="missing"):
        stagec.load(path, {})
    check(call(stagec.load(path, WEIGHTS)))
    run.export(path, weights=OTHER_WEIGHTS)
    check(call(stagec.load(path)), OTHER_WEIGHTS)


def test_buffers_and_captured_bfloat16(tmp_path):
    table = np.arange(600).astype(stagec.DType.bfloat16.dtype)
    spec = BufferType("bfloat16", [600])
    compilation.compile(lambda out: F.buffer_store(out, F.asarray(table)))(spec).export(
        tmp_path / "a"
    )
    out = np.zeros_like(table)
    assert stagec.load(tmp_path / "a")(out) is None
    np.testing.assert_array_equal(out, table)


def test_only_a_read_only_file_is_mapped(path):
    data, loaded = path.read_bytes(), stagec.load(path)
    path.write_bytes(b"")
    check(call(loaded))
    path.write_bytes(data)
    path.chmod(0o444)
    loaded = stagec.load(path)
    maps = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(path) in line]
    low, high = (int(end, 16) for end in maps[0].split()[0].split("-"))
    assert low <= loaded._function.packed.block.ctypes.data < high
    loaded.bind(OTHER_WEIGHTS).export(path)
    check(call(loaded))


def test_equal_callables_give_equal_files(path, tmp_path):
    model.stage().compile(WEIGHTS).export(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("name", CPU_LEVELS)
def test_each_target_runs_or_says_why_not(path, name):
    stagec.load(path).export(path, weights=OTHER_WEIGHTS, target=name)
    assert files.read_file(path).function.executable.code.target == named_target(name)
    if named_target(name).obstacle_on(host_target()) is None:
        check(call(stagec.load(path)), OTHER_WEIGHTS)
    else:
        with pytest.raises(stagec.UnsupportedError, match="cannot run on this CPU"):
            stagec.load(path)


@on_x86
def test_weights_are_packed_for_a_cpu_that_this_one_cannot_stand_in_for(run, path, monkeypatch):
    target = named_target("x86-64")
    with monkeypatch.context() as patch:
        patch.setattr(type(target), "obstacle_on", lambda cpu, _: "no" if cpu == target else None)
        run.export(path, weights=WEIGHTS, target="x86-64")
    check(call(stagec.load(path)))


@on_x86
@pytest.mark.parametrize("name", ["x86-64", "x86-64-v4", "aarch64"])
def test_packed_weights_are_unpacked_for_another_target(run, path, tmp_path, name):
    stagec.load(path).export(tmp_path / "unpacked", target=name)
    run.export(path, weights=WEIGHTS, target=name)
    unpacked, given = (files.read_file(file).packed for file in (tmp_path / "unpacked", path))
    np.testing.assert_array_equal(unpacked.block, given.block)


@on_x86
def test_quantized_weights_are_taken_from_their_source_while_it_is_unchanged(path, tmp_path):
    save_file(WEIGHTS, tmp_path / "w.safetensors")
    weights = {"w": WEIGHTS["w"].copy()}
    from_arrays = model.stage().compile(weights, quantize="bfloat16")
    from_file = from_arrays.bind(stagec.load_weights(tmp_path / "w.safetensors"))
    from_arrays.export(path, weights=WEIGHTS, target="aarch64")
    for quantized in (from_arrays, from_file):
        quantized.export(tmp_path / "again", target="aarch64")
        assert (tmp_path / "again").read_bytes() == path.read_bytes()
    weights["w"][3, 3] += 1
    with pytest.raises(stagec.WeightError, match="pass the weights again"):
        from_arrays.export(path, target="aarch64")
    source = weakref.ref(weights.pop("w"))
    assert source() is None


def test_quantized_weights_stay_so_for_another_target(path):
    exact = call(stagec.load(path)).y
    run = model.stage().compile(WEIGHTS, quantize="bfloat16")
    run.export(path)
    name = "x86-64" if platform.machine() == "x86_64" else "aarch64"
    stagec.load(path).export(path, weights=WEIGHTS, target=name)
    np.testing.assert_allclose(call(stagec.load(path)).y, call(run).y, rtol=1e-5, atol=1e-4)
    assert not np.allclose(call(run).y, exact, rtol=1e-5, atol=1e-4)


@on_x86
def test_a_missing_feature_is_named_before_linking(run, path, monkeypatch):
    run.export(path, weights=False, target="x86-64-v3")
    monkeypatch.setattr(files, "host_target", lambda: named_target("x86-64-v2"))
    monkeypatch.setattr(machine_code, "Library", None)
    with pytest.raises(stagec.UnsupportedError, match="needs avx, avx2, bmi"):
        stagec.load(path, WEIGHTS)


def test_a_cpu_whose_features_were_not_listed_must_be_the_same():
    unlisted = replace(host_target(), cpu="some-cpu", features="")
    assert unlisted.obstacle_on(unlisted) is None
    assert "not known" in unlisted.obstacle_on(host_target())


def test_a_failed_export_leaves_the_old_file(run, path):
    data = path.read_bytes()
    for options in [{"target": "sparc"}, {"weights": {}}, {"weights": "yes"}]:
        with pytest.raises(stagec.StagecError):
            run.export(path, **options)
    with pytest.raises(stagec.InvalidValueError, match="cannot be written"):
        run.export(path / "below")
    assert ([*path.parent.iterdir()], path.read_bytes()) == ([path], data)


def test_sizes_keep_their_meaning(tmp_path):
    def sized(x):
        n = x.shape[0]
        return F.zeros([(n * n + 1) // 3, n % 4, n.minimum(5), (7 - 2 * n).maximum(1)])

    run = compilation.compile(sized)(TensorType("int8", ["n"]))
    run.export(tmp_path / "a")
    loaded = stagec.load(tmp_path / "a")
    for n in range(8):
        assert loaded(np.zeros(n, np.int8)).shape == run(np.zeros(n, np.int8)).shape
