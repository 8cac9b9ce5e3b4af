"""The commands on the cache, on artifacts and on modules."""

import io
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import stagec
from stagec import BufferType, compilation
from stagec import functional as F
from stagec.cli import main, running
from tests.deploying import model
from tests.processes import WITHOUT_MLIR, run_python


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    staged = model.stage()
    staged.save("model.mlir")
    staged.compile(model.WEIGHTS).export("bound.stagec")
    save_file(model.WEIGHTS, "w.safetensors")
    np.savez("other.npz", **model.OTHER_WEIGHTS)
    np.save("tokens.npy", model.TOKENS)
    np.savez("named.npz", **{"batch['tokens']": model.TOKENS})
    np.savez("unnamed.npz", model.TOKENS)


@pytest.fixture
def stagec_(capsys):
    """Runs a command that must succeed, and gives what it prints, with single spaces."""

    def run(line):
        assert main(line.split()) == 0
        return " ".join(capsys.readouterr().out.split())

    return run


def check_output(weights):
    with np.load("out.npz") as out:
        model.check(model.Result(out["result.y"], out["result.count"]), weights)


def test_info(stagec_):
    printed = stagec_("info")
    assert f"numpy {np.__version__}" in printed
    assert f"threads {stagec.get_num_threads()} GPU" in printed


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out.startswith("stagec ")


def test_cache(stagec_, monkeypatch):
    monkeypatch.setenv("STAGEC_CACHE_DIR", "cache")
    compilation.compile(lambda x: x + 0.4321)(np.ones(1))
    assert stagec_("cache").startswith("folder cache entries 1")
    assert "entries 0 bytes 0" in stagec_("cache clear")


@pytest.mark.parametrize("file", ["model.mlir", "bound.stagec"])
def test_inspect(stagec_, file):
    printed = stagec_(f"inspect {file}")
    assert "inputs batch['tokens']: int64[n] outputs result.y: float32[" in printed
    assert "dims n: from 1 to inf weights w: float32[64, 70]" in printed
    assert "func.func @model" in stagec_(f"inspect {file} --module")
    assert "stagec_entry" in stagec_(f"inspect {file} --assembly")


def test_compile_and_run(stagec_):
    stagec_("run model.mlir --weights other.npz named.npz -o out.npz")
    check_output(model.OTHER_WEIGHTS)
    stagec_("compile model.mlir --weights w.safetensors")
    stagec_("run model.stagec unnamed.npz -o out.npz")
    check_output(model.WEIGHTS)
    assert stagec_("run model.stagec tokens.npy").endswith("result.count: int64[] 300")
    stagec_("compile model.stagec --target aarch64 --no-weights -o arm.stagec")
    printed = stagec_("inspect arm.stagec")
    assert "packed weights none" in printed
    assert "aarch64" in printed


def test_buffers_are_outputs_and_bfloat16_survives(stagec_):
    bfloat16 = stagec.DType.bfloat16.dtype
    double = compilation.stage(lambda x: F.buffer_store(x, x * 2))(BufferType(bfloat16, [2]))
    double.save("double.mlir")
    np.save("x.npy", np.array([1, 3], bfloat16))
    stagec_("run double.mlir x.npy -o y.npy")
    assert np.load("y.npy").view(bfloat16).tolist() == [2, 6]


def test_bench(stagec_):
    assert "calls 3 opening" in stagec_("bench bound.stagec tokens.npy --calls 3")
    assert "GFLOP/s" in stagec_("bench model.mlir --dim n=5 --weights other.npz --profile")


def test_commands_on_artifacts_need_no_mlir(tmp_path):
    code = """
        import os
        from stagec.cli import main
        os.chdir(sys.argv[1])
        print([main(line.split()) for line in sys.argv[2:]])
    """
    lines = ["info", "cache", "inspect bound.stagec", "bench bound.stagec --dim n=2"]
    lines += ["compile bound.stagec --weights other.npz -o b", "run b tokens.npy -o out.npz"]
    printed = run_python(WITHOUT_MLIR, code, arguments=[tmp_path, *lines, "inspect model.mlir"])
    assert printed.endswith("[0, 0, 0, 0, 0, 0, 1]")
    check_output(model.OTHER_WEIGHTS)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run bound.stagec", "takes 1 arrays (batch['tokens'])"),
        ("run bound.stagec other.npz", "holds w, but the program takes"),
        ("run bound.stagec model.mlir", ".npy or .npz file, but MLIR text"),
        ("run bound.stagec objects.npy", "no .npy or .npz file"),
        ("run bound.stagec unclosed.npy", "no .npy or .npz file"),
        ("run bound.stagec absent.npy", "No such file"),
        ("run bound.stagec tokens.npy -o out.npy", "need a .npz"),
        ("run bound.stagec tokens.npy --quantize int8", "already compiled"),
        ("run model.mlir tokens.npy --activations", "needs --quantize"),
        ("run model.mlir tokens.npy --quantize float16 --activations", "for weights only"),
        ("run model.mlir tokens.npy", "not bound"),
        ("bench bound.stagec", "--dim n=SIZE"),
        ("bench bound.stagec --dim n=0", "below its minimum"),
        ("compile bound.stagec", "would replace"),
        ("run tokens.npy bound.stagec", "holds arrays"),
        ("inspect short.stagec", "truncated"),
        ("compile model.mlir --weights w.safetensors --no-weights", "not both"),
        ("bench bound.stagec tokens.npy --dim n=3", "leave out --dim"),
        ("run bound.stagec tokens.npy -o out.txt", "must be a .npy or .npz file"),
    ],
)
def test_a_mistake_gives_one_line(capsys, line, message):
    Path("short.stagec").write_bytes(Path("bound.stagec").read_bytes()[:100])
    Path("unclosed.npy").write_bytes(Path("tokens.npy").read_bytes().replace(b"}", b"("))
    np.save("objects.npy", np.array([{}]))
    assert main(line.split()) == 1
    (printed,) = capsys.readouterr().err.splitlines()
    assert message in printed


@pytest.mark.parametrize(
    ("option", "message"), [("--dim=n", "is not NAME=SIZE"), ("--calls=0", "is not an int from 1")]
)
def test_a_malformed_option_gives_one_line(capsys, option, message):
    with pytest.raises(SystemExit, match="1"):
        main(["bench", "bound.stagec", option])
    (printed,) = capsys.readouterr().err.splitlines()
    assert message in printed


def test_only_the_file_is_required(capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["bench"])
    assert capsys.readouterr().err.endswith("are required: FILE\n")


def test_a_name_that_the_terminal_cannot_show_is_escaped(monkeypatch):
    compilation.compile(F.relu, name="caf\u00e9")(np.ones(1, np.float32)).export("named.stagec")
    monkeypatch.setattr("sys.stdout", output := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["inspect", "named.stagec"]) == 0
    output.flush()
    assert rb"caf\xe9" in output.buffer.getvalue()


def test_an_output_may_have_the_name_of_an_argument_of_savez():
    arrays = {"file": np.arange(3), "allow_pickle": np.ones((2, 1), np.float32)}
    running.write_arrays(Path("out.npz"), arrays)
    np.testing.assert_equal(running.read_arrays(Path("out.npz")), arrays)
