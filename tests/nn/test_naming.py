import copy
import pickle

import numpy as np
import pytest

from stagec import CaptureError, Tensor, UnsupportedError, WeightError, compilation, nn
from stagec import functional as F
from stagec.compilation import as_subgraph
from tests.nn.helpers import ROW, Holder, Scale, bodies, chain, names, prefixes, run

X = np.array([1, -2], np.float32)
LAYER_NAMES = ["layers.0.w", "layers.1.w", "layers.2.w"]


def stack(function=lambda self, x: chain(self.layers, x), layer=Scale):
    return Holder(function, layers=nn.ModuleList(layer() for _ in range(3)))


def stage(fn):
    return compilation.stage(fn)(ROW)


def assert_product_of_all_weights(fn, expected_names):
    assert names(fn) == expected_names
    result, weights = run(fn, X)
    np.testing.assert_allclose(result, X * np.prod(list(weights.values()), axis=0), rtol=1e-6)


def test_like_layers_share_one_body_with_their_prefixes():
    staged = stage(stack())
    assert (bodies(staged), prefixes(staged)) == (1, ["layers.0.", "layers.1.", "layers.2."])
    assert_product_of_all_weights(stack(), LAYER_NAMES)


@pytest.mark.parametrize(
    ("use", "indices"),
    [
        (lambda model, x: model.layers[-1](model.layers[0](x)), [0, 2]),
        (lambda model, x: chain(model.layers[1:], x), [1, 2]),
        (lambda model, x: chain(reversed(model.layers), x), [2, 1, 0]),
        (lambda model, x: nn.Sequential(*model.layers[::-2])(x), [2, 0]),
        (lambda model, x: chain([layer.negated for layer in model.layers], x), [0, 1, 2]),
        (lambda model, x: model.layers[1].forward(x) * model.layers[2].w, [1, 2]),
    ],
)
def test_every_way_to_a_layer_gives_its_name(use, indices):
    model = stack(use)
    for fn in (model, model.forward, lambda x: use(model, x)):
        assert names(fn) == [LAYER_NAMES[index] for index in indices]
        assert bodies(stage(fn)) == 1


def test_nested_lists():
    def stage_of_two():
        return Holder(lambda self, x: self.blocks(x), blocks=nn.Sequential(Scale(), Scale()))

    model = stack(layer=stage_of_two)
    assert bodies(stage(model)) == 2
    expected = [f"layers.{i}.blocks.{j}.w" for i in range(3) for j in range(2)]
    assert_product_of_all_weights(model, expected)

    grid = nn.ModuleList(nn.ModuleList([Scale()]) for _ in range(2))
    assert names(lambda x: grid[1][0](grid[0][0](x))) == ["0.0.w", "1.0.w"]
    assert bodies(stage(lambda x: grid[1][0](grid[0][0](x)))) == 1


def test_layers_that_differ_get_their_own_bodies():
    model = nn.Sequential(Scale(1.0), Scale(2.0), Scale(1.0))
    assert bodies(stage(model)) == 2
    result, w = run(model, X)
    np.testing.assert_allclose(result, ((X * w["0.w"] + 1) * w["1.w"] + 2) * w["2.w"] + 1, 1e-5)


def test_unlike_layers_of_a_sequential_stay_inline():
    model = nn.Sequential(nn.Linear(2, 3), F.relu, nn.Linear(3, 2, bias=False))
    assert names(model) == ["0.weight", "0.bias", "2.weight"]
    assert names(model[2:].append(Scale())[1:]) == ["1.w"]
    assert bodies(stage(model)) == 0


def test_a_sequential_with_names():
    model = nn.Sequential({"first": Scale(), "act": F.relu, "last": Scale()})
    assert names(model) == ["first.w", "last.w"]
    assert names(lambda x: model.last(x)) == names(model[1:]) == ["last.w"]


def test_a_parameter_with_two_paths_is_tied_to_the_first():
    model = Holder(lambda self, x: self.head(x), embed=Scale(), head=Scale())
    model.head.w = model.embed.w
    assert names(model) == names(copy.deepcopy(model)) == ["embed.w"]
    assert [name for name, _ in model.named_parameters()] == ["embed.w"]


def test_a_module_that_all_layers_hold_leaves_one_body():
    common = Scale()
    model = stack(layer=lambda: Holder(lambda m, x: m.own(m.common(x)), common=common, own=Scale()))
    assert names(model) == ["layers.0.common.w", *(f"layers.{i}.own.w" for i in range(3))]
    assert bodies(stage(model)) == 1
    result, weights = run(model, X)
    expected = X * np.prod(list(weights.values()), axis=0) * weights["layers.0.common.w"] ** 2
    np.testing.assert_allclose(result, expected, rtol=1e-6)


def test_one_layer_listed_three_times():
    model = nn.Sequential(*[Scale()] * 3)
    assert (names(model), bodies(stage(model))) == (["0.w"], 1)


def test_plain_containers_and_back_references():
    model = Holder(lambda self, x: self.parts["a"][1](x), parts={"a": [None, Scale()]})
    model.parts["a"][1].parent = model
    assert names(model) == ["parts.a.1.w"]


def test_a_staged_part_is_a_model_of_its_own():
    assert names(stack().layers[1]) == ["w"]


def test_a_model_that_is_built_while_tracing():
    assert names(lambda x: stack()(x)) == LAYER_NAMES


def test_a_subclass_that_defines_call():
    class Called(nn.Module):
        def __init__(self):
            super().__init__()
            self.w = nn.Parameter([2])

        def __call__(self, x):
            return self.w * x

    assert (names(stack(layer=Called)), bodies(stage(stack(layer=Called)))) == (LAYER_NAMES, 1)


def test_placeholders_in_a_layer_get_its_prefix():
    def by_hand():
        return Holder(lambda _, x: x * F.constant_external("w", ROW, is_placeholder=True))

    assert names(stack(layer=by_hand)) == LAYER_NAMES


def test_weights_in_branches():
    def branching():
        return Holder(lambda m, x: F.cond(x[0] > 0, m.a, m.b, x), a=Scale(), b=Scale())

    model = nn.Sequential(branching(), branching())
    result, weights = run(model, X)
    assert names(model) == ["0.a.w", "0.b.w", "1.a.w", "1.b.w"]
    np.testing.assert_allclose(result, X * weights["0.a.w"] * weights["1.a.w"], rtol=1e-6)


@pytest.mark.parametrize("key", [{}, {"key": None}, {"key": "layer"}])
@pytest.mark.parametrize("prefix", ["", "layers.{}."])
def test_layers_that_the_user_wraps(key, prefix):
    def wrapped(model, x):
        for index, layer in enumerate(model.layers):
            x = as_subgraph(layer, prefix=prefix.format(index), **key)(x)
        return x

    model = stack(wrapped)
    assert_product_of_all_weights(model, LAYER_NAMES)
    assert bodies(stage(model)) == 1
    assert names(lambda x: wrapped(model, x)) == LAYER_NAMES
    outer = Holder(lambda self, x: self.inner(x), inner=model)
    assert names(outer) == [f"inner.{name}" for name in LAYER_NAMES]


@pytest.mark.parametrize("key", [{}, {"key": "scale"}])
def test_a_decorated_method(key):
    class Decorated(Scale):
        @as_subgraph(**key)
        def forward(self, x):
            return x * self.w

    pair = Holder(lambda self, x: self.b(self.a(x)), a=Decorated(), b=Decorated())
    assert names(pair) == ["a.w", "b.w"]
    assert names(stack(layer=Decorated)) == LAYER_NAMES
    assert bodies(stage(pair)) == bodies(stage(stack(layer=Decorated))) == 1


def test_a_wrapped_module_as_an_attribute():
    assert names(stack(layer=lambda: as_subgraph(Scale()))) == LAYER_NAMES


def test_prefixes_give_one_module_several_sets_of_weights():
    model = stack()

    def twice(x):
        return as_subgraph(model, prefix="b.")(as_subgraph(model, prefix="a.")(x))

    assert names(twice) == [prefix + name for prefix in ("a.", "b.") for name in LAYER_NAMES]
    assert bodies(stage(twice)) == 2


def test_two_models_never_share_a_name_silently():
    a, b = Scale(), Scale()
    for fn in (lambda x: a(b(x)), lambda x: as_subgraph(a)(as_subgraph(b)(x))):
        with pytest.raises(WeightError, match="both named 'w'"):
            stage(fn)
    assert names(lambda x: a(as_subgraph(b, prefix="b.")(x))) == ["b.w", "w"]


def test_a_part_that_is_used_before_its_model():
    model = stack()
    first = model.layers[0]
    with pytest.raises(WeightError, match="model of its own"):
        stage(lambda x: model(first(x)))


def test_a_parameter_that_no_module_holds():
    loose = nn.Parameter(2)
    with pytest.raises(WeightError, match="has no name"):
        stage(lambda x: x * loose)


def test_a_parameter_as_a_result_and_as_data():
    model = Holder(lambda self, x: F.stack([self.w, Tensor(self.w)]), w=nn.Parameter(2))
    assert names(model) == names(lambda x: model.w) == ["w"]


def test_outside_a_capture():
    with pytest.raises(CaptureError, match=r"compilation\.compile"):
        stack()(Tensor(X))
    assert nn.Sequential(F.relu)(Tensor(X)).tolist() == [1, 0]


def test_a_module_without_forward():
    with pytest.raises(UnsupportedError, match="ModuleList has no forward"):
        stage(nn.ModuleList([Scale()]))


def test_a_pickled_model_keeps_its_ties():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    assert names(pickle.loads(pickle.dumps(model))) == ["0.weight", "1.bias"]


def test_arguments_are_named_after_those_of_forward():
    compiled = compilation.compile(Scale(), weights={"w": X})(ROW)
    assert compiled(x=X).tolist() == [1, 4]


def test_a_parameter_may_be_an_argument_of_a_shared_body():
    multiply = as_subgraph(F.multiply, prefix="site.")
    model = Holder(lambda self, x: multiply(x, self.w), w=nn.Parameter(2))
    assert_product_of_all_weights(model, ["w"])


def test_eval_changes_nothing():
    assert names(stack().eval()) == LAYER_NAMES


def test_a_module_that_a_model_gains_is_named_after_it_among_many_other_models():
    model, others = stack(), [as_subgraph(Scale(), prefix=f"{n}.") for n in range(10)]

    def grow(x):
        x = chain(others, model(x))
        model.layers.append(added := Scale())
        return added(chain(others, x))

    assert "layers.3.w" in stage(grow).weights
