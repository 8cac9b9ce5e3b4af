"""A program comes back from text, bytecode and stock `mlir-opt` as it was."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from mlir import ir

from stagec.errors import InvalidValueError, Location, ShapeError
from stagec.ir import dims, ops
from stagec.ir.dims import Dim
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Module
from stagec.ir.mlir import from_mlir, to_bytecode, to_mlir, to_text
from stagec.ir.mlir.sizes import SizeWriter, parse_size
from stagec.ir.types import BufferType, TensorType
from stagec.ir.weights import declared_weights
from tests.dialect.programs import PROGRAMS, control_flow, f32, graph_of, module_of, shared_bodies
from tests.dialect.tools import mlir_opt

ODD_TEXTS = ["a b", 'q"uo\\te', "line\nbreak", "nul\0", "é😀", "\udc80", "max", "if", "1", "@%}>"]


def assert_round_trips(module):
    exported = to_mlir(module)
    for form in (to_text(exported), to_bytecode(exported), exported):
        back = from_mlir(form)
        assert back.entry.digest == module.entry.digest
        assert (back.signature, back.device) == (module.signature, module.device)
        assert to_text(to_mlir(back)) == to_text(exported)


@pytest.mark.parametrize("program", PROGRAMS)
def test_programs_round_trip(program):
    assert_round_trips(program())


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize(
    "options", [["--emit-bytecode"], ["--canonicalize", "--cse", "--symbol-dce", "--inline"]]
)
def test_stock_mlir_opt_keeps_the_program(program, options):
    module = program()
    back = from_mlir(mlir_opt(to_text(to_mlir(module)), *options))
    assert back.entry.digest == module.entry.digest


def test_a_branch_may_lose_an_unused_result_to_canonicalization():
    module = control_flow()
    module.entry.results = module.entry.results[1:]
    back = from_mlir(mlir_opt(to_text(to_mlir(module)), "--canonicalize"))
    assert [len(node.outputs) for node in back.entry.nodes] == [0, 2]


def test_there_is_one_function_for_each_body_and_one_call_for_each_site():
    text = str(to_mlir(shared_bodies()))
    assert text.count("func.func private @block(") == text.count("func.func private @block_1(") == 1
    assert text.count("call @block(") == 3
    assert 'stage.prefix = "layers.1.", stage.ties = [["w", "shared", false]]' in text
    assert str(to_mlir(control_flow())).count("func.func") == 1


def test_locations_are_kept():
    back = from_mlir(to_text(to_mlir(control_flow())))
    assert [node.location for node in back.entry.nodes] == [("model.py", 10), ("model.py", 11)]


def constants_of(dtype):
    random = np.random.default_rng(0)
    for shape in [(), (0, 2), (1,), (3,), (8,), (3, 3), (4, 25), (101,), (3, 111)]:
        bits = random.integers(0, 2 if dtype.is_bool else 256, (*shape, dtype.itemsize), np.uint8)
        yield bits.view(dtype.dtype).reshape(shape)
        yield np.ones(shape, dtype.dtype)
        yield np.zeros(shape, dtype.dtype)
    yield np.array([dtype.lowest, dtype.highest], dtype.dtype)
    if dtype.is_float:
        infinity = np.array([np.inf, -np.inf], dtype.dtype).view(f"u{dtype.itemsize}")
        for bits in (infinity + 1, infinity + 0x45, infinity[:1] + 1, np.ones_like(infinity)):
            yield bits.view(dtype.dtype)
        yield np.array([0.0, -0.0], dtype.dtype)
        yield np.array(-0.0, dtype.dtype)


@pytest.mark.parametrize("dtype", DType)
def test_constants_keep_every_bit(dtype):
    assert_round_trips(module_of([(ops.Constant.of(array),) for array in constants_of(dtype)]))


def test_an_optional_attribute_is_written_only_away_from_its_default():
    half = TensorType(DType.float16, (4, 4))
    plain = module_of([(ops.MatMul(), half, half)])
    widening = module_of([(ops.MatMul(DType.float32), half, half)])
    assert "accumulator" not in to_text(to_mlir(plain))
    assert "accumulator = f32" in to_text(to_mlir(widening))
    assert_round_trips(widening)


def test_float_attributes_keep_their_value():
    values = [5e-324, 1e308, float("inf"), float("nan"), -0.0, 1 / 3]
    assert_round_trips(module_of([(ops.RmsNorm(value, 1), f32(4)) for value in values]))


@pytest.mark.parametrize("text", ODD_TEXTS)
def test_any_text_stays_text(text):
    size = Dim(text, min=2)
    body = graph_of(text, [], lambda add: [add(ops.Weight(text, f32(2), True))])
    entry = Graph(text, [f32(size), BufferType(DType.uint8, (size + 1,))])
    call = ops.Call(body, text, (ops.Tie(text + "'", text, True),))
    entry.results = entry.add(call, (), Location(text + ".py", 3)).outputs
    assert_round_trips(Module(entry))
    back = from_mlir(mlir_opt(to_text(to_mlir(Module(entry)))))
    assert list(declared_weights(back.entry)) == [text + text]


def test_sizes_beyond_64_bits_round_trip():
    assert_round_trips(module_of([(ops.Relu(), f32(Dim("n", max=2**70)))]))


def _combine(rule, left, right):
    try:
        return rule(left, right)
    except ShapeError:
        return left


RULES = [dims.add, dims.subtract, dims.multiply, dims.floor_divide, dims.modulo]
N, M = Dim("n"), Dim("m", min=1)
LEAVES = [N, M, Dim("a b", min=2, max=9)]
SIZES = st.recursive(
    st.sampled_from(LEAVES) | st.integers(-4, 9),
    lambda sizes: st.builds(
        _combine, st.sampled_from([*RULES, dims.minimum, dims.maximum]), sizes, sizes
    ),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(SIZES)
@example((M * N) % (N - M))
@example((N * N - N).minimum(N * N - 8).maximum((7 * N).minimum(8 * N - 8)))
def test_a_size_comes_back_in_the_same_form(size):
    writer = SizeWriter()
    assert dims.key_of(parse_size(writer.spell(size), writer.named)) == dims.key_of(size)


def test_one_name_cannot_have_two_bounds():
    with pytest.raises(InvalidValueError, match="dim 'seq' has two sets of bounds"):
        to_mlir(module_of([(ops.Relu(), f32(Dim("seq", max=5)))]))


def test_a_module_of_another_context_is_read():
    module = control_flow()
    context = ir.Context(load_on_create_dialects=[])
    context.enable_multithreading(False)
    context.allow_unregistered_dialects = True
    foreign = ir.Module.parse(to_text(to_mlir(module)), context)
    assert from_mlir(foreign).entry.digest == module.entry.digest


def test_edits_to_a_module_count():
    exported = to_mlir(shared_bodies())
    call = exported.body.operations[0].regions[0].blocks[0].operations[0]
    call.attributes["stage.prefix"] = ir.StringAttr.get("edited.", exported.context)
    assert "edited.w" in declared_weights(from_mlir(exported).entry)


def test_threads_convert_at_once():
    module = control_flow()

    def digest(_):
        return from_mlir(to_mlir(module)).entry.digest

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(digest, range(16))) == {module.entry.digest}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_converts_too():
    module = control_flow()
    from_mlir(to_mlir(module))
    child = os.fork()
    if child == 0:
        try:
            os._exit(from_mlir(to_mlir(module)).entry.digest != module.entry.digest)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert from_mlir(to_mlir(module)).entry.digest == module.entry.digest


def test_contexts_are_shared_and_then_let_go():
    module = shared_bodies()
    contexts = [to_mlir(module).context for _ in range(130)]
    assert 3 <= len(set(map(id, contexts))) <= 4
    large = module_of([(ops.Constant.of(np.zeros(1 << 20, np.float32)),)])
    assert to_mlir(large).context is not to_mlir(large).context
