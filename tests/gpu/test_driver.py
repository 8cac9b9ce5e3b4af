"""The real driver file, through the real cuda-bindings."""

import ctypes.util
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from stagec.errors import DeviceError
from stagec.runtime.cuda import devices

ROOT = Path(__file__).parents[2]


@pytest.mark.quick
def test_every_call_reaches_a_stand_in_for_libcuda(tmp_path):
    pytest.importorskip("cuda.bindings")
    if shutil.which("cc") is None:
        pytest.skip("the stand-in needs a C compiler")
    library, source = tmp_path / "libcuda.so.1", ROOT / "tests/gpu/libcuda/resolver.c"
    options = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
    subprocess.run(["cc", *options, "-o", library, source], check=True)
    command = [sys.executable, "-m", "tests.gpu.libcuda.scenario", library]
    child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert child.returncode == 0, child.stderr
    source = (ROOT / "stagec/runtime/cuda/driver.py").read_text()
    # The stand-in's C part answers cuGetProcAddress.
    written = set(re.findall(r'(?:cuda\.|")(cu[A-Z]\w+)', source)) - {"cuGetProcAddress"}
    assert {name.removesuffix("WithFlags") for name in child.stdout.split()} == written


def test_a_missing_driver_is_a_clear_error():
    pytest.importorskip("cuda.bindings")
    if ctypes.util.find_library("cuda"):
        pytest.skip("this machine has the driver")
    with pytest.raises(DeviceError, match="needs NVIDIA's driver"):
        devices.open_cuda(0)


def test_missing_bindings_are_a_clear_error(monkeypatch):
    monkeypatch.delitem(sys.modules, "stagec.runtime.cuda.driver", raising=False)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(DeviceError, match="pip install cuda-bindings"):
        devices.open_cuda(0)
