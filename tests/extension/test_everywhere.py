"""Extension ops in the rest of stagec: lazy tensors, transforms, graphs, modules and files."""

import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import stagec
from stagec import (
    ParseError,
    StagecError,
    Tensor,
    TensorType,
    UnsupportedError,
    compilation,
    jit,
    vmap,
)
from stagec import functional as F
from stagec.compiler.driver import lower_to
from stagec.extension import MissingExtensionError, apply
from stagec.graph import OpCode
from stagec.ir import families
from tests.extension.ops import PACKAGE, Best, Compare, Positive, Times, fft, fir, snake, times
from tests.helpers import assert_close, sample
from tests.processes import WITHOUT_MLIR, run_python

MATRIX = TensorType("float32", ["rows", 6])
X = sample(3, 6)


def mixed(x):
    difference, is_less = apply(Compare(), [x, x[:, ::-1]])
    return apply(Best(), [snake(times(x)), F.where(is_less, difference, 0)])


def assert_mixed(results, x):
    y = 2 * x + np.sin(2 * x) ** 2 + np.minimum(x - x[:, ::-1], 0)
    for pair in zip(results, (y.max(1), y.argmax(1)), strict=True):
        assert_close(*pair)


def test_lazy_tensors():
    y = snake(times(Tensor(X)))
    assert y.is_pending
    assert_close(y, 2 * X + np.sin(2 * X) ** 2)
    assert_mixed(mixed(Tensor(X)), X)


def test_jit_takes_a_number_in_a_payload_as_static():
    by_number = jit(lambda x, factor: times(x, factor + 1))
    by_op = jit(lambda x, op: apply(op, [x])[0])
    for factor in (2.0, 3.0, 2.0):
        assert_close(by_number(X, factor), X * (factor + 1))
        assert_close(by_op(X, Times(factor)), X * factor)


def test_vmap_uses_a_rule_an_expansion_or_the_elements():
    def example(a, b):
        return [*fft(b, a), *apply(Best(), [b, a]), *apply(Compare(), [b, a[0]])]

    batch = sample(4, 3, 6)
    specs = TensorType("float32", ["batch", 3, 6]), X
    together = compilation.compile(vmap(example, (0, None)))(*specs)(batch, X)
    separate = compilation.compile(example)(X, X)
    for output, parts in zip(
        together, zip(*(separate(a, X) for a in batch), strict=True), strict=True
    ):
        assert_close(output, np.stack(parts))
    with pytest.raises(UnsupportedError, match=r"vmap has no rule for 'tests\.times\.v1'"):
        vmap(lambda x: times(x))(X)
    with pytest.raises(UnsupportedError, match="or apply it without using"):
        vmap(lambda x: apply(Best(), [x, x], using="cpu_kernel"))(batch)


def test_a_rule_sees_only_the_examples_that_take_its_branch():
    class Batched(Positive):
        family_id = "tests.batched.v1"

        def batch(self, tensors, mapped):
            return apply(self, tensors)

    def example(x):
        return F.cond(x[0] > 0, lambda x: apply(Batched(), [x])[0] * 2, lambda x: -x, x)

    x = np.array([[-1, -2], [3, 4], [-5, 6]], np.float32)
    assert vmap(example)(x).tolist() == [[1, 2], [6, 8], [5, -6]]


def test_the_round_trip_from_any_step():
    staged = compilation.stage(mixed)(MATRIX)
    assert str(compilation.parse(str(staged))) == str(staged)
    assert str(staged).count('"stage.extension"') == 4
    for text in (staged.module, lower_to(staged._program, "fuse")):
        assert_mixed(compilation.parse(text).compile()(X), X)


def test_an_edited_module_is_checked():
    text = str(compilation.stage(lambda x: times(x))(MATRIX))
    assert_close(compilation.parse(text.replace(":2.0", ":5.0")).compile()(X), 5 * X)
    for old, new, pattern in [
        ("times.v1", "times.v2", r"times\.v2.*only 'tests\.times\.v1'"),
        ("factor", "gain", "cannot be built from the payload"),
        ("using = []", 'using = ["fast"]', "one of elemental"),
    ]:
        with pytest.raises(ParseError, match=pattern):
            compilation.parse(text.replace(old, new))


def test_repeated_blocks_are_outlined():
    def model(x):
        for layer in range(6):
            x = snake(x @ F.constant_external(f"w{layer}", TensorType("float32", [6, 6])))
            x = F.tanh(times(x)) + mixed(x)[0][:, None] / 8
        return x

    weights = {f"w{layer}": sample(6, 6, seed=layer) / 4 for layer in range(6)}
    shared, flat = (
        compilation.compile(model, weights, allow_subgraphs=a)(X) for a in (True, False)
    )
    assert len(list(shared._program.source.entry.reachable())) == 2
    assert_close(shared(X), flat(X).to_numpy())


def test_a_model_graph_shows_and_edits_one_node():
    graph = stagec.graph.trace(lambda x: mixed(F.relu(x)), MATRIX)
    nodes = [node for node in graph.nodes() if node.op_code is OpCode.Extension]
    assert nodes[1].attributes == {
        "family": "tests.times.v1",
        "payload": '{"factor":2.0}',
        "using": [],
    }
    (relu,) = (node for node in graph.nodes() if node.op_code is OpCode.Relu)
    graph.replace([relu.output(0)], lambda x: times(x, 3.0) + times(x, 3.0), [relu.input(0)])
    graph.optimize()
    assert sum(node.op_code is OpCode.Extension for node in graph.nodes()) == 5
    graph.finalize()
    assert_mixed(graph.run([X]), 6 * X)


def test_a_node_is_added_from_the_attributes_of_another():
    graph = stagec.graph.trace(lambda x: F.relu(times(x)), MATRIX)
    old, relu = (node for node in graph.nodes() if node.op_code is not OpCode.Input)
    for edit, pattern in [({"family": "tests.none.v1"}, "missing"), ({"payload": 1}, "a str")]:
        with pytest.raises(StagecError, match=pattern):
            graph.add_node(OpCode.Extension, [old.output(0)], {**old.attributes, **edit})
    new = graph.add_node(OpCode.Extension, [old.output(0)], old.attributes)
    graph.replace_all_uses_with(relu.output(0), new.output(0))
    graph.finalize()
    assert_close(graph.run([X])[0], 4 * X)


def test_onnx_is_written_through_the_expansion(tmp_path):
    path = str(tmp_path / "best.onnx")
    stagec.graph.trace(lambda x: apply(Best(), [snake(x), x]), MATRIX).export_onnx(path)
    session = onnxruntime.InferenceSession(path)
    largest, _ = session.run(None, {session.get_inputs()[0].name: X})
    assert_close(largest, (2 * X + np.sin(X) ** 2).max(1))
    with pytest.raises(UnsupportedError, match=r"tests\.times\.v1' has no expansion"):
        stagec.graph.trace(lambda x: times(x), MATRIX).export_onnx(path)


def test_an_onnx_converter_applies_an_op():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17, "tests": 1]>
        main (float[n, 6] x) => (float[n, 6] y) { y = tests.Times(x) }
    """)
    stagec.onnx.register_converter("Times", lambda node, x: times(x), domain="tests")
    try:
        assert_close(stagec.onnx.Backend.prepare(model).run([X])[0], 2 * X)
    finally:
        stagec.onnx.unregister_converter("Times", domain="tests")


def test_an_artifact_names_a_missing_family_or_another_version(tmp_path, monkeypatch):
    path = tmp_path / "mixed.stagec"
    compilation.compile(mixed)(MATRIX).export(path)
    stagec.load(path).export(tmp_path / "arm.stagec", target="aarch64")
    monkeypatch.setattr(families, "classes", {Times.family_id: Times})
    assert_mixed(stagec.load(path)(X), X)
    for known, advice in [({}, "install its package"), ({"tests.times.v2": Times}, "times.v2")]:
        monkeypatch.setattr(families, "classes", known)
        with pytest.raises(MissingExtensionError, match=rf"'tests\.times\.v1' is needed.*{advice}"):
            stagec.load(path)


@pytest.mark.sweep
def test_the_installed_package_is_found_by_its_entry_point(tmp_path):
    source, site = shutil.copytree(PACKAGE, tmp_path / "source"), tmp_path / "site"
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    compilation.compile(lambda x: snake(fir(x, x[0])))(MATRIX).export(tmp_path / "native")
    compilation.compile(lambda x: fft(x)[0])(MATRIX).export(tmp_path / "host")
    code = """
        import importlib, numpy, stagec
        folder, x = sys.argv[1], numpy.ones((1, 6), "float32")
        print(round(stagec.load(folder + "/native")(x).item(), 2))
        try:
            stagec.load(folder + "/host")
        except stagec.ArtifactError as error:
            print("stagec_signal.fft.v1" in str(error))
        sys.path.append(folder + "/site")
        print(stagec.load(folder + "/host")(x).tolist()[0][0])
    """
    assert run_python(WITHOUT_MLIR, code, arguments=[tmp_path]).split() == ["6.08", "True", "6.0"]
