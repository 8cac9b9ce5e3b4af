"""int4 without a group size: which bits each matrix gets, and how well it is rounded."""

import gguf
import numpy as np
import pytest

from examples import llama_model
from stagec import Dim, Quantization, TensorType, WeightError
from stagec.compiler.passes import mixing_bits
from stagec.ir.block_formats import FITTED_FORMATS
from tests.kernels.emulated_dots import emulate
from tests.kernels.harness import Compiled, assert_close, normal
from tests.kernels.test_small_weights import stored_bytes, weight

_SWEEP = pytest.mark.sweep


def error_of(seen, w):
    return np.linalg.norm(seen - w) / np.linalg.norm(w)


def rounded_by_gguf(w, format):
    kind = gguf.GGMLQuantizationType[format]
    return gguf.dequantize(gguf.quantize(w, kind), kind)


@pytest.mark.parametrize(
    ("format", "peer", "share"),
    [
        ("nested4", "Q4_0", 0.97),
        pytest.param("nested4_offsets", "Q4_0", 0.88, marks=_SWEEP),
        pytest.param("nested5", "Q5_0", 0.97, marks=_SWEEP),
        pytest.param("nested6", "Q5_0", 0.48, marks=_SWEEP),
    ],
)
def test_the_search_beats_plain_rounding(format, peer, share, monkeypatch):
    monkeypatch.setattr(mixing_bits, "_LADDER", [(format, 1)])
    w = normal(40, 421)
    w[0], w[1], w[2, 256:], w[3, 300:] = 0, 0.75, 0, 1e-9
    w[4:6] *= np.float32([[1e-25], [1e25]])
    run = Compiled(
        lambda x: x @ weight("w", *w.shape).T, ["rows", 421], weights={"w": w}, quantize="int4"
    )
    seen, plain = run(np.eye(421, dtype=np.float32))[0].T, w[6:, :416]
    assert error_of(seen[6:], w[6:]) < share * error_of(rounded_by_gguf(plain, peer), plain)
    assert not seen[w == 0].any()
    assert all(error_of(seen[i].astype(float), w[i].astype(float)) < 0.1 for i in range(1, 6))
    assert_close(run(normal(1, 421))[0][:, 6:], normal(1, 421).astype(np.float64) @ seen[6:].T)
    assert stored_bytes(run) <= 64 * 421 * FITTED_FORMATS[format].bits_for(421) / 8


@_SWEEP
@pytest.mark.cpu_only
@pytest.mark.parametrize("instruction", [None, "vpdpbusd"])
@pytest.mark.parametrize("format", ["nested4_offsets", "nested6"])
def test_rounded_rows_multiply_the_same_weights(format, instruction, monkeypatch):
    monkeypatch.setattr(mixing_bits, "_LADDER", [(format, 1)])
    if instruction:
        emulate(monkeypatch, instruction)
    w = normal(1000, 40)
    w[:, 0] = 1
    floats, integers = (
        Compiled(lambda x: x @ weight("w", *w.shape), ["n", 1000], weights={"w": w}, quantize=each)
        for each in ("int4", Quantization("int4", activations=True))
    )
    x = np.sign(normal(7, 1000))  # Rounding leaves these as they are.
    x[0] = 1
    for rows in (1, 7):
        assert_close(integers(x[:rows])[0], floats(x[:rows])[0])


def bytes_in_q4_k_m(config):
    """Half of the layers keep their values and their last matrix wider."""

    def bits(depth, columns, is_wide):
        return depth * columns * [[4.5, 6.5625], [5.5, 8.5]][depth % 256 != 0][is_wide]

    width, inner, cached = config.hidden_size, config.intermediate_size, config.cached_heads * 64
    plain = bits(width, 2 * width + cached + 2 * inner, False)
    halves = sum(bits(width, cached, x) + bits(inner, width, x) for x in (False, True)) / 2
    table = bits(width, config.vocab_size, False) * (not config.tie_word_embeddings)
    return (
        config.layer_count * (plain + halves) + bits(width, config.vocab_size, True) + table
    ) / 8


@_SWEEP
@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("width", "inner", "cached_heads", "is_tied"),
    [(576, 1536, 3, True), (2048, 8192, 8, True), (4096, 11008, 64, False)],
)
def test_a_llama_takes_nearly_the_bytes_of_q4_k_m_and_no_more(width, inner, cached_heads, is_tied):
    config = llama_model.Config(
        32000, width, inner, 16, width // 64, cached_heads, tie_word_embeddings=is_tied
    )
    run = llama_model.stage(config).compile(quantize="int4")
    assert 0.95 < stored_bytes(run._program) / bytes_in_q4_k_m(config) <= 1


def test_the_vocabulary_is_stored_once_and_other_tables_stay_exact():
    def model(tokens):
        table = weight("table", 256, 64, dtype="bfloat16")
        return table[tokens], table[tokens] @ table.T, weight("positions", 80, 64)[tokens]

    weights = {"table": normal(256, 64).astype("bfloat16"), "positions": normal(80, 64)}
    tokens, table = np.array([3, -1]), weights["table"].astype(np.float32)
    run = Compiled(model, TensorType("int64", [Dim("n")]), weights=weights, quantize="int4")
    rows, logits, positions = run(tokens)
    assert error_of(rows.astype(np.float32), table[tokens]) < 0.03
    assert error_of(logits.astype(np.float32), table[tokens] @ table.T) < 0.03
    np.testing.assert_array_equal(positions, weights["positions"][tokens])
    assert stored_bytes(run) <= weights["positions"].nbytes + 1.1 * table.size


@_SWEEP
def test_a_table_may_be_skipped_and_must_be_finite():
    def model(tokens):
        return weight("table", 256, 64)[tokens], weight("table", 256, 64)[tokens] @ weight(
            "w", 64, 64
        )

    weights, tokens = {"table": normal(256, 64), "w": normal(64, 64)}, np.array([3])
    weights["table"][9, 9] = np.inf
    options = {"weights": weights, "quantize": Quantization("int4", skip=["table"])}
    rows, _ = Compiled(model, TensorType("int64", [1]), **options)(tokens)
    np.testing.assert_array_equal(rows, weights["table"][tokens])
    with pytest.raises(WeightError, match="'table'"):
        Compiled(model, TensorType("int64", [1]), weights=weights, quantize="int4")
