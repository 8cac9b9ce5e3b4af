"""Random programs that write through views. Each is Python source, which NumPy runs too.

`python -m tests.views.programs WAY FIRST LAST` checks a range of them, and shows those that fail.
"""

import contextlib
import itertools
import math
import random
import sys
import traceback
from types import SimpleNamespace

import numpy as np

import stagec
from stagec import BufferType, Dim, Tensor, TensorType, compilation
from stagec import functional as F

SHAPES = [(4, 3, 4), (6, 4), (2, 6, 2), (8,), (3, 1, 4)]
PYTHON = SimpleNamespace(
    shared=lambda fn: fn,
    cond=lambda flag, if_true, if_false: if_true() if flag else if_false(),
    twice=lambda fn: (fn(), fn()),
)
STAGED = SimpleNamespace(
    shared=compilation.as_subgraph,
    cond=F.cond,
    twice=lambda fn: F.while_loop(lambda i: i < 2, lambda i: (fn(), i + 1)[1], 0),
)


class Writer:
    """Writes a program line by line, and runs each line with NumPy to learn the shapes."""

    def __init__(self, seed, with_loops):
        self.random, self.with_loops = random.Random(seed), with_loops
        self.shapes = self.random.choices(SHAPES, k=2)
        self.names = (f"v{number}" for number in itertools.count())
        self.values = {"xp": np, "np": np, "on": PYTHON, "zero": 0}
        self.values.update(zip("ab", self.inputs(), strict=True))
        known = ["a", "b"]
        lines = self.block(known, self.random.randint(5, 10), depth=0)
        header = "def program(xp, on, a, b, zero):"
        self.source = "\n".join([header, *indented([*lines, f"return {', '.join(known)}"])])

    def inputs(self):
        return [np.arange(math.prod(shape)).reshape(shape) + 7 for shape in self.shapes]

    def block(self, known, count, depth):
        kinds = [self.view] * 4 + [self.write] * 4 + [self.value]
        lines = []
        for _ in range(count):
            if depth < 2 and self.random.random() < 0.2:
                lines += self.nested(known, depth + 1)
            else:
                lines.append(self.random.choice(kinds)(known))
                exec(lines[-1], self.values)
        return lines

    def pick(self, known):
        name = self.random.choice(known + known[-2:])
        return name, self.values[name].shape

    def define(self, known, text):
        known.append(next(self.names))
        return f"{known[-1]} = {text}"

    def nested(self, known, depth):
        name, count = next(self.names), self.random.randint(1, 3)
        kind = self.random.choice(
            ["shared", "shared", "cond", "twice" if self.with_loops else "cond"]
        )
        if kind == "shared":
            arguments = [self.pick(known)[0] for _ in range(2)]
            inner = [next(self.names) for _ in arguments]
            self.values.update((x, self.values[y]) for x, y in zip(inner, arguments, strict=True))
            header = f"def {name}({', '.join(inner)}):"
            inner += [self.pick(known)[0]] * (self.random.random() < 0.3)
            lines = self.block(inner, count + 1, depth)
            returned = [self.pick(inner)[0] for _ in range(2)]
            body = [header, *indented([*lines, f"return {', '.join(returned)}"])]
            for _ in range(self.random.randint(1, 2)):
                known += [next(self.names) for _ in returned]
                self.values.update(zip(known[-2:], map(self.values.get, returned), strict=True))
                body.append(f"{', '.join(known[-2:])} = on.shared({name})({', '.join(arguments)})")
                shape = self.values[arguments[0]].shape
                arguments[0] = self.random.choice(
                    [x for x in known if self.is_like(x, arguments[0], shape)]
                )
            return body
        # A loop can write only buffers, and the tensors that it makes.
        outer = [x for x in known if kind == "cond" or self.is_in_buffer(x)]
        if not outer:
            return []
        body = [f"def {name}():", *indented(self.block(outer, count, depth))]
        if kind == "twice":
            return [*body, f"on.twice({name})"]
        flag = self.random.choice(["zero == 0", "zero == 1"])
        branches = self.random.sample([name, "lambda: None"], 2)
        return [*body, f"on.cond({flag}, {', '.join(branches)})"]

    def is_like(self, name, other, shape):
        value, model = self.values[name], self.values[other]
        alike = value.shape == shape and value.strides == model.strides
        return alike and self.is_in_buffer(name) == self.is_in_buffer(other)

    def is_in_buffer(self, name):
        return any(np.shares_memory(self.values[name], self.values[x]) for x in "ab")

    def index(self, size):
        index = self.random.randrange(-size, size)
        return self.random.choice([f"{index}", f"{index}", f"zero + {index}"])

    def window(self, size):
        start = self.random.randrange(size)
        length = self.random.randint(1, size - start)
        moving = f"zero + {start} : zero + {start + length}"
        options = [
            ":",
            ":",
            f"{start}:",
            f"{start}:{start + length}",
            "::-1",
            "::2",
            f"{start}::-2",
        ]
        return self.random.choice([*options, moving])

    def key(self, shape, with_indices=False):
        entries = []
        for size in shape[: self.random.randint(0, len(shape))]:
            entries += ["None"] * (self.random.random() < 0.1)
            roll = self.random.random()
            if with_indices and roll < 0.5:
                entries.append(f"np.array({[self.random.randrange(-size, size) for _ in 'ij']})")
            else:
                entries.append(self.index(size) if roll > 0.7 else self.window(size))
        if with_indices and shape and self.random.random() < 0.2:
            entries = [f"np.array({[self.random.random() < 0.5 for _ in range(shape[0])]})"]
        return ", ".join([*entries, "..."])

    def reshape(self, name, shape):
        rest, sizes = math.prod(shape), []
        while rest > 1 or self.random.random() < 0.2:
            sizes.append(self.random.choice([n for n in range(1, rest + 1) if rest % n == 0]))
            rest //= sizes[-1]
        return f"{name}.reshape({tuple(sizes[:3] + [-1] * (len(sizes) > 3))})"

    def view(self, known):
        name, shape = self.pick(known)
        order = self.random.sample(range(len(shape)), len(shape))
        options = [f"{name}[{self.key(shape)}]" for _ in range(4)]
        options += [name, self.reshape(name, shape), self.reshape(name, shape)]
        options += [f"xp.permute_dims({name}, {order})", f"xp.expand_dims({name}, axis=0)"]
        if shape:
            options += [f"{name}.T", f"xp.flip({name}, axis={order[0]})", f"xp.squeeze({name})"]
            options += [f"xp.moveaxis({name}, 0, -1)", f"xp.split({name}, {shape[0]})[-1]"]
        if len(shape) > 1:
            options += [
                f"xp.unstack({name}, axis={order[0]})[0]",
                f"{name}.swapaxes(0, 1)",
                f"{name}.mT",
            ]
        return self.define(known, self.random.choice(options))

    def value(self, known):
        """A new array, which is row-major, as NumPy's result for a transpose would not be."""
        name, shape = self.pick(known)
        return self.define(known, f"({name}.flatten() * 2).reshape({shape})")

    def operand(self, known, shape):
        same = [name for name in known if self.values[name].shape == shape]
        numbers = f"np.arange({math.prod(shape)}).reshape({shape})"
        # NumPy's `x[indices] = x` may read what it has just written.
        options = [f"{self.random.randint(1, 9)}", numbers, *(f"{name} * 1" for name in same[-2:])]
        return self.random.choice(options)

    def write(self, known):
        name, shape = self.pick(known)
        if self.random.random() < 0.3:
            symbol = self.random.choice(["add", "sub", "xor"])
            return f"{name}.__i{symbol}__({self.operand(known, shape)})"
        target = f"{name}[{self.key(shape, self.random.random() < 0.5)}]"
        operand = self.operand(known, eval(target, self.values).shape)
        return f"{target} {self.random.choice(['=', '=', '+='])} {operand}"


def indented(lines):
    return [f"    {line}" for line in lines]


def eagerly(program, arrays, device=None):
    a, b = (Tensor(array, device=device) for array in arrays)
    return program(F, PYTHON, a, b + 0, 0)


def in_shared_memory(program, arrays):
    return (*program(F, PYTHON, *map(Tensor.from_dlpack, arrays), 0)[2:], *arrays)


def in_buffers(program, arrays, device=None):
    """Each buffer is itself a view of a tensor."""
    tensors = [Tensor(np.stack([array * 0, array]), device=device) for array in arrays]
    specs = [BufferType("int64", x.shape[1:], x.device) for x in tensors]
    run = compilation.compile(lambda *args: program(F, STAGED, *args))(*specs, np.array(0))
    return (*run(tensors[0][1], tensors[1][1], 0)[2:], *(np.asarray(x)[1] for x in tensors))


def with_dims(program, arrays):
    specs = [
        BufferType("int64", [Dim(name, min=len(x)), *x.shape[1:]])
        for name, x in zip("nm", arrays, strict=True)
    ]

    def fixed(a, b, zero):
        return program(F, STAGED, a[: len(arrays[0])], b[: len(arrays[1])], zero)

    return (*compilation.compile(fixed)(*specs, np.array(0))(*arrays, 0)[2:], *arrays)


def in_values(program, arrays):
    run = compilation.compile(lambda a, b, zero: program(F, STAGED, a + 0, b + 0, zero))
    return run(*arrays, np.array(0))(*arrays, 0)


def under_jit(program, arrays):
    """Nothing says which arguments are written. One is an array, and one a view of a tensor."""
    a, stacked = arrays[0], Tensor(np.stack([arrays[1] * 0, arrays[1]]))
    results = stagec.jit(lambda *args: program(F, STAGED, *args))(a, stacked[1], np.array(0))
    return (*results[2:], a, stacked[1])


def under_vmap(program, arrays):
    """One buffer has its examples along its first axis, and the other along its last."""
    a, b = np.stack([arrays[0] * 3, arrays[0]]), np.stack([arrays[1] * 3, arrays[1]], axis=-1)
    mapped = stagec.vmap(lambda *args: program(F, STAGED, *args), (0, -1, 0))
    specs = BufferType("int64", a.shape), BufferType("int64", b.shape), TensorType("int64", [2])
    results = compilation.compile(mapped)(*specs)(a, b, np.array([0, 0]))
    return (*(np.asarray(x)[1] for x in results[2:]), a[1], b[..., 1])


WAYS = {
    way.__name__: way
    for way in (eagerly, in_shared_memory, in_buffers, with_dims, in_values, under_jit, under_vmap)
}


def check(way, seed, **options):
    writer = Writer(seed, with_loops=way != "in_values")
    exec(writer.source, variables := {"np": np})
    expected = variables["program"](np, PYTHON, *writer.inputs(), 0)
    if way not in ("eagerly", "in_values"):
        expected = (*expected[2:], *expected[:2])
    with noting(f"{way} {seed}:\n{writer.source}"):
        found = WAYS[way](variables["program"], writer.inputs(), **options)
        for position, (value, right) in enumerate(zip(found, expected, strict=True)):
            np.testing.assert_array_equal(np.asarray(value), right, f"at {position}", strict=True)


@contextlib.contextmanager
def noting(text):
    try:
        yield
    except Exception as error:
        error.add_note(text)
        raise


if __name__ == "__main__":
    for seed in range(int(sys.argv[2]), int(sys.argv[3])):
        try:
            check(sys.argv[1], seed)
        except Exception:
            traceback.print_exc(limit=-3)
