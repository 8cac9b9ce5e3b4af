"""Which sites share a body, and how often it is traced."""

import enum
import functools
import math
import sys
import types
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest

from stagec import DType, Tensor
from stagec import functional as F
from stagec.compilation import as_subgraph, stage
from stagec.ir.ops import Constant
from tests.frontend.helpers import body_names, calls, spec

SCALE = 2.0
settings = types.ModuleType("settings")


class Mode(enum.Enum):
    PLAIN = 1

    @property
    def scale(self):
        return SCALE


class Shape(NamedTuple):
    width: int


@dataclass(frozen=True)
class Config:
    shape: Shape = Shape(2)  # noqa: RUF009
    mode: Mode = Mode.PLAIN

    def __call__(self, x):
        return x * SCALE

    def times_width(self, x):
        return x * self.shape.width


def times(x, factor):
    return x * factor


def times_global(x):
    return x * SCALE


def factors(staged):
    """The constant in the body that each site calls."""
    nodes = (node for call in calls(staged) for node in call.op.body.nodes)
    return [node.op.evaluate().item() for node in nodes if isinstance(node.op, Constant)]


def changing_functions():
    """Functions that multiply by a factor, each with a way to set that factor."""
    cell, items, array = 0.0, [0.0], np.zeros((), np.float32)

    class Layer:
        def __call__(self, x):
            return x * self.scale

    def set_cell(value):
        nonlocal cell
        cell = value

    def with_default(x, factor=0.0):
        return x * factor

    def with_keyword(x, *, factor=0.0):
        return x * factor

    def with_attribute(x):
        return x * with_attribute.scale

    def with_import(x):
        from tests.frontend.test_keys import SCALE

        return x * SCALE

    layer, partial = Layer(), functools.partial(times)
    set_global = functools.partial(setattr, sys.modules[__name__], "SCALE")
    set_item = functools.partial(items.__setitem__, 0)
    set_scale = functools.partial(setattr, layer, "scale")
    return {
        "global": (times_global, set_global),
        "global of a callee": (lambda x: times_global(x), set_global),
        "global of nested code": (lambda x: [x * SCALE for _ in "a"][-1], set_global),
        "global of a frozen record": (Config(), set_global),
        "global of an enum": (lambda x, mode=Mode.PLAIN: x * mode.scale, set_global),
        "globals()": (lambda x: x * globals()["SCALE"], set_global),
        "import": (with_import, set_global),
        "cell": (lambda x: x * cell, set_cell),
        "list": (lambda x: x * items[0], set_item),
        "list in a tuple": (lambda x, held=(items,): x * held[0][0], set_item),
        "array": (lambda x: x * array, array.fill),
        "callable object": (layer, set_scale),
        "bound method": (layer.__call__, set_scale),
        "module": (lambda x: x * settings.scale, functools.partial(setattr, settings, "scale")),
        "partial": (partial, functools.partial(partial.keywords.__setitem__, "factor")),
        "default": (with_default, lambda v: setattr(with_default, "__defaults__", (v,))),
        "keyword default": (with_keyword, lambda v: with_keyword.__kwdefaults__.update(factor=v)),
        "attribute": (with_attribute, functools.partial(setattr, with_attribute, "scale")),
    }


@pytest.mark.parametrize("case", changing_functions())
def test_a_change_between_sites_is_seen(case):
    fn, set_factor = changing_functions()[case]

    def model(x):
        for factor in (2.0, 3.0, 2.0):
            set_factor(factor)
            x = as_subgraph(fn, name="block")(x)
        return x

    staged = stage(model)(spec(2))
    assert factors(staged) == [2, 3, 2]
    assert body_names(staged) == ["block", "block_1"]


def test_the_code_of_an_arguments_class_is_seen(monkeypatch):
    apply = as_subgraph(lambda config, x: config(x))

    def model(x):
        x = apply(Config(), x)
        monkeypatch.setitem(globals(), "SCALE", 3.0)
        return apply(Config(), x)

    assert factors(stage(model)(spec(2))) == [2, 3]


def test_functions_with_one_name_stay_apart():
    def model(x):
        x = as_subgraph(lambda x: x * 2)(as_subgraph(lambda x: x * 3)(x))
        return as_subgraph(lambda x: x * 4, name="model")(x)

    staged = stage(model)(spec(2))
    assert factors(staged) == [3, 2, 4]
    assert body_names(staged) == ["lambda", "lambda_1", "model_1"]


def repeat(x, count=2):
    return repeat(-x, count - 1) if count else x


inner = as_subgraph(times_global)
W = spec(2)


@pytest.mark.parametrize(
    "fn",
    [
        F.relu,
        repeat,
        functools.partial(times, factor=2),
        Config().times_width,
        lambda x: F.sum(x, axis=-1, keepdims=True) * x / math.sqrt(len(x.shape)) * math.pi,
        lambda x: sum(x * i for i in range(3)).astype(DType.float32) + Tensor.ones([2]),
        lambda x: inner(x) * F.constant_external("w", W, is_placeholder=True),
        lambda x: as_subgraph(times_global, prefix="a.")(x),
    ],
)
def test_an_immutable_function_is_traced_once(fn, traces):
    block = as_subgraph(fn, name="block")
    staged = stage(lambda x: block(block(block(x))))(spec(2))
    assert traces.count("block") == body_names(staged).count("block") == 1


@pytest.mark.parametrize(("options", "count"), [({"key": "k"}, 1), ({"key": None}, 3), ({}, 3)])
def test_only_an_explicit_key_is_trusted(options, count):
    seen = []

    @as_subgraph(**options)
    def block(x):
        seen.append(x)
        return -x

    assert body_names(stage(lambda x: block(block(block(x))))(spec(2))) == ["block"]
    assert len(seen) == count


@pytest.mark.parametrize("options", [{"key": "k"}, {}])
def test_static_values_compare_by_type_and_bits(options, traces):
    values = [1, 1.0, True, 0.0, -0.0, math.nan, (1,), (True,), (1.0,), [1], {1: 1}, {True: 1}]
    values += ["1", None, np.float32(1), np.int32(1), Shape(1), frozenset([1]), frozenset([1.0])]
    block = as_subgraph(lambda x, value: -x, **options)
    again = [float("nan"), *values]
    stage(lambda x: [block(x, value) for value in values + again])(spec(2))
    assert len(traces) == len(values)


def test_types_and_structure_separate_bodies():
    block = as_subgraph(lambda x: -x, name="block", key="k")
    specs = [spec(2), spec(3), spec("n"), spec(2, dtype="int8"), spec(2)]
    assert len(body_names(stage(lambda xs: [block(x) for x in xs])(specs))) == 4


@pytest.mark.parametrize("options", [{"key": "k"}, {}])
def test_an_object_among_the_arguments(options, traces):
    block = as_subgraph(lambda x, config: x * config.scale, **options)
    double, triple = (types.SimpleNamespace(scale=scale) for scale in (2, 3))
    staged = stage(lambda x: [block(x, config) for config in (double, double, triple)])(spec(2))
    assert (factors(staged), len(body_names(staged)), len(traces)) == ([2, 2, 3], 2, 2)


def test_traces_that_differ_only_in_wiring_are_distinct():
    functions = [
        lambda a, b: (a + b) * a,
        lambda a, b: (a + b) * b,
        lambda a, b: F.sin(a) - a,
        lambda a, b: a - F.sin(a),
        lambda a, b: [t := a + b, t * b],
        lambda a, b: [t := a + b, t * b][::-1],
    ]
    staged = stage(lambda a, b: [as_subgraph(fn, key=None)(a, b) for fn in functions])(W, W)
    assert len(body_names(staged)) == len(functions)


@pytest.mark.parametrize("case", changing_functions())
def test_a_key_does_not_hide_a_change(case):
    fn, set_factor = changing_functions()[case]

    def model(x):
        for factor in (2.0, 3.0, 2.0):
            set_factor(factor)
            x = as_subgraph(fn, name="block", key="k")(x)
        return x

    assert factors(stage(model)(spec(2))) == [2, 3, 2]


def test_one_key_does_not_join_two_functions():
    def model(x):
        for fn in (lambda y: y + 1, lambda y: y * 10, *(lambda y, k=k: y - k for k in (1, 2))):
            x = as_subgraph(fn, key="k")(x)
        return x

    assert stage(model)(spec()).compile()(1.0).item() == 17
