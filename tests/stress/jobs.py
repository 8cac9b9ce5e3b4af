"""What users do, as functions of a seed. Small whole numbers make NumPy's result the exact one."""

import os
import pickle
import tempfile
from dataclasses import dataclass

import numpy as np
import numpy.random  # NumPy would import it on first use, unseen by a fork.

import stagec
from stagec import BufferType, Tensor, TensorType, compilation

#: Seeds differ in their programs only this much, so that threads also meet on one program.
PROGRAMS = 12
ROWS = TensorType("float32", ["rows", 64])


def numbers(seed, *shape):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)


def product(a, b):
    """`a @ b` without NumPy's BLAS, which may hang after a fork."""
    return np.einsum("ij,jk->ik", a, b)


def check(result, expected):
    result = np.asarray(result)
    assert result.dtype == expected.dtype
    assert np.array_equal(result, expected)


def layer(shift):
    def apply(x):
        weight = stagec.functional.constant_external("w", TensorType("float32", [64, 64]))
        return stagec.functional.relu(x @ weight) + shift

    return apply


def check_layer(run, shift, weight, seed):
    x = numbers(seed, 1 + seed * 37 % 300, 64)
    check(run(x), np.maximum(product(x, weight), 0) + shift)


def compiled_layer(seed):
    shift, weight = seed % PROGRAMS, numbers(seed, 64, 64)
    return compilation.compile(layer(shift), weights={"w": weight})(ROWS), shift, weight


def compile_and_call(seed):
    check_layer(*compiled_layer(seed), seed)


def export_and_load(seed):
    run, shift, weight = compiled_layer(seed)
    with tempfile.TemporaryDirectory() as folder:
        run.export(path := os.path.join(folder, "layer.stagec"))
        check_layer(stagec.load(path), shift, weight, seed)


def print_and_parse(seed):
    shift, weight, x = seed % PROGRAMS, numbers(seed, 64, 64), numbers(seed, 3, 64)
    text = str(compilation.stage(lambda x: x @ weight + shift)(ROWS))
    check(compilation.parse(text).compile()(x), product(x, weight) + shift)


def traced_graph(seed):
    shift, weight = seed % PROGRAMS, numbers(seed, 64, 64)
    return stagec.graph.trace(layer(shift), ROWS, weights={"w": weight}), shift, weight


def through_onnx(seed):
    graph, shift, weight = traced_graph(seed)
    with tempfile.TemporaryDirectory() as folder:
        graph.export_onnx(path := os.path.join(folder, "layer.onnx"))
        graph = stagec.onnx.load(path)
        graph.optimize()
        graph.finalize()
    check_layer(lambda x: graph.run([x])[0], shift, weight, seed)


def lazy_ops(seed):
    x = numbers(seed, 1 + seed % 3, 64)
    check(stagec.functional.sum(Tensor(x) * 2 - seed % 5, axis=1), (x * 2 - seed % 5).sum(1))


def jit_of_vmap(seed):
    x, shift = numbers(seed, 5, 64), seed % PROGRAMS
    check(stagec.jit(stagec.vmap(lambda row: row @ row + shift))(x), (x * x).sum(1) + shift)


def change_settings(seed):
    stagec.set_num_threads([1, 2, 3, 4 * os.cpu_count()][seed % 4])
    stagec.set_cache_programs([1, 3, 128][seed % 3])
    stagec.set_cache_bytes([30_000, 1 << 30][seed % 2])
    if seed % 5 == 0:
        stagec.cache.clear()
    assert stagec.cache.info().bytes >= 0


#: Each begins with nothing, so it may be the first to import what it needs.
FRESH = [
    compile_and_call,
    export_and_load,
    print_and_parse,
    through_onnx,
    lazy_ops,
    jit_of_vmap,
]


def host_op():
    """An op that adds 7 in Python."""

    @dataclass(frozen=True)
    class AddOnHost(stagec.extension.ExtensionOp):
        amount: int
        family_id = "stress.add_on_host.v1"
        input_count = output_count = 1

        def infer_output_meta(self, dtypes, shapes):
            return [(dtypes[0], shapes[0])]

        def host_reference(self, x):
            return [x + stagec.extension.cached(len(x) % 300, lambda: np.float32(self.amount))]

    return lambda x: stagec.extension.apply(AddOnHost(7), [x])[0]


class Shared:
    """Objects that outlive a job. `jobs` use them."""

    def __init__(self):
        self.run, self.shift, self.weight = compiled_layer(0)
        self.graph, _, _ = traced_graph(0)
        self.graph.finalize()
        self.staged = compilation.stage(layer(self.shift))(ROWS)
        self.model = stagec.nn.Sequential(*[stagec.nn.Linear(64, 64, bias=False) for _ in range(2)])
        self.jitted = stagec.jit(lambda x, shift: x * 2 + shift)
        add = host_op()
        self.on_host = compilation.compile(lambda x: add(x * 2) * 3)(ROWS)
        self.take = compilation.compile(lambda x, i: x[i])(ROWS, TensorType("int64", []))
        self.write = compilation.compile(lambda x, y: stagec.functional.buffer_store(x, x + y))(
            BufferType("float32", [64]), TensorType("float32", [64])
        )
        self.chain = Tensor(self.weight), self.weight
        self.jobs = [getattr(self, name) for name in dir(self) if name.startswith("do_")]

    def do_call(self, seed):
        for step in range(20):
            check_layer(self.run, self.shift, self.weight, seed + step // 2)

    def do_bind(self, seed):
        weight = numbers(seed, 64, 64)
        check_layer(self.run.bind({"w": weight}), self.shift, weight, seed)

    def do_pickle(self, seed):
        check_layer(pickle.loads(pickle.dumps(self.run)), self.shift, self.weight, seed)

    def do_profile(self, seed):
        check_layer(lambda x: self.run.profile(x).result, self.shift, self.weight, seed)

    def do_staged(self, seed):
        assert "stage.matmul" in str(self.staged)
        check_layer(self.staged.compile({"w": self.weight}), self.shift, self.weight, seed)

    def do_graph(self, seed):
        check_layer(lambda x: self.graph.run([x])[0], self.shift, self.weight, seed)

    def do_module(self, seed):
        weight, x = numbers(seed, 64, 64), numbers(seed + 1, 1 + seed % 3, 64)
        weights = dict.fromkeys(dict(self.model.named_parameters()), weight)
        run = compilation.compile(self.model, weights=weights)(x)
        check(run(x), product(product(x, weight.T), weight.T))

    def do_jit(self, seed):
        x = numbers(seed, 1 + seed % PROGRAMS, 64)
        check(self.jitted(x, seed % 100), x * 2 + seed % 100)

    def do_host_reference(self, seed):
        x = numbers(seed, 1 + seed % 500, 64)
        check(self.on_host(x), (x * 2 + 7) * 3)

    def do_fail(self, seed):
        x = numbers(seed, 4, 64)
        try:
            self.take(x, 4 + seed)
        except IndexError as error:
            message = str(error)
        assert f"index {4 + seed} is" in message
        check(self.take(x, seed % 4), x[seed % 4])

    def do_extend_lazy_chain(self, seed):
        tensor, expected = self.chain
        self.chain = 1 - tensor, 1 - expected
        check(tensor * 2, expected * 2)

    def do_write_buffer(self, seed):
        x, y = numbers(seed, 2, 64)
        buffer = Tensor(x)
        before = buffer + 1
        self.write(buffer, y)
        buffer[seed % 64] = 9
        check(before, x + 1)
        check(buffer, np.where(np.arange(64) == seed % 64, np.float32(9), x + y))
