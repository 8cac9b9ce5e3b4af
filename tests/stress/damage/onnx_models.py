"""ONNX models. What loads is run, and compared with ONNX Runtime and ONNX's reference."""

import contextlib
import importlib
import math
import pkgutil
import warnings
from functools import cache

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.case import node as node_cases
from onnx.reference import ReferenceEvaluator

import stagec.onnx
from stagec.ir import dims
from tests.gpu.harness import assert_same
from tests.helpers import sample
from tests.onnx.texts import ints, parsed
from tests.stress.damage.mutations import edit_bytes, edit_list, other_number
from tests.stress.damage.trials import consulting_oracle

#: A model with a larger tensor is compiled, but not run.
_MOST_ELEMENTS = 2**21
#: This many mutants in a row come from one op's cases, which take a while to make.
_IN_A_ROW = 20
_OPS = sorted(module.name for module in pkgutil.iter_modules(node_cases.__path__))
#: Edits of these get past the first checks most often.
_TELLING_FIELDS = [("i", "ints", "f", "floats"), ("raw_data",), ("dim_value",), ("external_data",)]

_LAYERS = """g (float[b, 2, 6, 6] x, int64[b] rows) => (float[] y, int64[] best) {
    image = Conv<pads = [1, 1, 1, 1], strides = [1, 1], dilations = [1, 1]>(x, filters)
    pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(image)
    first = Shape<end = 1>(x)
    shape = Concat<axis = 0>(first, rest)
    flat = Reshape(pooled, shape)
    scores = my.Dense<slope = 0.5>(flat, matrix)
    picked = Gather<axis = 0>(table, rows)
    y = Add(scores, picked)
    best = ArgMax<axis = 1>(y)
}"""
_DENSE = """<domain: "my", opset_import: ["": 18]> Dense <slope> (x, w) => (y) {
    product = MatMul(x, w)
    y = LeakyRelu<alpha: float = @slope>(product)
}"""
_CONTROL = """g (float[n, 4] x, bool flag) => (float[] y, float[] all, float[] sums) {
    chosen = If(flag) <
        then_branch = t () => (float[] a) { a = Relu(x) },
        else_branch = e () => (float[] b) { b = Neg(x) }>
    y, all = Loop(trips, flag, chosen) <body = s (int64 i, bool go, float[n, 4] v)
        => (bool on, float[n, 4] next, float[n, 4] seen) {
        on = Identity(go)
        next = Add(v, x)
        seen = Tanh(v)
    }>
    last, sums = Scan(start, y) <num_scan_inputs = 1, body = r (float[4] t, float[4] row)
        => (float[4] u, float[4] w) { u = Add(t, row) w = Identity(u) }>
}"""
_SIZES = """g (float[n, 4] x) => (float[] y, int64[] steps) {
    shape = Shape(x)
    twice = Mul(shape, factors)
    ones = ConstantOfShape<value = float[1] {1}>(twice)
    tiled = Tile(x, factors)
    sum = Add(ones, tiled)
    part = Slice(sum, starts, ends)
    padded = Pad(part, pads)
    y = Expand(padded, outer)
    count = Size(y)
    steps = Range(zero, count, step)
}"""


@cache
def _models():
    weights = {"filters": sample(3, 2, 3, 3), "matrix": sample(27, 5), "table": sample(4, 5)}
    vectors = {"factors": ints(2, 3), "starts": ints(1, 0), "ends": ints(9, -1)}
    vectors |= {"pads": ints(1, 0, 0, 2), "outer": ints(2, 1, 1)}
    return [
        (
            parsed(_LAYERS, functions=_DENSE, rest=ints(-1), **weights),
            {"x": sample(2, 2, 6, 6), "rows": ints(3, 0)},
        ),
        (
            parsed(_CONTROL, trips=np.array(3), start=sample(4)),
            {"x": sample(3, 4), "flag": np.array(True)},
        ),
        (parsed(_SIZES, zero=np.array(0), step=np.array(7), **vectors), {"x": sample(3, 4)}),
    ]


@cache
def _cases_of(op):
    """ONNX's own tests of an op. Their small inputs become initializers, which can be edited."""
    known = len(node_cases._NodeTestCases)
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module(f"{node_cases.__name__}.{op}")
    cases = []
    own = [case for case in node_cases._NodeTestCases[known:] if "expanded" not in case.name]
    for case in own[:: 1 + len(own) // _IN_A_ROW]:
        graph, arrays = case.model.graph, case.data_sets[0][0]
        if not all(hasattr(x, "dtype") for x in arrays):
            continue
        feeds = {entry.name: np.asarray(x) for entry, x in zip(graph.input, arrays, strict=True)}
        for entry in list(graph.input)[1:] or list(graph.input) * (op == "constantofshape"):
            if feeds[entry.name].size <= 10:
                stored = onnx.numpy_helper.from_array(feeds.pop(entry.name), entry.name)
                graph.initializer.append(stored)
                graph.input.remove(entry)
        for entry in graph.output:
            if entry.type.HasField("tensor_type"):
                entry.type.tensor_type.ClearField("shape")
        with contextlib.suppress(stagec.StagecError):
            stagec.onnx.load(case.model)
            cases.append((case.model, feeds))
    return cases


def _fields(message):
    """Each message within `message`, with each of its fields that is set."""
    for field, value in message.ListFields():
        yield message, field
        if field.message_type is not None:
            for inner in value if field.is_repeated else [value]:
                yield from _fields(inner)


def _edit_field(rng, model):
    fields = list(_fields(model))
    kinds = [[pair for pair in fields if pair[1].name in names] for names in _TELLING_FIELDS]
    message, field = rng.choice(rng.choice([fields, *filter(None, kinds)]))
    value = getattr(message, field.name)

    def other(entry):
        if isinstance(entry, int):
            return other_number(rng, entry)
        if isinstance(entry, float):
            return rng.choice([0.0, -1.0, 0.5, 2.0, 1e-9, 1e9, 1e30, math.inf, math.nan])
        if isinstance(entry, bytes):
            return edit_bytes(rng, entry)
        if entry.isdecimal():
            return str(other_number(rng, int(entry)))
        texts = [getattr(m, f.name) for m, f in fields if f.type == f.TYPE_STRING]
        return rng.choice([x if isinstance(x, str) else x[0] for x in texts] + ["", "\0", "a/b"])

    if field.name == "raw_data" and value and rng.random() < 0.9:
        array = onnx.numpy_helper.to_array(message).ravel().copy()
        at = rng.randrange(array.size)
        array[at] = other(array[at].item())
        message.raw_data = array.tobytes()
    elif field.is_repeated and (field.message_type is not None or rng.random() < 0.3):
        entries = edit_list(rng, value)
        message.ClearField(field.name)
        getattr(message, field.name).extend(entries)
    elif field.is_repeated:
        at = rng.randrange(len(value))
        value[at] = other(value[at])
    elif field.message_type is not None or rng.random() < 0.1:
        message.ClearField(field.name)
    else:
        setattr(message, field.name, other(value))


def _add_attribute(rng, model):
    """One that the op has, and that the node may leave at its default."""
    node = rng.choice(model.graph.node)
    name, declared = rng.choice(sorted(onnx.defs.get_schema(node.op_type).attributes.items()))
    numbers = [other_number(rng, 1) for _ in range(rng.choice([1, 2, 2, 4]))]
    value = {"INT": numbers[0], "INTS": numbers, "FLOAT": float(numbers[0])}[declared.type.name]
    others = [attribute for attribute in node.attribute if attribute.name != name]
    node.ClearField("attribute")
    node.attribute.extend([*others, onnx.helper.make_attribute(name, value)])


def _write_mutant(rng, model, path, has_data_file):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    if has_data_file:
        onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=64)
    if rng.random() < 0.15:
        path.write_bytes(model.SerializeToString())
        victim = rng.choice(sorted(path.parent.iterdir()))
        victim.write_bytes(edit_bytes(rng, victim.read_bytes()))
        return
    edits = rng.choice([1, 1, 2])
    while edits:
        with contextlib.suppress(Exception):  # The field cannot hold the value, or is not there.
            rng.choice([_edit_field] * 4 + [_add_attribute])(rng, model)
            edits -= 1
    path.write_bytes(model.SerializeToString())


def _oracles(path, feeds):
    """The results of each oracle that has any."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    for open_model in (
        lambda file: onnxruntime.InferenceSession(file, options),
        ReferenceEvaluator,
    ):
        with (
            consulting_oracle(),
            warnings.catch_warnings(action="ignore"),
            contextlib.suppress(Exception),
        ):
            results = open_model(str(path)).run(None, feeds)
            yield [np.asarray(result) for result in results]


def _assert_agree(ours, theirs):
    """ONNX does not say in which order an op computes, and so not where it overflows."""
    if ours.shape == theirs.shape and theirs.dtype.kind == "f":
        is_finite = np.isfinite(theirs)
        ours, theirs = ours[is_finite], theirs[is_finite]
    assert_same(ours, theirs, 1e-2 if ours.itemsize == 2 else 1e-3)


def _fitted(array, type):
    """The input for a model whose declaration of it may have changed."""
    resized = np.resize(array, type.shape) if type.is_static else array
    return resized.astype(type.dtype.dtype)


def _try_model(rng, path, model, feeds, has_data_file=False):
    _write_mutant(rng, model, path, has_data_file)
    graph = stagec.onnx.load(path)
    module = graph.staged()._program
    graph.finalize()
    values = [x for body in module.entry.reachable() for node in body.nodes for x in node.outputs]
    shapes = [x.shape for x in (*module.entry.parameters, *values)]
    sizes = dict.fromkeys(dims.symbols(*(size for shape in shapes for size in shape)), 3)
    counts = [math.prod(abs(dims.evaluate(n, sizes)) or 1 for n in shape) for shape in shapes]
    if max(counts, default=0) > _MOST_ELEMENTS:
        return "compiled"
    types = dict(zip(graph.input_names(), (x.type for x in module.entry.parameters), strict=True))
    feeds = {name: _fitted(x, types[name]) if name in types else x for name, x in feeds.items()}
    expectations = list(_oracles(path, feeds))
    if not expectations and any(node.op.name == "while" for node in module.entry.nodes):
        return "compiled"  # Nothing says that its loop ends.
    results = [np.asarray(result) for result in graph.run(feeds)]
    # Each oracle has faults of its own, so an output is wrong only if both say so.
    outcome = "right" if expectations else "ran"
    for position, ours in enumerate(results):
        differences = [_difference(ours, expected, position) for expected in expectations]
        if all(differences):
            assert len(differences) < 2, differences[0]
            outcome = "ran"
    return outcome


def _difference(ours, expected, position):
    try:
        _assert_agree(ours, expected[position])
    except (AssertionError, ValueError, IndexError) as difference:
        return repr(difference)
    return None


def try_node(rng, folder):
    cases = _cases_of(_OPS[rng.number // _IN_A_ROW * 37 % len(_OPS)])
    return _try_model(rng, folder / "model.onnx", *rng.choice(cases or _models()))


def try_model(rng, folder):
    return _try_model(rng, folder / "model.onnx", *rng.choice(_models()), rng.random() < 0.5)
