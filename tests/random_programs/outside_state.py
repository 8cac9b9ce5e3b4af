"""Random programs whose constants lie in outside state, which changes between calls."""

import collections
import dataclasses
import types

import numpy as np

from stagec import Tensor, compilation, jit, nn
from stagec import functional as F


class Plain:
    pass


class Slotted:
    __slots__ = ("held",)


class Layer(nn.Module):
    def forward(self):
        return self.held


@dataclasses.dataclass
class Record:
    held: object = None


def attribute(holder):
    return (lambda: holder.held), lambda value: setattr(holder, "held", value)


def item(holder, key):
    return (lambda: holder[key]), lambda value: holder.__setitem__(key, value)


def cell():
    held = None

    def store(value):
        nonlocal held
        held = value

    return (lambda: held), store


def variable():
    names = {}
    return eval("lambda: held", names), lambda value: names.update(held=value)


def default():
    def load(held=None):
        return held

    return load, lambda value: setattr(load, "__defaults__", (value,))


def layer():
    holder = Layer()
    return holder, lambda value: vars(holder).update(held=value)


#: Each makes a place for one value, and gives the functions that load and store it.
PLACES = [
    *(lambda kind=kind: attribute(kind()) for kind in (Plain, Slotted, Record)),
    lambda: attribute(types.SimpleNamespace()),
    lambda: attribute(types.ModuleType("settings")),
    lambda: attribute(type("Settings", (), {})),
    lambda: item([None], 0),
    lambda: item({}, "held"),
    lambda: item(collections.UserDict(), "held"),
    *(cell, variable, default, layer),
]
#: Each makes an operand from a number. The last two can be written in place.
OPERANDS = [int, float, np.float32, lambda n: np.float32([n, 1]), lambda n: Tensor([n, 1.0])]
STEPS = [F.add, F.multiply, F.subtract, F.maximum, lambda x, y: F.copysign(x, y) + 1]
WRAPPERS = [
    lambda step: step,
    compilation.as_subgraph,
    lambda step: compilation.as_subgraph(step, key="step"),
    jit,
]


def through(outer):
    """The load of a place whose load is held in the place `outer`."""
    return lambda: outer()()


def stored(value, kinds):
    """Puts `value` behind a chain of new places. Gives the load, and the store of each link."""
    stores, load = [], None
    for kind in kinds:
        outer, store = kind()
        store(value if load is None else load)
        stores.append(store)
        load = outer if load is None else through(outer)
    return load, stores


def step_of(function, load):
    return lambda x: function(x, load())


def chain(steps):
    def run(x):
        for step in steps:
            x = step(x)
        return x

    return run


def check(random):
    """Compares a jitted program with the plain one, before and after each of a few changes."""

    def operand():
        return random.choice(OPERANDS)(random.choice([0.0, -0.0, 1.0, 2.0, -3.0]))

    def places(count):
        return [random.choice(PLACES) for _ in range(count)]

    links = [stored(operand(), places(random.randint(1, 3))) for _ in range(random.randint(1, 4))]
    steps = [step_of(random.choice(STEPS), load) for load, _ in links]
    plain = chain(steps * 2)
    fast = jit(chain([random.choice(WRAPPERS)(step) for step in steps * 2]))
    for _ in range(4):
        x = Tensor(np.float32([[1, -2]] * random.randint(1, 2)))
        assert fast(x).to_numpy().tobytes() == plain(x).to_numpy().tobytes()
        load, stores = random.choice(links)
        depth = random.randrange(len(stores))
        if isinstance(load(), np.ndarray | Tensor) and random.randint(0, 1):
            load()[0] = random.randint(4, 9)
        else:
            stores[depth](stored(operand(), places(depth))[0] if depth else operand())
