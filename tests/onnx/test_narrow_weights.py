"""Weights of 2 to 8 bits give ONNX Runtime's values, and stay as small as they are."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import stagec.onnx
from stagec.errors import UnsupportedError
from tests.helpers import assert_close
from tests.kernels.emulated_dots import emulate
from tests.onnx.nodes import compare, model_with, node
from tests.onnx.quantized_models import RANDOM, floats, run, scales
from tests.onnx.texts import by_onnx_runtime, op_counts

sweep = pytest.mark.sweep
FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]


def random_bytes(*shape):
    return RANDOM.integers(0, 256, shape, np.uint8)


def codes(name, *shape):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    if name.startswith("float"):
        return (2 * floats(*shape)).astype(dtype)
    info = ml_dtypes.iinfo(dtype)
    return RANDOM.integers(info.min, info.max + 1, shape).astype(dtype)


def product_in_blocks(bits, size, zeros, level=0, depth=300, columns=37, dtype=np.float32):
    blocks = -(-depth // size)
    weights = {
        "w": random_bytes(columns, blocks, size * bits // 8),
        "s": (scales(columns, blocks) / 2 ** (bits - 2)).astype(dtype),
        "b": floats(columns).astype(dtype),
    }
    if zeros == "packed":
        weights["z"] = random_bytes(columns, -(-blocks * bits // 8))
    elif zeros == "floats":
        weights["z"] = RANDOM.uniform(0, 2**bits, (columns, blocks)).astype(dtype)
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": size, "accuracy_level": level}
    only = node("com.microsoft.MatMulNBits", f"x,w,s,{'z' if zeros else ''},,b", **sizes)
    x = floats(2, 20, depth).astype(dtype)
    model = model_with([only], {"x": (x, ["batch", "n", depth])}, **weights)
    return model, {"x": x}, {"x": x[:1, :1]}


@pytest.mark.parametrize(
    ("bits", "size", "zeros"),
    [
        (4, 32, "packed"),
        *(
            pytest.param(*case, marks=sweep)
            for case in [(4, 16, None), (4, 256, "floats"), (2, 64, "packed"), (8, 128, "packed")]
        ),
    ],
)
def test_a_product_with_codes_in_blocks(bits, size, zeros):
    compare(*product_in_blocks(bits, size, zeros))


@pytest.mark.cpu_only
def test_products_of_one_input_share_a_kernel_whose_weights_stay_narrow():
    sizes = {"K": 256, "N": 64, "block_size": 32}
    nodes = [node("com.microsoft.MatMulNBits", f"x,w{x},s{x}", x, **sizes) for x in "qk"]
    weights = {f"w{x}": random_bytes(64, 8, 16) for x in "qk"}
    weights |= {f"s{x}": scales(64, 8) for x in "qk"}
    inputs = {"x": floats(1, 256)}
    graph = compare(model_with([*nodes, node("Mul", "q,k")], inputs, **weights), inputs)
    (stored,) = graph.compiled._program.executable.program.stored
    assert stored.nbytes == sum(x.nbytes for x in weights.values())


@sweep
def test_a_product_in_float16():
    compare(*product_in_blocks(4, 32, None, dtype=np.float16))


def check_rounded(bits, size, zeros):
    """Rounding changes nothing here, as each block holds whole 127ths of its peak."""
    model, *feeds = product_in_blocks(bits, size, zeros, level=4)
    graph = stagec.onnx.load(model)
    graph.finalize()
    exact = onnx.ModelProto.FromString(model.SerializeToString())
    next(x for x in exact.graph.node[0].attribute if x.name == "accuracy_level").i = 0
    for feed in feeds:
        x = np.round(np.clip(feed["x"] * 60, -127, 127))
        x[..., ::16], x[0, 0] = -127, 127
        x /= 64
        assert_close(graph.run({"x": x})[0], by_onnx_runtime(exact, {"x": x})[0])


@sweep
@pytest.mark.parametrize(
    ("instruction", "bits", "size", "zeros"),
    [
        (None, 4, 32, None),
        (None, 4, 128, None),
        (None, 2, 256, "packed"),
        (None, 8, 32, "packed"),
        (None, 8, 128, None),
        (None, 8, 64, "packed"),
        ("vpdpbusd", 8, 64, "packed"),
        ("sdot", 8, 32, "packed"),
    ],
)
def test_the_lowest_accuracy_level_multiplies_integers(instruction, bits, size, zeros, monkeypatch):
    if instruction:
        emulate(monkeypatch, instruction)
    check_rounded(bits, size, zeros)


@sweep
def test_terms_may_name_their_blocks():
    only = node("com.microsoft.MatMulNBits", "x,w,s,,g", K=64, N=5, block_size=16)
    weights = {"w": random_bytes(5, 4, 8), "s": scales(5, 4)}
    inputs, numbers = {"x": floats(3, 64)}, RANDOM.permutation(np.arange(64, dtype=np.int32) // 16)
    compare(model_with([only], inputs, g=numbers, **weights), inputs)


@sweep
@pytest.mark.parametrize("kind", [0, 1])
def test_the_formats_of_bitsandbytes(kind):
    only = node("com.microsoft.MatMulBnb4", "x,w,s", K=33, N=9, block_size=16, quant_type=kind)
    inputs = {"x": floats(3, 33)}
    compare(model_with([only], inputs, w=random_bytes(149), s=scales(19)), inputs)


@pytest.mark.parametrize(
    ("name", "axis", "along", "has_zeros"),
    [
        ("int4", 0, 1, True),
        *(
            pytest.param(*case, marks=sweep)
            for case in [
                ("int4", 0, 1, False),
                ("uint4", 1, 0, False),
                ("uint4", 0, 0, True),
                ("uint8", 0, 1, True),
                ("uint8", 0, 1, False),
                ("float8_e4m3fn", 0, 1, False),
            ]
        ),
    ],
)
def test_a_lookup_of_codes_in_blocks(name, axis, along, has_zeros):
    blocks = (40, 3) if along else (3, 48)
    is_packed = name == "uint8"
    weights = {"w": codes(name, 40, 24 if is_packed else 48), "s": scales(*blocks)}
    if has_zeros:
        weights["z"] = codes(name, *((40, 2) if is_packed else blocks))
    axes = {"gather_axis": axis, "quantize_axis": along, "block_size": 16}
    only = node("com.microsoft.GatherBlockQuantized", "w,x,s" + ",z" * has_zeros, **axes)
    inputs = {"x": np.array([[3, -1, 39], [17, 99, -99]])}
    compare(model_with([only], inputs, **weights), inputs)


def reference(model, inputs):
    return ReferenceEvaluator(model).run(None, inputs)[0]


@sweep
@pytest.mark.parametrize(
    ("name", "size", "has_zeros"),
    [
        ("int4", 32, False),
        ("uint4", 16, True),
        ("uint2", 16, False),
        ("int8", 32, True),
        ("int4", 5, True),
        ("int4", 0, False),
        ("float8_e4m3fn", 0, True),
        ("float4_e2m1fn", 16, False),
    ],
)
def test_a_dequantized_weight(name, size, has_zeros, tmp_path):
    shape = (-(-70 // size), 21) if size else (21,)
    weights = {"w": codes(name, 70, 21), "s": scales(*shape), "z": codes(name, *shape)}
    if name.startswith("float"):
        weights["z"] = np.zeros_like(weights["z"])
    blocks = {"axis": 0 if size else 1, "block_size": size}
    nodes = [
        node("DequantizeLinear", "w,s" + ",z" * has_zeros, "d", **blocks),
        node("MatMul", "x,d"),
    ]
    inputs = {"x": floats(5, 70)}
    model = model_with(nodes, inputs, opset=25, **weights)
    expected, path = reference(model, inputs), tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, size_threshold=0)
    graph, (y,) = run(path, inputs)
    np.testing.assert_allclose(y, expected, rtol=1e-4, atol=1e-4)
    assert op_counts(graph)["DecodeBlocks"] == ("int" in name and size >= 16)


@pytest.mark.parametrize(
    "name", ["int4", *(pytest.param(x, marks=sweep) for x in ["uint4", "float4_e2m1fn", *FLOAT8])]
)
def test_a_pair_of_quantize_and_dequantize(name):
    nodes = [node("QuantizeLinear", "x,s,z", "q"), node("DequantizeLinear", "q,s,z")]
    zero = codes(name) if "int" in name else np.zeros((), getattr(ml_dtypes, name))
    inputs = {"x": np.float32(np.arange(-64, 64) / 16 * 2.0 ** np.arange(-20, 20)[:, None])}
    model = model_with(nodes, inputs, opset=23, s=np.array(0.5, np.float32), z=zero)
    np.testing.assert_array_equal(run(model, inputs)[1][0], reference(model, inputs))


@sweep
@pytest.mark.parametrize("name", FLOAT8)
def test_a_cast_that_does_not_saturate(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    code = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    nodes = [node("Cast", "x", "q", to=code, saturate=0), node("Cast", "q", to=1)]
    x = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    (y,) = run(model_with(nodes, {"x": x}), {"x": x})[1]
    with np.errstate(all="ignore"):
        expected = x.astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(y, expected)
    np.testing.assert_array_equal(np.signbit(y[y == 0]), np.signbit(expected[y == 0]))


@pytest.mark.parametrize(
    ("only", "message"),
    [
        (node("CastLike", "x,w"), "a tensor of int4, which stagec can only move"),
        (node("Identity", "w"), "no dtype int4 for the output 'y'"),
    ],
)
def test_other_uses_of_a_narrow_type_are_refused(only, message):
    with pytest.raises(UnsupportedError, match=message):
        stagec.onnx.load(model_with([only], {"x": floats(2)}, w=codes("int4", 2)))
