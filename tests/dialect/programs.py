"""Programs, built node by node, that between them use every op and every part of the format."""

import numpy as np

from stagec.errors import Location
from stagec.ir import dims, ops
from stagec.ir.dims import Dim
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Module
from stagec.ir.types import Accelerator, BufferType, TensorType
from tests.extension.ops import Best, Snake

BATCH, SEQ = Dim("batch"), Dim("seq", min=1, max=64)


def f32(*shape):
    return TensorType(DType.float32, shape)


def u8(*shape):
    return TensorType("uint8", shape)


def i32(*shape):
    return TensorType(DType.int32, shape)


def bools(*shape):
    return TensorType(DType.bool, shape)


def graph_of(name, parameter_types, build):
    """The graph that returns `build(add, *parameters)`, where `add(op, *inputs)` adds a node."""
    graph = Graph(name, parameter_types)

    def add(op, *inputs):
        outputs = graph.add(op, inputs, Location("model.py", 10 + len(graph.nodes))).outputs
        return outputs[0] if len(outputs) == 1 else outputs

    graph.results = tuple(build(add, *graph.parameters))
    return graph


def module_of(uses, **fields):
    """A program with one node for each `(op, *operand_types)`, on parameters of its own."""
    graph = Graph("main", [f32(BATCH, SEQ)])
    for op, *types in uses:
        node = graph.add(op, [graph.add_parameter(type) for type in types])
        graph.results += node.outputs
    return Module(graph, **fields)


def _elementwise_use(function):
    if function == "where":
        return ops.Elementwise(function), bools(4), f32(BATCH, 1), f32()
    facts = ops.FUNCTIONS[function]
    dtype = DType.float32 if DType.float32 in facts.dtypes else DType.uint8
    types = [TensorType(dtype, (BATCH, 4)), TensorType(dtype, (4,))]
    return ops.Elementwise(function), *types[: facts.arity]


def every_op():
    x, image, heads = f32(BATCH, 4), f32(BATCH, 2, 8, 8), f32(BATCH, 2, SEQ, 4)
    cache = BufferType(DType.float32, (BATCH, 64))
    sliding = (1, 2), (1, 1), (1, 0), (0, SEQ)
    line, along_line = f32(BATCH, 2, 8), ((2,), (1,), (1,), (SEQ,))
    volume, in_volume = f32(BATCH, 2, 3, 4, 5), ((1, 1, 2), (2, 1, 1), (0, 1, 0), (1, 0, 0))
    streamed = ops.StreamedAttention(("multiply:0", "where:1"), True, True, False)
    by_dots = ops.DotAttention((), False, False, True, "bfdot")
    return module_of(
        [
            *map(_elementwise_use, ops.FUNCTIONS),
            *[(ops.Cast(dtype), x) for dtype in DType],
            (ops.Constant.of(np.arange(6, dtype=np.int16).reshape(2, 3)),),
            (ops.Weight("w", f32(4, 4), True),),
            (ops.DimValue(BATCH * SEQ - 1),),
            (ops.Iota(3),),
            (ops.Threefry(), *[TensorType("uint32", (BATCH,))] * 4),
            (ops.Reshape((BATCH * 2, 2)), x),
            (ops.Permute((1, 0)), x),
            (ops.Broadcast((SEQ, BATCH, 4)), x),
            (ops.Slice(((BATCH - 1).maximum(0), 3), (BATCH.minimum(1), 2), (1, -2)), x),
            (ops.Windows((1,), (2,), (1,), (2,)), x),
            (ops.Pad((SEQ, 0), (1, 2)), x, f32()),
            (ops.Concat(0), x),
            (ops.Concat(0), x, x, x),
            (ops.Concat(0), x, f32(SEQ, 4), f32(2, 4)),
            (ops.Gather(0), x, i32(SEQ, 1), TensorType(DType.uint64, (3,))),
            (ops.Scatter(0, "maximum"), x, f32(3, 4), i32(3)),
            (ops.DynamicSlice((0, 1), (1, 2)), x, i32(), TensorType(DType.int8, ())),
            (ops.BufferLoad(), cache),
            (ops.BufferScatter(1), cache, f32(BATCH, 3), i32(3)),
            (ops.BufferStore((0, 0), (1, 1), (1,)), cache, f32(BATCH, SEQ), i32()),
            (ops.Reduce("prod", (0, 1)), x),
            (ops.PartialReduce("sum", (0, 1), 1, 2), x),
            (ops.Extremum("min", (0,)), x),
            (ops.ArgExtremum("max", 1), x),
            (ops.Mean(()), x),
            (ops.Scan("sum", 0), x),
            (ops.ScanBlocks("max", 0, 64), f32(128), f32(2)),
            (ops.ListRuns(SEQ), TensorType(DType.int64, (3,))),
            (ops.PackMask(), bools(SEQ)),
            (ops.SetBits(3, 100), TensorType(DType.int64, (1, 65))),
            (ops.ArgSort(True, SEQ), x),
            (ops.SortBlocks(True, 2, 128, 64, "packed"), f32(3, 128)),
            (ops.MergeBlocks(False, 128, 128, 64, "values"), f32(3, 128)),
            (ops.MatMul(), x, f32(4, 5)),
            (ops.MayRound(), x),
            (ops.LeakyRelu(0.25), x),
            (ops.Conv2d(*sliding, 2), image, f32(4, 1, 3, 3)),
            (ops.Pool2d(*sliding, "max", (2, 2)), image),
            (ops.Conv1d(*along_line), line, f32(4, 2, 3)),
            (ops.Pool1d(*along_line, "sum", (2,)), line),
            (ops.Conv3d(*in_volume), volume, f32(4, 2, 1, 2, 3)),
            (ops.IntegerConv1d(*along_line), u8(*line.shape), u8(4, 2, 3), u8()),
            (ops.IntegerConv2d(*sliding, 2), u8(*image.shape), u8(4, 1, 3, 3), u8()),
            (ops.IntegerConv3d(*in_volume), u8(*volume.shape), u8(4, 2, 1, 2, 3), u8()),
            (ops.ConvTranspose1d((2,), (1,), (1,), (-1,)), line, f32(2, 4, 3)),
            (ops.ConvTranspose2d((1, 2), (2, 1), (1, 0), (0, -SEQ), 2), image, f32(2, 1, 3, 3)),
            (ops.ConvTranspose3d(*in_volume), volume, f32(2, 4, 1, 2, 3)),
            (ops.Pool3d(*in_volume, "max", (2, 1, 2)), volume),
            (ops.Attention(None, True, False, False), heads, heads, heads),
            (ops.Attention(-0.0, False, True, True), heads, heads, heads, bools(SEQ), i32(BATCH)),
            (ops.Softmax(1), x),
            (ops.LogSoftmax(0), x),
            (ops.LayerNorm(1e-5, 1), x, f32(4), f32(1, 4)),
            (ops.RmsNorm(0.1 + 0.2, 2), x),
            (ops.GroupNorm(1e-5, 2), image, f32(2), f32(2)),
            (ops.InstanceNorm(1e-3), line),
            (ops.Moments(SEQ), line),
            (ops.Stored(), x),
            (ops.Relu(), x),
            (ops.Sigmoid(), x),
            (ops.Silu(), x),
            (ops.Gelu("tanh"), x),
            (streamed, f32(SEQ, 4), f32(4, 9), f32(9, 2), i32(), f32(), bools(9), f32()),
            (ops.PackedMatMul(20), x, TensorType(DType.bfloat16, (2, 4, 16))),
            (ops.QuantizeInt4(16, 4), f32(4, 20)),
            (ops.Int4MatMul(20, 16), x, i32(1, 24, 4)),
            (ops.RoundGroups(16, 4), x),
            (ops.FitBlocks("nested4", 4), f32(4, 20)),
            (ops.PackBlocks("Q4_0", 4), TensorType("uint8", [20, 18])),
            (ops.BlockMatMul("Q4_0", 20), f32(3, 32), i32(3, 9, 4)),
            (ops.DecodeBlocks(4, 16, 20), u8(3, 16), f32(3, 2)),
            (ops.PackCodes("coded4_16_float32", 4), u8(3, 16), f32(1, 3, 2)),
            (ops.BitCast(DType.int32), x),
            (ops.BlockLookup("Q4_0", 32, 20), i32(5), i32(3, 9, 4)),
            (ops.GroupedMatMul(20, 16, "sdot"), i32(3, 6), TensorType("int8", [3, 4, 32])),
            (by_dots, f32(3, 4), f32(4, 5), f32(5, 2)),
            (ops.SmallWeight(), TensorType("int8", [3, 8])),
            (ops.DotMatMul(20, "sdot"), TensorType("int8", [3, 8]), TensorType("int8", [3, 2, 32])),
            (ops.WinogradConv(20), f32(1, 5, 6, 3), f32(16, 2, 3, 16)),
            (
                ops.IntegerWinogradConv(20),
                TensorType("uint8", [1, 5, 6, 3]),
                TensorType("int8", [9, 2, 2, 32]),
            ),
            (ops.PhasedConv((2,), (1,), (0,), 3, 2, False), f32(1, 9, 5), f32(1, 2, 1, 5, 8)),
            (ops.DepthwiseConv((2,), (1,), (1,), (0,), 3), f32(1, 9, 3), f32(4, 1, 6)),
            (
                ops.Recurrence("rnn"),
                f32(SEQ, 2, 3),
                f32(1, 4, 3),
                f32(1, 4, 4),
                f32(1, 8),
                f32(1, 2, 4),
            ),
            (ops.FusedRecurrence("rnn"), f32(SEQ, 2, 1, 1, 4), f32(1, 4, 4), f32(1, 2, 4)),
            (ops.PackedRecurrence("rnn"), f32(SEQ, 2, 1, 1, 4), f32(1, 1, 4, 8), f32(1, 2, 4)),
            (ops.CheckSizes(SEQ, False, 1, "it is empty", True),),
            (ops.CheckIndices(SEQ, 1, False), i32(3)),
            (ops.Extension(Best.family_id, "{}", ("expand",)), f32(BATCH, 4), f32(SEQ, 4)),
            (ops.ExtensionMap(Snake.family_id, '{"frequency":2.0}', (DType.float32,), 0), f32(3)),
        ]
    )


def shared_bodies():
    def block(add, x):
        return [add(ops.MatMul(), x, add(ops.Weight("w", f32(4, 4), True)))]

    body = graph_of("block", [f32(BATCH, 4)], block)
    namesake = graph_of("block", [f32(SEQ, 4)], lambda add, x: [add(ops.Relu(), x)])
    wrapper = graph_of("wrapper", [f32(BATCH, 4)], lambda add, x: [add(ops.Call(body, "a."), x)])
    folded = graph_of("folded", [], lambda add: [add(ops.Weight("bias", f32(4), False))])

    def main(add, x, unused):
        x = add(ops.Call(body, "layers.0."), x)
        x = add(ops.Call(body, "layers.1.", (ops.Tie("w", "shared", False),)), x)
        x = add(ops.Call(wrapper, "last."), x)
        return [add(ops.Kernel(namesake), x), add(ops.Prepare(folded))]

    entry = graph_of("main", [f32(BATCH, 4), f32(SEQ)], main)
    return Module(entry, '{"args": ["x", "\\u00e9"]}', Accelerator(1, "sm_90a"))


def control_flow():
    """Nested branches and loops with unused, repeated, buffer and differently sized operands."""
    state = BufferType(DType.float32, (BATCH,))

    def store(add, buffer, x):
        add(ops.BufferStore((0,), (1,), ()), buffer, x)
        return []

    writes = graph_of("writes", [state, f32(BATCH)], store)
    nothing = graph_of("nothing", [state, f32(BATCH)], lambda add, buffer, x: [])
    loop_types = [f32(BATCH), i32(), i32(), state, bools()]

    def step(add, x, count, limit, buffer, flag):
        add(ops.Cond(writes, nothing), flag, buffer, x)
        return [add(ops.Silu(), x), add(ops.Elementwise("add"), count, count)]

    def test(add, x, count, limit, buffer, flag):
        return [add(ops.Elementwise("less"), count, limit)]

    loop = ops.While(graph_of("test", loop_types, test), graph_of("step", loop_types, step))
    branch_types = [i32(), f32(BATCH), f32(BATCH), f32(SEQ)]
    if_true = graph_of("if_true", branch_types, lambda add, n, a, b, c: [add(ops.Relu(), b)])
    if_false = graph_of("if_false", branch_types, lambda add, n, a, b, c: [c])

    def main(add, flag, count, x, y, buffer):
        chosen = add(ops.Cond(if_true, if_false), flag, count, x, x, x)
        return [chosen, *add(loop, y, count, count, buffer, flag)]

    return Module(graph_of("main", [bools(), i32(), f32(BATCH), f32(SEQ), state], main))


def late_sizes():
    """Sizes from data, which pass through a body, a branch of two shapes and a loop that grows."""
    n, m, k, j = (dims.late_dim(number) for number in range(4))
    count = TensorType(DType.int64, ())

    def with_sizes(graph, parameters, results=()):
        graph.size_parameters, graph.size_results = parameters, results
        return graph

    def lengthen(add, x, length):
        add(ops.ReadSize(m, "a length is negative"), length)
        return [
            add(ops.Concat(0), x, add(ops.Broadcast((m,)), add(ops.Constant.scalar(1, x.dtype))))
        ]

    def is_short(add, x):
        limit = add(ops.Constant.scalar(100, DType.int64))
        return [add(ops.Elementwise("less"), add(ops.DimValue(n)), limit)]

    def doubled(add, x):
        return [add(ops.Concat(0), x, x)]

    body = with_sizes(graph_of("lengthen", [f32(n), count], lengthen), (n,), (m,))
    same = with_sizes(graph_of("if_true", [f32(n)], lambda add, x: [x]), (n,), (n,))
    double = with_sizes(graph_of("doubled", [f32(n)], doubled), (n,), (2 * n,))
    test = with_sizes(graph_of("test", [f32(n)], is_short), (n,))

    def main(add, flag, x, length):
        x = add(ops.Call(body, sizes=(BATCH,), new_sizes=(n,)), x, length)
        x = add(ops.Call(body, sizes=(BATCH + n,), new_sizes=(m,)), x, length)
        x = add(ops.Cond(same, double, (BATCH + n + m,), (k,)), flag, x)
        return [add(ops.While(test, double, (k,), (j,)), x)]

    return Module(graph_of("main", [bools(), f32(BATCH), count], main))


PROGRAMS = [every_op, shared_bodies, control_flow, late_sizes]
