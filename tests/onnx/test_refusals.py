"""A model or an argument that cannot be used is refused, with an error that says why."""

import numpy as np
import onnx
import pytest

import stagec.onnx
from stagec import ShapeError, StagecError, UnsupportedError
from stagec.graph import InvalidArgumentError
from stagec.ir.limits import MAX_ONNX_NESTING
from stagec.onnx import Backend, InvalidModelError
from tests.helpers import sample
from tests.onnx.texts import parsed

_INPUTS = "float[1, 2, 4, 4] x, float[n, 4] rows, int64[4] indices, bool flag"
_STORED = """<int64 zero = {0}, int64[2] pair = {1, 2}, float[4] flat = {1, 1, 0, 1},
    float half = {0.5}, bool yes = {1}>"""
_BODY = "body = b (int64 i, bool c, float[] s) => (bool c, float[] s) {}"
_RELU = "g (float[2] x) => (float[] y) { y = Relu(x) }"

NODES = {
    "y = Constant()": (InvalidModelError, "needs one value"),
    'y = Constant<value_string = "a">()': (UnsupportedError, "no tensor for a value_string"),
    "y = Range(zero, zero, zero)": (InvalidModelError, "delta is zero"),
    "y = Reshape(x, flat)": (InvalidModelError, "must hold integers"),
    "y = CumSum(x, pair)": (InvalidModelError, "must be one number"),
    "y = Cast<to = 99>(x)": (InvalidModelError, "no element type"),
    "y = Cast<to = 8>(x)": (UnsupportedError, "no dtype string"),
    "y = GatherElements(x, indices)": (ShapeError, "need the rank of the data"),
    "y = Split<axis = 1>(x, pair)": (InvalidModelError, "1 outputs for 2 parts"),
    "y = Gemm(rows, x)": (ShapeError, "must be a matrix"),
    "y = LpNormalization<p = 3>(x)": (InvalidModelError, "must be 1 or 2"),
    "y = MaxPool<kernel_shape = [2, 2], strides = [0, 1]>(x)": (InvalidModelError, "positive"),
    "y = Resize(x)": (InvalidModelError, "needs scales or sizes"),
    "y = Resize(x, , flat)": (InvalidModelError, "positive and finite"),
    "y = DFT(x)": (ShapeError, "1 for real"),
    "y = DFT<axis = 3>(x)": (InvalidModelError, "cannot be the last"),
    "y = DFT(x, zero)": (InvalidModelError, "length must be positive"),
    "y = SequenceConstruct(x)": (UnsupportedError, "output 'y' is no tensor"),
    "o = Optional<type = float>()  y = OptionalGetElement(o)": (InvalidModelError, "is empty"),
    f'y = Loop("", "", x) <{_BODY}>': (InvalidModelError, "never ends"),
    f"y = Loop(zero, flag, x, x) <{_BODY}>": (InvalidModelError, "takes 3 inputs, not 4"),
}


@pytest.mark.parametrize("nodes", NODES)
def test_a_node(nodes):
    error, message = NODES[nodes]
    with pytest.raises(error, match=message):
        stagec.onnx.load(parsed(f"g ({_INPUTS}) => (float[] y) {_STORED} {{ {nodes} }}"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": [("n", 1)]}, "dims must be a mapping"),
        ({"values": {"z": 1}}, "no input 'z'"),
        ({"shapes": {"x": [3]}}, r"the input 'x': the model gives it the shape \[2\]"),
    ],
)
def test_an_option(options, message):
    with pytest.raises(StagecError, match=message):
        stagec.onnx.load(parsed(_RELU), **options)


def test_a_source_that_is_no_model(tmp_path):
    for source, message in ((7, "not a int"), (tmp_path, "not a file"), ("a\0", "cannot be read")):
        with pytest.raises(StagecError, match=message):
            stagec.onnx.load(source)
    with pytest.raises(InvalidModelError, match=r"absent\.onnx' cannot be read"):
        stagec.onnx.load(tmp_path / "absent.onnx")


def _chain_of_functions(depth, calls):
    """Each function calls the next one `calls` times."""
    header = '<domain: "my", opset_import: ["": 18, "my": 1]>'
    functions = [f"{header} f{depth} (a0) => (b) {{ b = Neg(a0) }}"]
    for level in range(1, depth):
        nodes = " ".join(f"a{i + 1} = my.f{level + 1}(a{i})" for i in range(calls))
        functions.append(f"{header} f{level} (a0) => (a{calls}) {{ {nodes} }}")
    return parsed("g (float[2] x) => (float[] y) { y = my.f1(x) }", functions="\n".join(functions))


def test_functions_that_nest_too_deep_or_multiply_their_nodes():
    stagec.onnx.load(_chain_of_functions(MAX_ONNX_NESTING, 1))
    with pytest.raises(UnsupportedError, match="nest over 32 deep"):
        stagec.onnx.load(_chain_of_functions(MAX_ONNX_NESTING + 1, 1))
    with pytest.raises(UnsupportedError, match="over 2000000 nodes"):
        stagec.onnx.load(_chain_of_functions(22, 2))


def test_a_converter_that_is_unusable():
    with pytest.raises(TypeError, match="a converter is a function"):
        stagec.onnx.register_converter("Relu", 3)
    with pytest.raises(TypeError, match="must be strs"):
        stagec.onnx.register_converter(abs)
    try:
        for result, message in ((None, "does not give the output 'y'"), ("a", "not a tensor")):
            stagec.onnx.register_converter("Relu", lambda node, x, result=result: result)
            with pytest.raises(StagecError, match=message):
                stagec.onnx.load(parsed(_RELU))
    finally:
        stagec.onnx.unregister_converter("Relu")


def test_the_inputs_of_the_backend():
    run, x = Backend.prepare(parsed(_RELU)).run, sample(2)
    assert run([onnx.numpy_helper.from_array(x)])["y"].tolist() == np.maximum(x, 0).tolist()
    for inputs in ([x, x], {"z": x}):
        with pytest.raises(InvalidArgumentError, match=r"the inputs are \['x'\]"):
            run(inputs)
    with pytest.raises(UnsupportedError, match="no tensor of a dtype"):
        run([np.array(["a", "b"])])
