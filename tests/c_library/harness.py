"""Builds C libraries as their users would, and calls them through ctypes."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from stagec import DType

PROGRAMS = Path(__file__).with_name("programs")
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror", "-Wl,--fatal-warnings"]
#: The dtypes in the order of their numbers in the header, which programs in C rely on.
_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"
DTYPES = [DType(name).dtype for name in _NAMES.split()]


def _run(name, *arguments):
    """The test is skipped if the program is not installed."""
    if shutil.which(name) is None:
        pytest.skip(f"it needs {name}")
    return subprocess.run([name, *map(str, arguments)], capture_output=True, text=True, timeout=120)


def tool(*command):
    """What a program prints that must succeed."""
    done = _run(*command)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def failure_of(*command):
    """What a program prints that must fail, and neither crash nor leak."""
    done = _run(*command)
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    assert "Sanitizer" not in done.stderr
    return done.stderr


def build(folder, source, *options, compiler="cc"):
    """An executable of `source` and of every object in `folder`."""
    program, objects = folder / Path(source).stem, sorted(folder.glob("*.o"))
    arguments = [*STRICT, *options, f"-I{folder}", PROGRAMS / source, "-x", "none", *objects]
    tool(compiler, *arguments, "-lpthread", "-lm", "-o", program)
    return program


class CTensor(ctypes.Structure):
    _fields_ = (
        ("dtype", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("data", ctypes.c_void_p),
    )

    @staticmethod
    def of(array, **changes):
        """It points into `array`. `changes` replace its fields."""
        fields = {"dtype": DTYPES.index(array.dtype), "rank": array.ndim, "shape": array.shape}
        fields |= {"data": array.ctypes.data, **changes}
        if (shape := fields["shape"]) is not None:
            fields["shape"] = (ctypes.c_int64 * len(shape))(*shape)
        tensor = CTensor(**fields)
        tensor.array = array
        return tensor

    def copy(self):
        array = np.empty(self.shape[: self.rank], DTYPES[self.dtype])
        ctypes.memmove(array.ctypes.data, self.data, array.nbytes)
        return array


class Failed(Exception):
    """A function of the library has failed, with this message."""


class Library:
    """The export of a callable, linked into a shared library and loaded."""

    def __init__(self, run, folder, target=None):
        run.export_c(folder, target=target)
        self.weights, path = folder / "model.weights", folder / "libmodel.so"
        tool(
            "cc",
            *STRICT,
            "-shared",
            "-Wl,-z,defs",
            folder / "model.o",
            "-lpthread",
            "-lm",
            "-o",
            path,
        )
        self.output_count = (folder / "model.h").read_text().count(" * outputs[")
        self.c = c = ctypes.CDLL(path)
        c.model_open.restype, c.model_error.restype = ctypes.c_void_p, ctypes.c_char_p
        c.model_run.argtypes, c.model_close.argtypes = [ctypes.c_void_p] * 3, [ctypes.c_void_p]

    def error(self):
        return self.c.model_error().decode()

    def open(self, weights=None, threads=0):
        handle = self.c.model_open(bytes(weights or self.weights), threads)
        if handle is None:
            raise Failed(self.error())
        return Session(self, handle)


class Session:
    def __init__(self, library, handle):
        self.library, self.handle = library, handle

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.library.c.model_close(self.handle)

    def run(self, *inputs):
        """The outputs as the session gives them. An input is an array or a `CTensor`."""
        tensors = [x if isinstance(x, CTensor) else CTensor.of(x) for x in inputs]
        outputs = (CTensor * self.library.output_count)()
        if self.library.c.model_run(self.handle, (CTensor * len(tensors))(*tensors), outputs):
            raise Failed(self.library.error())
        return list(outputs)

    def __call__(self, *inputs):
        return [output.copy() for output in self.run(*inputs)]


def assert_same_bits(outputs, expected):
    """`expected` is what the callable gives in Python."""
    expected = expected if isinstance(expected, tuple | list) else [expected]
    for output, wanted in zip(outputs, map(np.asarray, expected), strict=True):
        assert (output.dtype, output.shape) == (wanted.dtype, wanted.shape)
        assert output.tobytes() == wanted.tobytes()
