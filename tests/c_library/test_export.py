"""What `export_c` and `stagec compile --c` write, and what they refuse."""

import errno
import itertools
import os
import re

import pytest

import stagec
from stagec import compilation
from stagec.cli import main
from stagec.errors import InvalidTypeError, InvalidValueError, UnsupportedError, WeightError
from stagec.extension import apply
from tests.c_library.harness import tool
from tests.deploying import model
from tests.extension.ops import Times
from tests.helpers import sample
from tests.onnx.texts import parsed
from tests.processes import WITHOUT_MLIR, run_python


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*") if path.suffix != ".so"}


def test_only_the_four_functions_are_visible(library):
    path = library.weights.with_suffix(".o")
    names = tool("nm", "--defined-only", "--extern-only", "--format=just-symbols", path).split()
    assert names == ["model_close", "model_error", "model_open", "model_run"]
    segments = tool("readelf", "--wide", "--segments", path.with_name("libmodel.so"))
    assert re.search(r"GNU_STACK.* RW ", segments)


def test_the_header_lists_the_inputs_and_outputs(library):
    assert (
        " * inputs[0] is batch['tokens']: int64[n].\n"
        " * outputs[0] is result.y: float32[(n + 1) // 2, 70].\n"
        " * outputs[1] is result.count: int64[].\n"
        " * The size n is at least 1.\n"
    ) in library.weights.with_suffix(".h").read_text()


def test_the_command_writes_the_same_files_with_no_compiler(
    run, library, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")
    run.export("model.stagec")
    assert main(["compile", "model.stagec", "--c", "new/folder"]) == 0
    assert capsys.readouterr().out.count("wrote new/folder/model.") == 3
    assert files_in(tmp_path / "new/folder") == files_in(library.weights.parent)
    for options, message in [
        ("--c out -o out.stagec", "not both"),
        ("--c out --no-weights", "excludes --no-weights"),
        ("--name mine", "needs --c"),
        ("--c out --name my-model", "no C identifier"),
        ("--c model.stagec", "cannot be made: it is a file"),
    ]:
        assert main(f"compile model.stagec {options}".split()) == 1
        assert message in capsys.readouterr().err
    assert sorted(os.listdir()) == ["model.stagec", "new"]


@pytest.mark.sweep
def test_the_command_quantizes_an_onnx_model_for_another_cpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "m (float[n, 128] image) => (float[n, 96] scores) { scores = MatMul(image, w) }"
    (tmp_path / "m.onnx").write_bytes(parsed(text, w=sample(128, 96)).SerializeToString())
    line = "compile m.onnx --c . --name net --quantize int4 --target aarch64"
    assert main(line.split()) == 0
    header = (tmp_path / "net.h").read_text()
    assert "inputs[0] is image: float32[n, 128].\n * outputs[0] is scores: float32[n, 96]" in header
    assert (tmp_path / "net.weights").stat().st_size < 128 * 96


@pytest.mark.parametrize("name", ["", "2nd", "my model", "../model", "model\n", "modèle"])
def test_a_name_must_be_an_identifier(run, tmp_path, name):
    with pytest.raises(InvalidValueError, match="is no C identifier"):
        run.export_c(tmp_path, name)


def test_what_cannot_run_alone_is_refused(run, tmp_path):
    folder = tmp_path / "library"
    calls_back = compilation.compile(lambda x: apply(Times(2.0), [x]))(sample(3))
    with pytest.raises(UnsupportedError, match=r"host reference of 'tests\.times\.v1'"):
        calls_back.export_c(folder)
    with pytest.raises(WeightError, match=r"the weights \('w'\) are not bound"):
        model.stage().compile().export_c(folder)
    with pytest.raises(UnsupportedError, match="sm_90 is a GPU"):
        run.export_c(folder, target="sm_90")
    with pytest.raises(InvalidValueError, match="'riscv' is no target"):
        run.export_c(folder, target="riscv")
    with pytest.raises(InvalidTypeError, match="is a str, not None"):
        run.export_c(folder, None)
    assert not folder.exists()


@pytest.mark.sweep
def test_a_program_for_a_gpu_needs_a_target(tmp_path):
    run = compilation.stage(lambda x: x + 1)(sample(3)).to(stagec.Accelerator(0, "sm_80")).compile()
    with pytest.raises(UnsupportedError, match="is for the GPU sm_80"):
        run.export_c(tmp_path)
    run.export_c(tmp_path, target="aarch64")
    assert "aarch64" in (tmp_path / "model.h").read_text()


@pytest.mark.sweep
def test_a_jitted_function_must_be_one_program_that_needs_no_python(tmp_path):
    negate = stagec.jit(lambda x: -x)
    for count in (0, 2):
        with pytest.raises(InvalidValueError, match=f"holds {count} programs"):
            negate.export_c(tmp_path)
        negate(sample(1)), negate(sample(2))
    appends, divides = (
        stagec.jit(lambda xs: xs.append(-xs[0])),
        stagec.jit(lambda x, n: x * (6 // n)),
    )
    appends([sample(1)]), divides(sample(1), 2)
    with pytest.raises(UnsupportedError, match="changes Python's variables or containers"):
        appends.export_c(tmp_path)
    with pytest.raises(UnsupportedError, match="computes with a Python number"):
        divides.export_c(tmp_path)


@pytest.mark.sweep
def test_writing_needs_mlir(run, tmp_path):
    run.export(tmp_path / "model.stagec")
    script = """
        import sys, stagec
        try:
            stagec.load(sys.argv[1] + "/model.stagec").export_c(sys.argv[1])
        except stagec.errors.UnsupportedError as error:
            print(error.message)
    """
    assert "a C library needs MLIR" in run_python(WITHOUT_MLIR, script, arguments=[tmp_path])


def test_a_failed_write_loses_nothing(run, tmp_path, monkeypatch):
    writes = itertools.count(1)

    def fill_the_disk(descriptor):
        if next(writes) % 3 == 0:
            raise OSError(errno.ENOSPC, "No space left on device")

    old = {f"model.{suffix}": b"old" for suffix in ("h", "o", "weights")}
    for name, contents in old.items():
        (tmp_path / name).write_bytes(contents)
    monkeypatch.setattr(os, "fsync", fill_the_disk)
    for folder in (tmp_path, tmp_path / "new" / "folder"):
        with pytest.raises(InvalidValueError, match=r"model\.weights' cannot be written: No space"):
            run.export_c(folder)
    assert files_in(tmp_path) == old
