"""The ops that ONNX Runtime's optimizers and model builders write give its values."""

import numpy as np
import pytest

import stagec.onnx
from stagec.errors import UnsupportedError
from tests.helpers import assert_close
from tests.onnx.quantized_models import RANDOM, floats, model_of, run, scales
from tests.onnx.texts import by_onnx_runtime, op_counts

sweep = pytest.mark.sweep


def int32s(*entries):
    return np.array(entries, np.int32)


def agrees(node, inputs, outputs="y", dynamic=(), **weights):
    """Compares one node, whose text leaves out its outputs and its domain. Gives the graph.

    `dynamic` has pairs of an input's position and an axis whose size the model leaves open.
    """
    names = [name for name in outputs.split(",") if name != '""']
    domain = "" if node.startswith("Simplified") else "com.microsoft."
    model = model_of(f"{outputs} = {domain}{node}", inputs, names, **weights)
    for position, axis in dynamic:
        model.graph.input[position].type.tensor_type.shape.dim[axis].dim_param = f"d{position}"
    graph, ours = run(model, inputs)
    for name, x, theirs in zip(names, ours, by_onnx_runtime(model, inputs), strict=True):
        assert_close(x, theirs, label=name)
    return graph


@pytest.mark.parametrize(
    "node",
    [
        "FastGelu(x, b)",
        *(
            pytest.param(node, marks=sweep)
            for node in [
                "Gelu(x)",
                "BiasGelu(x, b)",
                "FastGelu(x)",
                "QuickGelu(x)",
                "QuickGelu<alpha = 1.0>(x)",
                "FusedMatMul<alpha = 0.5, transB = 1>(x, w)",
                "FusedMatMul<transA = 1>(x, x)",
                "FusedMatMul<transBatchA = 1, transBatchB = 1, transB = 1>(x, x)",
                "SimplifiedLayerNormalization<epsilon = 0.1>(x, b)",
                "SkipLayerNormalization(x, x, b)",
            ]
        ),
    ],
)
def test_ops_on_one_tensor(node):
    agrees(node, {"x": floats(2, 3, 16)}, b=floats(16), w=floats(5, 16))


@sweep
@pytest.mark.parametrize(
    "activation",
    [
        '"Relu"',
        '"Clip", activation_params = [-0.5, 2.0]',
        '"LeakyRelu", activation_params = [0.2]',
        '"HardSigmoid", activation_params = [0.3, 0.4]',
    ],
)
def test_a_fused_convolution_adds_before_its_activation(activation):
    node = f"FusedConv<pads = [1, 1, 1, 1], group = 2, activation = {activation}>(x, w, b, x)"
    agrees(node, {"x": floats(2, 4, 5, 5)}, w=floats(4, 2, 3, 3), b=floats(4))


@sweep
def test_a_fused_gemm_takes_the_attributes_of_its_activation():
    node = 'FusedGemm<transB = 1, beta = 2.0, activation = "LeakyRelu", activation_alpha = 0.3>'
    agrees(f"{node}(x, w, b)", {"x": floats(3, 8)}, w=floats(5, 8), b=floats(5))


@pytest.mark.parametrize(
    "node",
    [
        "SkipLayerNormalization(x, skip, g, beta, b)",
        pytest.param("SkipSimplifiedLayerNormalization<epsilon = 0.1>(x, skip, g, b)", marks=sweep),
    ],
)
def test_skip_norms_give_their_statistics_and_their_sum(node):
    inputs = {"x": floats(2, 3, 16), "skip": floats(3, 16)}
    agrees(node, inputs, "y,mean,inverse,total", g=floats(16), beta=floats(16), b=floats(16))


@sweep
@pytest.mark.parametrize("rest", ["s, g, b, mask", "s, g, b, mask, at"])
def test_embeddings_are_summed_and_their_mask_is_counted(rest):
    inputs = {
        "x": int32s([4, 0, 6], [1, 1, 5]),
        "segment": int32s([0, 0, 1], [1, 0, 1]),
        "mask": int32s([1, 1, 0], [1, 1, 1]),
        "at": int32s([2, 0, 3]),
    }
    tables = {"w": floats(7, 8), "p": floats(4, 8), "s": floats(2, 8)}
    node = f"EmbedLayerNormalization(x, segment, w, p, {rest})"
    agrees(node, inputs, "y,count,total", **tables, g=floats(8), b=floats(8))


@sweep
@pytest.mark.parametrize(
    ("attributes", "shape", "positions", "pairs"),
    [
        ("interleaved = 0", (2, 3, 16), [[0, 1, 2], [5, 4, 9]], 4),
        ("interleaved = 1", (2, 2, 3, 8), [4], 4),
        ("num_heads = 2, rotary_embedding_dim = 4", (2, 3, 16), [[0, 1, 2], [5, 4, 9]], 2),
    ],
)
def test_rotary_embedding(attributes, shape, positions, pairs):
    inputs = {"x": floats(*shape), "at": np.array(positions)}
    tables = {"cos": floats(10, pairs), "sin": floats(10, pairs)}
    agrees(f"RotaryEmbedding<{attributes}>(x, at, cos, sin)", inputs, **tables)


MASKS = [
    int32s([1, 1, 0, 1, 1], [0, 1, 1, 1, 1]),
    pytest.param(int32s(4, 5), marks=sweep),
    pytest.param(RANDOM.integers(0, 2, (2, 3, 5), np.int32) | int32s(1, 0, 0, 0, 0), marks=sweep),
]


@pytest.mark.parametrize("mask", MASKS)
def test_attention_with_its_projections_is_one_op(mask):
    inputs = {"x": floats(2, 3, 8), "mask": mask, "past": floats(2, 2, 2, 2, 4)}
    node = "Attention<num_heads = 2, unidirectional = 1>(x, w, b, mask, past)"
    graph = agrees(node, inputs, "y,present", w=floats(8, 24) / 3, b=floats(24))
    assert op_counts(graph)["Attention"] == 1


@sweep
def test_attention_with_narrow_values_a_bias_and_two_bounds_for_each_row():
    inputs = {"z": floats(2, 5, 8), "mask": int32s(4, 5, 1, 0), "extra": floats(1, 2, 5, 5)}
    settings = "num_heads = 2, qkv_hidden_sizes = [8, 8, 4], scale = 0.3, mask_filter_value = -2.0"
    agrees(
        f'Attention<{settings}>(z, w, b, mask, "", extra)', inputs, w=floats(8, 20), b=floats(20)
    )


@sweep
@pytest.mark.parametrize("mask", [int32s(4, 2), int32s(4, 3, 1, 0)])
def test_the_length_of_a_mask_says_at_the_run_whether_it_has_starts(mask):
    inputs = {"x": floats(2, 4, 8), "mask": mask}
    node = "Attention<num_heads = 2>(x, w, b, mask)"
    agrees(node, inputs, dynamic=[(1, 0)], w=floats(8, 24) / 3, b=floats(24))


@sweep
@pytest.mark.parametrize("count", [1, 2, 5])
def test_the_last_query_of_causal_attention_sees_all_keys(count):
    inputs = {"x": floats(2, count, 8), "k": floats(2, 4, 8)}
    node = "MultiHeadAttention<num_heads = 2, unidirectional = 1>(x, k, k)"
    agrees(node, inputs, dynamic=[(0, 1), (1, 1)])


@sweep
def test_quantized_attention():
    inputs = {"x": RANDOM.integers(0, 256, (2, 3, 8), np.uint8), "mask": int32s(2, 3)}
    weights = {"w": RANDOM.integers(-60, 60, (8, 24), np.int8), "b": floats(24)}
    numbers = {"xs": scales(), "ws": scales(), "xz": np.uint8(120), "wz": np.int8(2)}
    node = "QAttention<num_heads = 2>(x, w, b, xs, ws, mask, xz, wz)"
    agrees(node, inputs, **weights, **numbers)


@sweep
@pytest.mark.parametrize("causal", [0, 1])
def test_multi_head_attention_lengthens_its_cache(causal):
    new = {name: floats(2, 3, 8) for name in "xkv"}
    past = {"pk": floats(2, 2, 2, 4), "pv": floats(2, 2, 2, 4)}
    inputs = new | past | {"mask": MASKS[0], "extra": floats(2, 1, 3, 5)}
    settings = f"num_heads = 2, unidirectional = {causal}"
    node = f"MultiHeadAttention<{settings}>(x, k, v, b, mask, extra, pk, pv)"
    graph = agrees(node, inputs, "y,keys,values", b=floats(24))
    assert len(graph.kv_cache_info()) == 1


@sweep
def test_multi_head_attention_adds_no_bias_to_an_encoders_heads():
    inputs = {"x": floats(2, 3, 8), "k": floats(2, 2, 6, 4), "v": floats(2, 2, 6, 4)}
    agrees("MultiHeadAttention<num_heads = 2>(x, k, v, b)", inputs, b=floats(24))


def grouped(settings, count, past, ends, *, packed=False, more="", has_keys=True):
    """Compares attention of four heads over two, for rows that end at `ends`."""
    batch, total = len(ends), max(ends)
    inputs = {
        "x": floats(batch, count, 128 if packed else 64),
        "k": floats(batch, count * has_keys, 32),
        "v": floats(batch, count * has_keys, 32),
        "pk": floats(batch, 2, past, 16),
        "pv": floats(batch, 2, past, 16),
        "last": int32s(*ends) - 1,
        "at": RANDOM.integers(0, 8, (batch, count)),
        "extra": floats(batch, 1, count, total),
    }
    weights = {"cos": floats(12, 8) / 2, "sin": floats(12, 8) / 2, "sink": floats(4)}
    operands = 'x, "", ""' if packed else "x, k, v"
    node = f"GroupQueryAttention<num_heads = 4, kv_num_heads = 2{settings}>"
    node += f"({operands}, pk, pv, last, total{more})"
    return agrees(node, inputs, "y,keys,values", total=np.int32(total), **weights)


def test_grouped_attention_appends_to_each_row_at_its_own_length():
    graph = grouped(", do_rotary = 1", 1, 5, [6, 3], packed=True, more=", cos, sin")
    assert op_counts(graph)["Attention"] == 1


@pytest.mark.parametrize(
    "settings", ["", pytest.param(", softcap = 2.0, local_window_size = 2", marks=sweep)]
)
def test_no_token_of_a_first_prompt_sees_its_padding(settings):
    grouped(settings, 5, 0, [5, 2])


@sweep
@pytest.mark.parametrize(("count", "past", "ends"), [(3, 3, [3]), (1, 6, [4, 5])])
def test_a_layer_with_no_keys_of_its_own_reads_the_cache(count, past, ends):
    grouped(", do_rotary = 1", count, past, ends, more=", cos, sin", has_keys=False)


@sweep
@pytest.mark.parametrize(("count", "past", "ends"), [(4, 0, [4, 4]), (3, 4, [7]), (1, 9, [5, 7])])
@pytest.mark.parametrize(
    ("settings", "more"),
    [
        (", scale = 0.1", ""),
        (", local_window_size = 2, do_rotary = 1, rotary_interleaved = 1", ", cos, sin"),
        (", softcap = 2.0, smooth_softmax = 1", ""),
        (", do_rotary = 1", ", cos, sin, at, extra, sink"),
    ],
)
def test_grouped_attention_in_its_other_forms(settings, more, count, past, ends):
    grouped(settings, count, past, ends, more=more)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Gelu<novel = 1>(x)", "attribute 'novel' is not supported"),
        ("QuickGelu(x, x)", "input number 2 is not supported"),
        ("Attention<num_heads = 2, do_rotary = 1>(x, x)", "do_rotary is not supported"),
    ],
)
def test_what_a_converter_does_not_know_is_refused(node, message):
    with pytest.raises(UnsupportedError, match=message):
        stagec.onnx.load(model_of(f"y = com.microsoft.{node}", {"x": floats(2, 2, 2)}))


def test_a_model_need_not_import_further_domains():
    inputs = {"x": floats(2, 16)}
    model = model_of('z = com.microsoft.Gelu(x) y = ai.onnx.ml.Normalizer<norm = "L1">(z)', inputs)
    del model.opset_import[1:]
    assert_close(run(model, inputs)[1][0], by_onnx_runtime(model, inputs)[0])


def test_a_missing_attribute_is_named():
    with pytest.raises(stagec.onnx.InvalidModelError, match="lacks the attribute 'num_heads'"):
        stagec.onnx.load(model_of("y = com.microsoft.Attention(x, x)", {"x": floats(2, 2, 2)}))


@sweep
def test_a_sum_of_halves_is_normalized_before_it_is_rounded():
    x, gamma = np.float16([[[6e4, 5e4, 4e4, 3e4]]]), np.ones(4, np.float16)
    model = model_of("y = com.microsoft.SkipLayerNormalization(x, x, g)", {"x": x}, g=gamma)
    wide = x.astype(float)
    assert_close(run(model, {"x": x})[1][0], ((wide - wide.mean()) / wide.std()).astype(x.dtype))
