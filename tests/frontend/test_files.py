"""Modules that leave the process with the arrays that they captured."""

import os
import subprocess
import sys

import numpy as np
import pytest

from stagec import InvalidTypeError, InvalidValueError, ParseError, compilation
from stagec.ir.mlir import to_bytecode
from tests.frontend.helpers import spec

READER = """
import pathlib, sys
from stagec import compilation
for file in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    print(file.name, compilation.parse(file).compile()(1.0).item())
"""


def with_table(length):
    table = np.arange(length) % 7
    return compilation.stage(lambda x: (x * table).sum())(spec())


def test_another_process_finds_the_captured_arrays(tmp_path):
    small, large = with_table(7_000), with_table(70_000)
    (tmp_path / "a").write_text(str(small))
    (tmp_path / "b").write_bytes(to_bytecode(small.module))
    large.save(tmp_path / "c.mlir")
    large.save(str(tmp_path / "d.mlirbc"))
    assert len(str(large)) < 5_000
    assert "func.func" in (tmp_path / "c.mlir").read_text()
    assert (tmp_path / "d.mlirbc").read_bytes().startswith(b"ML\xefR")
    printed = subprocess.check_output([sys.executable, "-c", READER, tmp_path], text=True)
    assert printed.splitlines() == [
        "a 21000.0",
        "b 21000.0",
        "c.mlir 210000.0",
        "d.mlirbc 210000.0",
    ]


def test_a_failed_save_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    file = tmp_path / "model.mlir"
    file.write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(InvalidValueError, match=r"model\.mlir.*No space"):
        with_table(3).save(file)
    assert (list(tmp_path.iterdir()), file.read_text()) == ([file], "old")


def test_bad_paths_and_files_are_named(tmp_path):
    for path in (tmp_path / "absent" / "a.mlir", tmp_path, tmp_path / "a\0"):
        with pytest.raises(InvalidValueError, match="cannot be written"):
            with_table(3).save(path)
        with pytest.raises(ParseError, match="cannot be read"):
            compilation.parse(path)
    with pytest.raises(InvalidTypeError, match="a path"):
        with_table(3).save(3)
    (tmp_path / "bad.mlir").write_text("\nnonsense")
    with pytest.raises(ParseError, match=r"bad\.mlir:2"):
        compilation.parse(tmp_path / "bad.mlir")
