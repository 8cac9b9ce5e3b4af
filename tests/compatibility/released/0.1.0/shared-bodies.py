import numpy as np

from stagec import BufferType, TensorType, compilation, functional as F
from stagec.compilation import as_subgraph


@as_subgraph
def block(x):
    return F.relu(x) * 2


vector = TensorType("float32", [2])
staged = compilation.stage(lambda x: block(block(block(x))))(vector)
assert str(staged).count("func.func") == 2  # The entry and one body.
assert str(staged).count("call @block") == 3

x = np.array([1, -1], np.float32)
assert staged.compile()(x).tolist() == [8, 0]

inlined = compilation.stage(lambda x: block(block(block(x))), allow_subgraphs=False)(vector)
assert str(inlined).count("func.func") == 1
assert inlined.compile()(x).tolist() == [8, 0]

def linear(x):
    return x * F.constant_external("w", vector, is_placeholder=True)


def layer(x):
    return as_subgraph(linear, prefix="mlp.")(x) + F.constant_external("bias", vector)


def model(x):
    for index in range(2):
        x = as_subgraph(layer, prefix=f"layers.{index}.")(x)
    return x


staged = compilation.stage(model)(vector)
assert set(staged.weights) == {"layers.0.mlp.w", "layers.1.mlp.w", "bias"}

ones = np.ones(2, np.float32)
run = staged.compile({"layers.0.mlp.w": 2 * ones, "layers.1.mlp.w": 10 * ones, "bias": ones})
assert run(x).tolist() == [31, -9]

scale = 2


@as_subgraph
def scaled(x):
    return x * scale


def changing(x):
    global scale
    for scale in (2, 3, 2):
        x = scaled(x)
    return x


staged = compilation.stage(changing)(vector)
assert str(staged).count("call @scaled(") == 2
assert str(staged).count("call @scaled_1(") == 1
assert staged.compile()(x).tolist() == [12, -12]

def centered(x, rows):
    offset = F.mean(rows)
    shift = as_subgraph(lambda y: (y - offset) * rows.shape[0], key="shift")
    return shift(shift(x))


run = compilation.compile(centered)(vector, TensorType("float32", ["n"]))
assert run(x, np.ones(3, np.float32)).tolist() == [-3, -21]

@as_subgraph
def add_into(total, amount):
    total += amount


def accumulate(total, x):
    add_into(total, x)
    add_into(total, 2 * x)


total = np.full(2, 10, np.float32)
compilation.compile(accumulate)(BufferType("float32", [2]), vector)(total, x)
assert total.tolist() == [13, 7]

from stagec import CaptureError

kept = []


def leaking(x):
    as_subgraph(lambda x: kept.append(-x))(x)
    return kept[0]


try:
    compilation.stage(leaking)(vector)
except CaptureError as error:
    assert "return it" in str(error)
else:
    raise AssertionError("the value should not have left its body")
