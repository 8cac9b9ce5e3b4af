"""MLIR text and bytecode. What parses is compiled, run, and compared with the interpreter."""

import contextlib
import math
from functools import cache

import numpy as np

from stagec import Accelerator, Dim, DType, compilation
from stagec.ir import dims, ops
from stagec.ir.mlir import to_bytecode, to_mlir, to_text
from stagec.ir.types import HOST
from stagec.runtime.calling.trees import leaves_of
from tests.dialect.programs import BATCH, SEQ, control_flow, every_op, module_of, shared_bodies
from tests.gpu.harness import assert_same
from tests.helpers import sample
from tests.reference import interpret
from tests.stress.damage.mutations import edit_bytes, edit_list, edit_text, other_number
from tests.stress.damage.trials import consulting_oracle

#: A program with a larger tensor is compiled, but not run.
_MOST_ELEMENTS = 2**20
#: The first is defined only for transforms of filters, and rounding decides the second's ties.
_UNCOMPARED = ops.WinogradConv, ops.QuantizeInt4


@cache
def _uses():
    """Each op with its operands' types. Those without attributes are so many that they share."""
    uses = [(node.op, *(x.type for x in node.inputs)) for node in every_op().entry.nodes]
    uses = [use for use in uses if not isinstance(use[0], ops.Foreign)]
    plain = [use for use in uses if isinstance(use[0], ops.Elementwise | ops.Cast)]
    return [[use] for use in uses if use not in plain] + [plain] * 4


def _some_module(rng):
    if rng.random() < 0.3:
        return rng.choice([shared_bodies, control_flow])()
    return module_of([rng.choice(rng.choice(_uses())) for _ in range(rng.randint(1, 2))])


def try_text(rng, folder):
    text = to_text(to_mlir(_some_module(rng)))
    if rng.random() < 0.8:  # Locations would take most of the edits.
        text = str(to_mlir(compilation.parse(text)._program))
    data = edit_bytes(rng, text.encode()) if rng.random() < 0.2 else edit_text(rng, text).encode()
    return _try_module(rng, folder / "module.mlir", data)


def try_bytecode(rng, folder):
    data = edit_bytes(rng, to_bytecode(to_mlir(_some_module(rng))))
    return _try_module(rng, folder / "module.mlirbc", data)


def try_op(rng, folder):
    """An op with other attributes or operands, whose result's type is written to fit them."""
    use = rng.choice(rng.choice(_uses()))
    while True:
        op, *types = use
        # The reader reports whatever a type rule raises, and so these edits would show nothing.
        with contextlib.suppress(Exception):
            for _ in range(rng.randint(1, 3)):
                if op.attributes and rng.random() < 0.6:
                    name, value = rng.choice(list(op.attributes.items()))
                    op = op.replace(**{name: _other(rng, value)})
                else:
                    types = _other(rng, tuple(types))
            text = to_text(to_mlir(module_of([(op, *types)])))
            break
    return _try_module(rng, folder / "module.mlir", text.encode())


def _other(rng, value):
    match value:
        case bool():
            return not value
        case int() | Dim() if rng.random() < 0.2:
            return rng.choice([BATCH, SEQ, BATCH - 2, SEQ // 2, 4 - SEQ, BATCH * 2**61])
        case int() | Dim():
            return other_number(rng, value)
        case float() | None:
            return rng.choice([0.0, -1.0, 0.5, 1e30, 1e300, math.inf, math.nan])
        case str():
            return rng.choice(["", "max", "min", "sum", "prod", "mean", "add", "none", "replace"])
        case DType():
            return rng.choice(list(DType))
        case ():
            return (rng.randint(-1, 2),)
        case tuple() if rng.random() < 0.2:
            return tuple(edit_list(rng, value))
        case tuple():
            at = rng.randrange(len(value))
            return (*value[:at], _other(rng, value[at]), *value[at + 1 :])
    if rng.random() < 0.3:
        return type(value)(_other(rng, value.dtype), value.shape)
    return type(value)(value.dtype, _other(rng, value.shape))


def _try_module(rng, path, data):
    path.write_bytes(data)
    staged = compilation.parse(path).to(HOST)
    if rng.random() < 0.15:
        staged.to(Accelerator(0, "sm_80")).compile().assembly()
    run, module = staged.compile(), staged._program
    graphs = list(module.entry.reachable())
    values = [x for graph in graphs for node in graph.nodes for x in node.outputs]
    shapes = [x.shape for x in (*module.entry.parameters, *values)]
    symbols = dims.symbols(*(size for shape in shapes for size in shape))
    sizes = {
        name: int(np.clip(rng.choice([0, 1, 2, 3, 5]), *symbol.bounds))
        for name, symbol in sorted(symbols.items())
    }
    counts = [math.prod(abs(dims.evaluate(n, sizes)) or 1 for n in shape) for shape in shapes]
    if max(counts, default=0) > _MOST_ELEMENTS:
        return "compiled"
    inputs = [_example(x.type, sizes) for x in module.entry.parameters]
    weights = {name: _example(type, sizes) for name, type in staged.weights.items()}
    return _compare(run.bind(weights), module, inputs, weights)


def _example(type, sizes):
    """Integers are 0 or 1, which mostly serve as indices."""
    array = sample(*(max(dims.evaluate(n, sizes), 0) for n in type.shape), dtype=type.dtype)
    return np.asarray(array % 2, array.dtype) if type.dtype.is_integer else array


def _compare(run, module, inputs, weights):
    copies, expected = [x.copy() for x in inputs], None
    with consulting_oracle(), np.errstate(all="ignore"), contextlib.suppress(Exception):
        expected = interpret(module, copies, weights)
    signature = run._program.signature
    results = leaves_of(signature.result, run(**signature.nest_arguments(inputs)))
    if expected is None or any(isinstance(node.op, _UNCOMPARED) for node in module.entry.nodes):
        return "ran"
    for ours, theirs in zip([*results, *inputs], [*expected, *copies], strict=True):
        assert_same(np.asarray(ours), theirs)
    return "right"
