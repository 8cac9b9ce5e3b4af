"""Tells a file's format from its name or its first bytes.

An error can then say what a wrong input is, and no output gets the suffix of another format.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from enum import Enum
from pathlib import Path

from stagec.errors import InvalidValueError, StagecError

_WEIGHTS = "give it to stagec.load_weights, or to a command's --weights"


class Format(Enum):
    """What a file is, the suffixes that say so, a pattern for its first bytes, and how to use it.

    The first pattern that matches counts: a safetensors file begins with a length, which can look
    like any other format's mark.
    """

    SAFETENSORS = "a safetensors file of weights", ".safetensors", rb".{4}\0{4}\{", _WEIGHTS
    ARTIFACT = "a stagec artifact", ".stagec", rb"\x89STAGEC\n", "give it to stagec.load"
    MLIR_BYTECODE = "MLIR bytecode", ".mlirbc", rb"ML\xefR", "give it to compilation.parse"
    MLIR_TEXT = (
        "MLIR text",
        ".mlir",
        rb'#loc\d* = |module (attributes )?\{|"builtin\.module"|func\.func ',
        "give it to compilation.parse",
    )
    ONNX = (
        "an ONNX model",
        ".onnx .pb",
        rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]",  # `ir_version`, and a later field.
        "give it to stagec.onnx.load",
    )
    PYTORCH = (
        "a PyTorch checkpoint",
        ".pt .pth .ckpt",
        rb"PK\x03\x04.{26}[^\0]*?/data\.pkl|\x80[\x02-\x05](\x95.{8})?\x8a\x0al\xfc\x9cF",
        _WEIGHTS,
    )
    NPZ = "a .npz file", ".npz", rb"PK\x03\x04.{26}[^\0]*?\.npy", _WEIGHTS
    NPY = "a .npy file", ".npy", rb"\x93NUMPY", "give it to numpy.load"
    GGUF = "a GGUF file", ".gguf", rb"GGUF", _WEIGHTS
    HDF5 = (
        "an HDF5 file",
        ".h5 .hdf5",
        rb"\x89HDF",
        "stagec cannot read that format, so get the model as safetensors or ONNX",
    )
    MOBILE_MODEL = (
        "a TFLite or ORT model",
        ".tflite .ort",
        rb".{4}(TFL3|ORTM)",
        "stagec cannot read that format, so get the model as ONNX",
    )
    COMPRESSED = (
        "a compressed file",
        ".gz .xz .zst .zip",
        rb"\x1f\x8b\x08|\xfd7zXZ|\x28\xb5\x2f\xfd",
        "unpack it first",
    )
    JSON = "JSON", ".json", rb'\s*\{\s*"', "an index of shards goes to stagec.load_weights"
    LFS_POINTER = (
        "a Git LFS pointer",
        "",
        rb"version https://git-lfs\.",
        "fetch the file that it stands for with `git lfs pull`",
    )
    WEB_PAGE = (
        "a web page",
        ".html .htm",
        rb"\s*(?i:<!doctype html|<html)",
        "if it was downloaded, download the raw file instead",
    )
    NATIVE = (
        "a native library or object file",
        ".so .dylib .dll .a .lib .o .obj .exe .cubin .wasm",
        rb"\x7fELF",
        "stagec reads no such file",
    )
    SOURCE = "source code", ".py .c .cc .cpp .cu .h .hpp", None, ""
    LLVM_IR = "LLVM IR", ".ll", None, ""
    LLVM_BITCODE = "LLVM bitcode", ".bc", None, ""
    ASSEMBLY = "assembly", ".s .asm .ptx", None, ""

    def __init__(self, noun: str, suffixes: str, start: bytes | None, advice: str) -> None:
        self.noun, self.suffixes, self.start, self.advice = noun, suffixes.split(), start, advice


def format_by_name(path: Path) -> Format | None:
    """The format that the suffix names, in any case, and before a version as in `libm.so.6`."""
    suffix = os.path.splitext(re.sub(r"(?<=\.so)[.0-9]+$", "", path.name.lower()))[1]
    return next((format for format in Format if suffix in format.suffixes), None)


def format_by_content(path: Path) -> Format | None:
    """The format that a plain file's first bytes show. A pipe is not read."""
    start = b""
    if os.path.isfile(path):
        with suppress(OSError), path.open("rb") as file:
            start = file.read(1024)
    return next((f for f in Format if f.start and re.match(f.start, start, re.DOTALL)), None)


def check_input(path: Path, wanted: str, refusal: type[StagecError], *formats: Format) -> None:
    """Refuses a link that leads nowhere, and a file that is plainly in none of these formats."""
    if os.path.islink(path) and not os.path.exists(path):
        raise refusal(
            f"{str(path)!r} is a dangling link: it points to {os.readlink(path)!r}, which does not "
            "exist; copy or download the file itself"
        )
    found = format_by_content(path)
    if found is not None and found not in formats:
        raise refusal(f"{str(path)!r} is not {wanted}, but {found.noun}; {found.advice}")


def check_output(path: Path, *formats: Format) -> None:
    """Refuses a name that promises something other than these formats."""
    named = format_by_name(path)
    if named is not None and named not in formats:
        written = " or ".join(f"{format.noun} ({format.suffixes[0]})" for format in formats)
        raise InvalidValueError(
            f"the name {str(path)!r} stands for {named.noun}, but this can write only {written}; "
            "name another output"
        )
