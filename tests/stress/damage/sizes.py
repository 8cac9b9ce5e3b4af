"""Tensors that no machine can hold, by each way of asking for one."""

import numpy as np

import stagec
import stagec.onnx
from stagec import Accelerator, Dim, Tensor, TensorType, compilation
from stagec import functional as F
from stagec.graph import ModelGraph
from tests.onnx.texts import ints, parsed

#: Element counts: beyond the cap on memory, beyond int64 in bytes, and beyond int64 themselves.
COUNTS = [2**33, 2**40 + 1, 2**59, 2**61, 2**62, 2**63 - 1, 2**64, 10**30]
ONE, PAIR = np.ones(1, np.float32), np.ones(2, np.float32)


def _view(count):
    """An array of about this many elements over one, within NumPy's own limit."""
    return np.broadcast_to(np.float32(1), [min(count, 2**60)])


#: Each makes a tensor of about `n` elements from a vector of one.
GROWERS = [
    lambda x, n: F.zeros([n]),
    lambda x, n: F.full([2, n // 2], 1.5, "float64"),
    lambda x, n: F.arange(n),
    lambda x, n: F.arange(0.5, n, 0.5),
    lambda x, n: F.linspace(0, 1, n),
    lambda x, n: F.eye(n, 2),
    lambda x, n: F.broadcast_to(x, [n]),
    lambda x, n: F.broadcast_to(x, [3, n // 3]).T + 1,
    lambda x, n: F.tile(x, [n]),
    lambda x, n: F.repeat(x, n),
    lambda x, n: F.repeat(F.concat([x, x]), [n, 1]),
    lambda x, n: F.pad(x, [(n, 0)]),
    lambda x, n: F.pad(x, [(n, n)], mode="edge"),
    lambda x, n: F.concat([F.broadcast_to(x, [n // 2])] * 3),
    lambda x, n: F.broadcast_to(x, [n // 4, 1]) @ F.ones([1, 4]),
    lambda x, n: F.softmax(F.broadcast_to(x, [n])),
    lambda x, n: F.cumulative_sum(F.broadcast_to(x, [n]))[-1],
    lambda x, n: F.sort(F.broadcast_to(x, [n]))[0],
    lambda x, n: F.take(x, F.zeros([n], "int32")),
    lambda x, n: F.conv2d(F.reshape(x, [1] * 4), F.ones([1] * 4), padding=(n // 2, 0)),
    lambda x, n: F.attention(*[F.broadcast_to(x, [1, 1, n // 8, 8])] * 3),
    lambda x, n: F.while_loop(lambda v: v[0] < 2, lambda v: v + 1, F.broadcast_to(x, [n]))[0],
]


def _lazily(grow, n):
    return grow(Tensor(ONE), n).to_numpy()


def _jitted(grow, n):
    return stagec.jit(lambda x: grow(x, n))(ONE)


def _from_constants(grow, n):
    return compilation.compile(lambda: grow(F.asarray([1.0]), n))()()


def _from_a_weight(grow, n):
    def program():
        return grow(F.constant_external("w", TensorType("float32", [1])), n)

    return compilation.compile(program, {"w": ONE})()()


def _by_a_dim(grow, n):
    specs = TensorType("float32", [1]), TensorType("float32", [Dim("n"), 0])
    run = compilation.compile(lambda x, like: grow(x, like.shape[0] * 2**10))(*specs)
    return run(ONE, np.empty([min(n >> 10, 2**60), 0], np.float32))


def _through_mlir(grow, n):
    return compilation.parse(str(compilation.stage(lambda x: grow(x, n))(ONE))).compile()(ONE)


def _as_a_graph(grow, n):
    graph = ModelGraph.from_staged(compilation.stage(lambda x: grow(x, n))(ONE))
    graph.optimize()
    graph.finalize()
    return graph.run([ONE])


def _for_a_gpu(grow, n):
    """It only compiles, since the memory of a GPU is its driver's to refuse."""
    compilation.compile(lambda x: grow(x, n))(TensorType("float32", [1], Accelerator(0, "sm_80")))


def _with_weight(array, **options):
    def program(x):
        return x @ F.constant_external("w", TensorType("float32", array.shape))

    spec = TensorType("float32", [1, array.shape[0]])
    return compilation.compile(program, {"w": array}, **options)(spec)


def _in_onnx(node, n):
    model = parsed(f"g (float[1] x) => (float[] y) {{ {node} }}", n=ints(min(n, 2**63 - 1)))
    graph = stagec.onnx.load(model)
    graph.finalize()
    return graph.run([ONE])


def _as_a_splat(n):
    type = f"tensor<{n}xf32>"
    constant = f'"stage.constant"() {{data = dense<1.0> : {type}}} : () -> {type}'
    text = f"func.func @main() -> {type} {{\n%y = {constant}\nreturn %y : {type} }}"
    return compilation.parse(text).compile()()


WAYS = [_lazily, _jitted, _from_constants, _from_a_weight, _by_a_dim, _through_mlir, _as_a_graph]
OTHER_REQUESTS = [
    lambda n: Tensor(_view(n)),
    lambda n: Tensor(_view(n), "int8"),
    lambda n: Tensor(range(n)),
    lambda n: Tensor([_view(n // 2)] * 2),
    lambda n: Tensor.from_dlpack(_view(n)).tolist(),
    lambda n: Tensor.from_dlpack(_view(n)) + 1,
    lambda n: F.exp(_view(n)),
    lambda n: stagec.jit(F.exp)(_view(n)),
    lambda n: stagec.jit(lambda x: x + _view(n))(ONE),
    lambda n: stagec.jit(F.exp, weights={"w": _view(n)})(ONE),
    lambda n: stagec.vmap(lambda x: F.broadcast_to(x, [n // 2]))(Tensor(PAIR)).to_numpy(),
    lambda n: _with_weight(_view(n).reshape(-1, 1)),
    lambda n: _with_weight(_view(n).reshape(1, -1), quantize="int8"),
    lambda n: _in_onnx("y = ConstantOfShape(n)", n),
    lambda n: _in_onnx("y = Expand(x, n)", n),
    lambda n: _in_onnx("y = Tile(x, n)", n),
    lambda n: _in_onnx("y = Resize(x, , , n)", n),
    lambda n: _in_onnx("pads = Concat<axis = 0>(n, n) y = Pad(x, pads)", n),
    lambda n: _in_onnx("count = Squeeze(n) y = HannWindow(count)", n),
    _as_a_splat,
]


def try_request(rng, folder):
    n = rng.choice(COUNTS)
    if rng.random() < 0.25:
        rng.choice(OTHER_REQUESTS)(n)
    elif rng.random() < 0.1:
        _for_a_gpu(rng.choice(GROWERS), n)
        return "compiled"
    else:
        rng.choice(WAYS)(rng.choice(GROWERS), n)
    raise AssertionError(f"a tensor of {n} elements was made")
