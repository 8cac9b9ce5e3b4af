"""`stagec opt`."""

import subprocess
import sys

import pytest

from stagec.cli import main
from stagec.compiler import STEP_NAMES
from stagec.ir.mlir import from_mlir, to_bytecode, to_mlir

TEXT = """func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = "stage.relu"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}
"""


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "program.mlir"
    path.write_text(TEXT)
    return path


@pytest.mark.parametrize("step", STEP_NAMES)
def test_every_step_prints(source, step, capsys):
    assert main(["opt", str(source), "--to", step]) == 0
    printed = capsys.readouterr()
    assert len(printed.out.splitlines()) > 1
    assert printed.err == ""


def test_bytecode_is_read_and_the_output_can_be_read_again(source, tmp_path):
    source.write_bytes(to_bytecode(to_mlir(from_mlir(TEXT))))
    output = tmp_path / "fused.mlir"
    assert main(["opt", str(source), "--to", "fuse", "-o", str(output)]) == 0
    assert [node.op.name for node in from_mlir(output.read_text()).entry.nodes] == ["kernel"]


def test_a_wrong_module_gives_one_line(source, capsys):
    source.write_text(TEXT.replace("relu", "bitwise_invert"))
    assert main(["opt", str(source), "--to", "stage"]) == 1
    reason = "bitwise_invert(float32[4]): it is not defined for float32"
    assert capsys.readouterr() == ("", f"stagec: error: {source}:2: {reason}\n")


def test_a_missing_file_gives_one_line(tmp_path, capsys):
    path = tmp_path / "absent.mlir"
    assert main(["opt", str(path), "--to", "stage"]) == 1
    assert capsys.readouterr().err == f"stagec: error: {path}: No such file or directory\n"


def test_a_wrong_step_lists_the_steps(source, capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["opt", str(source), "--to", "nowhere"])
    assert "simplify" in capsys.readouterr().err


@pytest.mark.sweep
def test_the_module_runs_as_a_program_on_the_standard_input():
    command = [sys.executable, "-m", "stagec", "opt", "-", "--to", "stage"]
    done = subprocess.run(command, input=b"ML\xefR", capture_output=True)
    assert done.returncode == 1
    assert done.stderr.startswith(b"stagec: error: ")
    assert done.stderr.count(b"\n") == 1
    assert b"runpy" not in done.stderr
