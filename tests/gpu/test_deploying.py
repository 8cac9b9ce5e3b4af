"""GPU programs in artifacts, pickles and the cache."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import stagec
from stagec import CPU, Accelerator, TensorType, compilation
from stagec import functional as F
from stagec.compiler.cache import memory
from stagec.errors import ArtifactError, DeviceError
from stagec.runtime.artifacts import container
from stagec.runtime.cuda.devices import using_drivers
from tests.gpu.harness import GPU

X, ROWS = np.arange(8, dtype=np.float32), np.array([2, -1, 0], np.int32)
WEIGHTS = {"w": X + 1}
EXPECTED = (4 * (X + (X + 1) ** 2))[ROWS]


def model(x, rows):
    weight = F.constant_external("w", TensorType("float32", [8], x.device))
    _, y = F.while_loop(
        lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] * 2), (0, x + weight * weight)
    )
    return F.take(y, rows)


def compiled(device=GPU):
    specs = TensorType("float32", [8], device), TensorType("int32", ["n"], device)
    return compilation.compile(model, WEIGHTS)(*specs)


def assert_right(run, place=GPU):
    result = run(X, ROWS)
    assert result.device.place == place
    np.testing.assert_array_equal(result.to_numpy(), EXPECTED)


def no_gpu(number):
    raise DeviceError("there is no NVIDIA GPU")


@pytest.mark.parametrize("has_weights", [True, False])
def test_an_artifact_is_written_without_a_gpu(tmp_path, has_weights):
    with using_drivers(no_gpu):
        compiled(Accelerator(1, "sm_80")).export(tmp_path / "a", weights=has_weights)
    run = stagec.load(tmp_path / "a", None if has_weights else WEIGHTS)
    assert_right(run, Accelerator(1))
    with pytest.raises(IndexError, match=r"index 8 is out of range(?s:.*)test_deploying\.py"):
        run(X, ROWS + 6)


def test_loading_and_binding_need_no_mlir(tmp_path):
    compiled().export(tmp_path / "a", weights=False)
    program = (
        "import sys; sys.modules['mlir'] = None; import numpy, stagec;"
        "print(stagec.load(sys.argv[1], {'w': numpy.ones(8, 'float32')}).assembly())"
    )
    assert b".entry" in subprocess.check_output([sys.executable, "-c", program, tmp_path / "a"])


def test_a_pickle_holds_the_weights_that_were_uploaded():
    assert_right(pickle.loads(pickle.dumps(compiled())))


@pytest.mark.parametrize(
    ("device", "target", "place"), [(GPU, "sm_80", GPU), (CPU(), "sm_90", GPU)]
)
def test_export_for_another_target(tmp_path, device, target, place):
    compiled(device).export(tmp_path / "a", target=target)
    run = stagec.load(tmp_path / "a")
    assert f".target {target}" in run.assembly()
    assert_right(run, place)


def test_the_disk_cache_serves_every_gpu_of_an_arch():
    compiled()
    memory.clear()
    run = compiled(Accelerator(1))
    assert run.stats.cache_hit
    assert_right(run, Accelerator(1))


def first_step(gpu, kind):
    return next(step for body in gpu["host"]["functions"] for step in body if step["kind"] == kind)


@pytest.mark.parametrize(
    "damage",
    [
        lambda gpu: gpu.update(arch="sm_10"),
        lambda gpu: gpu["host"]["functions"].pop(),
        lambda gpu: gpu["host"]["is_buffer"].pop(),
        lambda gpu: gpu["host"]["kernels"][-1]["launches"][0]["grid"].pop(),
        lambda gpu: gpu["host"]["kernels"][-1]["launches"][0].update(dims=["other"]),
        lambda gpu: first_step(gpu, "kernel").update(kernel=99),
        lambda gpu: first_step(gpu, "check_indices").update(check=99),
        lambda gpu: first_step(gpu, "copy")["target"].update(kind="slot", number=99),
        lambda gpu: first_step(gpu, "copy")["source"].update(kind="weight", number=99),
        lambda gpu: first_step(gpu, "loop")["body"][0].update(function=99),
        lambda gpu: first_step(gpu, "loop")["body"][0].update(parameters=[]),
    ],
)
def test_a_malformed_artifact_is_an_error(tmp_path, damage):
    compiled().export(path := tmp_path / "a")
    contents = container.unpack(memoryview(path.read_bytes()))
    damage(contents.header["gpu"])
    path.write_bytes(b"".join(container.pack(contents)))
    with pytest.raises(ArtifactError, match="cannot be loaded"):
        stagec.load(path)
