"""A jitted function gives what the plain one would give now, whatever has changed meanwhile."""

import argparse
import array
import collections
import contextvars
import cProfile
import dataclasses
import datetime
import enum
import functools
import logging
import operator
import os
import pathlib
import random
import sys
import textwrap
import threading
import time
import types
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from stagec import Tensor, TensorType, UnsupportedError, WeightError, compilation, jit, nn, vmap
from stagec import functional as F
from stagec.extension import apply
from tests.extension.ops import Unary

X = np.float32([1, 2, 3])

#: For each case: a program that defines `f(x)`, and a statement that changes what it gives.
CHANGES = {
    "global": ("K = 2\nf = lambda x: x * K", "K = 3"),
    "equal number": ("K = 0.0\nf = lambda x: F.copysign(x, K)", "K = -0.0"),
    "builtin": ("f = lambda x: x * abs(-2)", "abs = lambda n: 3"),
    "helper": ("g = lambda x: x * 2\nf = lambda x: g(x)", "g = lambda x: x * 3"),
    "helper's global": ("K = 2\ng = lambda: K\nf = lambda x: x * g()", "K = 3"),
    "code": ("f = lambda x: x * 2", "f.__code__ = (lambda x: x * 3).__code__"),
    "default": ("f = lambda x, k=2: x * k", "f.__defaults__ = (3,)"),
    "keyword default": ("f = lambda x, *, k=2: x * k", "f.__kwdefaults__['k'] = 3"),
    "function's attribute": ("f = lambda x: x * f.k\nf.k = 2", "f.k = 3"),
    "closure": ("f = (lambda k: lambda x: x * k)(2)", "f.__closure__[0].cell_contents = 3"),
    "array": ("A = np.ones(3, 'f4')\nf = lambda x: x * A", "A[1] = 3"),
    "large array": ("A = np.ones((999, 3), 'f4')\nf = lambda x: x * A", "A[-1, -1] = 3"),
    "strided array": ("B = np.ones((999, 6), 'f4')\nA = B[:, ::2]\nf = lambda x: x * A", "B += 1"),
    "array in NumPy": ("A = np.ones(9)\nf = lambda x: x * float(A.sum())", "A[1] = 3"),
    "array of objects": ("A = np.array([2, None])\nf = lambda x: x * A[0]", "A[0] = 3"),
    "standard array": ("A = array.array('f', [2])\nf = lambda x: x * A[0]", "A[0] = 3"),
    "tensor": ("T = Tensor.ones([3])\nf = lambda x: x * T", "T[1] = 3"),
    "tensor as a buffer": (
        "T = Tensor.ones([3])\nf = lambda x: x * T",
        "jit(lambda b: F.buffer_store(b, b + 1), buffers=0)(T)",
    ),
    "shared tensor": (
        "A = np.ones(3, 'f4')\nT = Tensor.from_dlpack(A)\nf = lambda x: x * T",
        "A += 1",
    ),
    "tensor shared later": (
        "T = Tensor.ones([3])\nf = lambda x: x * T",
        "np.from_dlpack(T)[0] = 3",
    ),
    "list": ("L = [2]\nf = lambda x: x * sum(L)", "L.append(1)"),
    "two lists": ("A, B = [2, 3], [4]\nf = lambda x: x * sum(A) + sum(B)", "B.insert(0, A.pop())"),
    "dict": ("D = {'a': {'k': 2}}\nf = lambda x: x * D['a']['k']", "D['a']['k'] = 3"),
    "key": ("D = {'a': 3}\nf = lambda x: x * D.get('b', 2)", "D['b'] = D.pop('a')"),
    "order": (
        "D = collections.OrderedDict(a=2, b=3)\nf = lambda x: x * next(iter(D.values()))",
        "D.move_to_end('a')",
    ),
    "set": ("S = {1}\nf = lambda x: x * len(S)", "S.add(2)"),
    "deque": ("Q = collections.deque([2], 1)\nf = lambda x: x * Q[0]", "Q.append(3)"),
    "chain map": (
        "D = {'k': 2}\nC = collections.ChainMap(D)\nf = lambda x: x * C['k']",
        "D['k'] = 3",
    ),
    "proxy": (
        "D = {'k': 2}\nP = types.MappingProxyType(D)\nf = lambda x: x * P['k']",
        "D['k'] = 3",
    ),
    "bound builtin": ("D = {'k': 2}\nget = D.get\nf = lambda x: x * get('k')", "D['k'] = 3"),
    "attribute": ("o = Bag(config=Bag(k=2))\nf = lambda x: x * o.config.k", "o.config.k = 3"),
    "equal attribute": ("o = Bag(k=0.0)\nf = lambda x: F.copysign(x, o.k)", "o.k = -0.0"),
    "array attribute": ("o = Bag(w=np.ones(1, 'f4'))\nf = lambda x: x * o.w", "o.w = o.w + 1"),
    "new attribute": ("o = Bag()\nf = lambda x: x * getattr(o, 'k', 2)", "o.k = 3"),
    "renamed attribute": (
        "o = Bag(j=3)\nf = lambda x: x * getattr(o, 'k', 2)",
        "o.k = o.j; del o.j",
    ),
    "computed name": ("o = Bag(k1=2)\nf = lambda x: x * getattr(o, f'k{x.ndim}')", "o.k1 = 3"),
    "vars": ("o = Bag(k=2)\nf = lambda x: x * sum(vars(o).values())", "o.k = 3"),
    "attrgetter": ("o = Bag(k=2)\ng = operator.attrgetter('k')\nf = lambda x: x * g(o)", "o.k = 3"),
    "format": ("o = Bag(k=2)\nf = lambda x: x * int('{0.k}'.format(o))", "o.k = 3"),
    "new __dict__": ("o = Bag(k=2)\nf = lambda x: x * o.k", "o.__dict__ = {'k': 3}"),
    "slots": ("class S: __slots__ = 'k',\no = S()\no.k = 2\nf = lambda x: x * o.k", "o.k = 3"),
    "class attribute": (
        "class C: k = 2\nclass D(C): ...\no = D()\nf = lambda x: x * o.k",
        "C.k = 3",
    ),
    "shadowed": ("class C: k = 2\no = C()\nf = lambda x: x * o.k", "o.k = 3"),
    "overridden": ("class C: k = 2\nclass D(C): ...\no = D()\nf = lambda x: x * o.k", "D.k = 3"),
    "class": ("class C: k = 2\nclass D: k = 3\no = C()\nf = lambda x: x * o.k", "o.__class__ = D"),
    "property": (
        "K = 2\nclass C: k = property(lambda _: K)\no = C()\nf = lambda x: x * o.k",
        "K = 3",
    ),
    "constructor": (
        "K = 2\nclass C:\n def __init__(self): self.k = K\nf = lambda x: x * C().k",
        "K = 3",
    ),
    "operator": (
        "class C:\n def __getitem__(self, i): return K\nK, o = 2, C()\nf = lambda x: x * o[0]",
        "K = 3",
    ),
    "callable": (
        "class C:\n def __call__(self, x): return x * self.k\nf = C()\nf.k = 2",
        "f.k = 3",
    ),
    "record compared": (
        "R = dataclasses.make_dataclass('R', ['k'])\na, b = R(1), R(1)\nf = lambda x: x * (a == b)",
        "b.k = 2",
    ),
    "namespace": ("o = argparse.Namespace(k=2)\nf = lambda x: x * o.k", "o.k = 3"),
    "enum": ("E = enum.Enum('E', 'A B')\ne = E.A\nf = lambda x: x * e.value", "e = E.B"),
    "module": ("m = types.ModuleType('m')\nm.k = 2\nf = lambda x: x * m.k", "m.k = 3"),
    "passed module": (
        "m = types.ModuleType('m')\nm.k = 2\nf = lambda x: x * (lambda s: s.k)(m)",
        "m.k = 3",
    ),
    "import": (
        "def f(x):\n from imported import k\n return x * k",
        "sys.modules['imported'].k = 3",
    ),
    "sys.modules": ("f = lambda x: x * sys.modules['imported'].k", "sys.modules['imported'].k = 3"),
    "globals()": ("K1 = 2\nf = lambda x: x * globals()[f'K{x.ndim}']", "K1 = 3"),
    "partial": ("f = functools.partial(lambda x, k: x * k, k=2)", "f.keywords['k'] = 3"),
    "cached": (
        "K = 2\ng = functools.cache(lambda: K)\nf = lambda x: x * g()",
        "K = 3; g.cache_clear()",
    ),
    "cached array": (
        "g = functools.lru_cache(lambda: np.ones(3))\nf = lambda x: x * g()",
        "g()[0] = 3",
    ),
    "environment": ("f = lambda x: x * int(os.getenv('FACTOR', 2))", "os.environ['FACTOR'] = '3'"),
    "context": (
        "V = contextvars.ContextVar('V', default=2)\nf = lambda x: x * V.get()",
        "V.set(3)",
    ),
    "thread's own": ("o = threading.local()\no.k = 2\nf = lambda x: x * o.k", "o.k = 3"),
    "weak": ("o = Bag(k=2)\nr = weakref.ref(o)\nf = lambda x: x * r().k", "o.k = 3"),
    "inner jit": ("K = 2\ng = jit(lambda x: x * K)\nf = lambda x: g(x)", "K = 3"),
    "vmap": ("K = 2\nf = vmap(lambda x: x * K)", "K = 3"),
    "layer": (
        "class M(nn.Module):\n def forward(self, x): return x / self.temperature\n"
        "f = M()\nf.temperature = 2",
        "f.temperature = 3",
    ),
    "layer's __dict__": (
        "class M(nn.Module):\n def forward(self, x): return x / self.k\nf = M()\nf.k = 2",
        "object.__setattr__(f, 'k', 3)",
    ),
    "setting that a constructor stores": (
        "class M(nn.Module):\n"
        " def __init__(self): self.approximate, self.act = None, nn.GELU()\n"
        " def forward(self, x): return self.act(x) * isinstance(self, M)\nf = M()",
        "f.act.approximate = 'tanh'",
    ),
    "equal text": (
        "o, E = Bag(k='a'), enum.StrEnum('E', 'A')\nf = lambda x: x * isinstance(o.k, E)",
        "o.k = E.A",
    ),
    "identity": (
        "a, b = Bag(), Bag()\nT = {id(a): 2, id(b): 3}\nf = lambda x: x * T[id(a)]",
        "a = b",
    ),
    "template": ("o = types.SimpleNamespace(k=2)\nf = lambda x: x * len('%s' % o)", "o.k = 30"),
    "logger": (
        "import logging\nL = logging.Logger('user', 50)\nf = lambda x: x * L.getEffectiveLevel()",
        "L.setLevel(10)",
    ),
    "shape": ("A = np.ones(4)\nf = lambda x: x * A.shape[0]", "A = np.ones(2)"),
    "layer's class": (
        "f = nn.Sequential(nn.ReLU())",
        "f[0].__class__ = nn.GELU; f[0].approximate = 'none'",
    ),
    "layer's new __dict__": (
        "f = nn.Sequential(nn.GELU())",
        "f[0].__dict__ = {'approximate': 'tanh'}",
    ),
    "layer of a list": ("f = nn.Sequential(nn.ReLU(), nn.Identity())", "f[1] = F.negative"),
    "setting of our layer": ("f = nn.Sequential(nn.GELU())", "f[0].approximate = 'tanh'"),
    "extension op": (
        "class Op(Unary):\n family_id = 'tests.stateful.v1'\n"
        " def expand(self, x): return [x * K]\nK = 2\nf = lambda x: apply(Op(), [x])[0]",
        "K = 3",
    ),
}


class Bag:
    def __init__(self, **attributes):
        self.__dict__.update(attributes)


LIBRARY = [argparse, array, collections, contextvars, dataclasses, datetime, enum, functools]
LIBRARY += [operator, os, pathlib, random, sys, threading, time, types, weakref, Bag, Tensor]
LIBRARY += [Unary, apply, jit, vmap]


@pytest.fixture
def program(monkeypatch):
    """Runs source text as a module of its own, and gives its globals."""
    monkeypatch.setitem(sys.modules, "imported", types.ModuleType("imported"))
    sys.modules["imported"].k = 2
    monkeypatch.setenv("FACTOR", "2")

    def run(source):
        names = {value.__name__: value for value in LIBRARY} | {"np": np, "F": F, "nn": nn}
        exec(textwrap.dedent(source), names)
        return names

    return run


@pytest.fixture
def stagings(caplog):
    """The reason for each staging."""
    caplog.set_level(logging.INFO, "stagec.jit")
    return lambda: [r.args[1] for r in caplog.records if r.levelno == logging.INFO]


@pytest.mark.parametrize(("source", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_is_followed(source, change, program, stagings):
    names = program(source)
    plain, fast, x = names["f"], jit(names["f"]), Tensor(X)
    before = plain(x).tolist()
    assert [fast(x).tolist(), fast(x).tolist()] == [before] * 2
    exec(change, names)
    after = plain(x).tolist()
    assert fast(x).tolist() == after != before
    count = len(stagings())
    assert fast(x).tolist() == after and len(stagings()) == count


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("global", "K is 3, and was 2"),
        ("helper", "g has changed"),
        ("array", "A has changed"),
        ("attribute", "o.config.k is 3, and was 2"),
        ("new attribute", "o.k is 3, and was absent"),
        ("dict", "D['a']['k'] is 3, and was 2"),
        ("layer", "self.temperature is 3, and was 2"),
    ],
)
def test_the_reason_names_what_changed(case, reason, program):
    names = program(CHANGES[case][0])
    fast = jit(names["f"])
    fast(X)
    exec(CHANGES[case][1], names)
    fast(X)
    assert fast.why_recompiled() == reason


class Scaler:
    def __init__(self, factor):
        self.config, self.calls, self.log, self.lock = Bag(k=factor), 0, [], threading.Lock()
        self.unused = (letter for letter in "cannot be copied")

    @jit
    def apply(self, x):
        with self.lock:
            self.calls += 1
            self.log.append(x.shape)
        return x * self.config.k


def test_objects_among_the_arguments_are_followed(stagings):
    first, second = Scaler(2), Scaler(3)
    for _ in range(2):
        assert_array_equal(
            [first.apply(X), second.apply(X), Scaler(2).apply(X)], [2 * X, 3 * X, 2 * X]
        )
    assert len(stagings()) == 2
    first.config.k = 4
    assert_array_equal(first.apply(X), 4 * X)

    model, run = nn.Sequential(nn.ReLU()), jit(lambda model, x: model(x))
    run(model, X)
    model[0] = F.negative
    assert_array_equal(run(model, X), -X)


def test_the_code_of_an_arguments_class_is_followed(program):
    names = program("K = 2\nclass P(collections.namedtuple('P', 'x')): y = lambda p: p.x * K")
    fast = jit(lambda p: p.y())
    for names["K"] in (2, 3):
        assert_array_equal(fast(names["P"](X)), X * names["K"])


def test_what_is_not_read_stages_nothing(stagings):
    record = dataclasses.make_dataclass("State", ["k", "step"])(2, 0)
    bag, rng, counts = Bag(k=2, batch=X), np.random.default_rng(0), {"f": 0}

    def f(x, noisy=False):
        counts["f"] += 1
        logging.getLogger("user").debug("tracing")
        return x * rng.normal() + time.time() if noisy else x * record.k * bag.k

    fast = jit(f)
    for record.step in range(3):
        bag.batch, bag.extra, bag.k = Tensor(rng.random(3)), record.step, int("2")
        assert_array_equal(fast(X), 4 * X)
    assert (len(stagings()), counts) == (1, {"f": 1})


def test_settings_beside_a_counter_stage_nothing(stagings):
    options, table, data = argparse.Namespace(k=2), {"k": 2}, np.zeros(3)

    def f(x, rate):
        if x.ndim != 1:
            raise TypeError(type(x).__name__)
        return x * options.k * table["k"] * data.shape[0] * rate

    fast = jit(f)
    for step in range(3):
        options.step = table["step"] = data[0] = step
        assert_array_equal(fast(X, step / 2), 6 * step * X)
    assert len(stagings()) == 1


def test_only_a_draw_of_the_function_counts(stagings):
    rng = np.random.default_rng(0)
    fast = jit(lambda x, noisy: x * rng.random() if noisy else x)
    for size in (1, 2, 1, 2):
        fast(rng.random(size), False)
    assert len(stagings()) == 2
    assert fast(X, True).tolist() != fast(X, True).tolist()
    unseeded = jit(lambda x: x * np.random.default_rng().random())
    assert unseeded(X).tolist() != unseeded(X).tolist()


def test_a_failed_trace_leaves_the_state_usable():
    bag = Bag(h=Tensor(X), calls=0)

    def f(x, k):
        bag.h, bag.calls = bag.h + x * k, bag.calls + 1
        raise ValueError("the user's own")

    with pytest.raises(ValueError, match="the user's own"):
        jit(f)(X, 2)
    assert (bag.h.tolist(), bag.calls) == (X.tolist(), 1)


def test_an_earlier_state_finds_its_program(stagings):
    bag = Bag()
    fast = jit(lambda x: -x if bag.flag else x)
    for bag.flag in (True, False, True, False):
        assert_array_equal(fast(X), -X if bag.flag else X)
    assert len(stagings()) == 2


def test_programs_for_overwritten_arrays_are_dropped():
    table = np.zeros((999, 3), np.float32)
    fast = jit(lambda x: x + table)
    for table[0, 0] in range(4):
        assert fast(X)[0, 0].item() == table[0, 0] + 1
    assert len(fast._programs.functions()) == 1


def test_an_object_in_the_result_is_the_present_one(program):
    names = program("o = Bag()\nf = lambda x: (x, o)")
    fast = jit(names["f"])
    for names["o"] in (Bag(), Bag()):
        assert fast(X)[1] is names["o"]


STATEFUL = {
    "counter": "n = 0\ndef f(x, s):\n global n\n n += 1\n return x * n",
    "first call": "o = Bag(new=True)\ndef f(x, s):\n new, o.new = o.new, False\n return x * new",
    "queue": "L = [1, 2, 3]\nf = lambda x, s: x * L.pop()",
    "iterator": "i = iter([1, 2, 3])\nf = lambda x, s: x * next(i)",
    "generator": "g = np.random.default_rng(0)\nf = lambda x, s: x * g.integers(99)",
    "Python's iterator": "g = (i for i in [1, 2, 3])\nf = lambda x, s: x * next(g)",
    "count": "import itertools\nc = itertools.count(1)\nf = lambda x, s: x * next(c)",
    "own generator": "f = lambda x, s: x * np.random.RandomState(0).randint(99)",
    "file, once": "load = functools.cache(lambda: len(open(os.devnull).read()))\n"
    "f = lambda x, s: x + load()",
    "seeded": "np.random.seed(0)\nf = lambda x, s: x * np.random.randint(99)",
    "Python's generator": "random.seed(0)\nf = lambda x, s: x * random.randrange(99)",
    "array": "A = np.zeros(3, 'f4')\ndef f(x, s):\n A[0] += 1\n return x * A",
    "tensor": "o = Bag(h=Tensor.ones([3]))\ndef f(x, s):\n o.h = o.h * x\n return o.h + 1",
    "memo": "o = Bag(m=None)\ndef f(x, s):\n o.m = x + 1 if o.m is None else o.m\n return o.m * s",
    "number": "o = Bag(t=0.0)\ndef f(x, s):\n o.t += s\n return x * o.t",
}


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("source", STATEFUL.values(), ids=STATEFUL)
def test_a_function_may_change_what_it_reads(source, program):
    def results(wrap):
        f = wrap(program(source)["f"])
        return [f(Tensor(X), s).tolist() for s in (0.5, 2.0, 4.0)]

    assert results(jit) == results(lambda f: f)


def test_a_running_total_that_starts_as_a_number():
    totals, bag = {"time": 0.0}, Bag(total=0)

    @jit
    def f(x, dt):
        totals["time"] += dt
        bag.total += x.sum()

    for dt in (1.0, 2.0, 1.0):
        f(X, dt)
    assert (totals, bag.total.item()) == ({"time": 4.0}, 18)


def test_what_is_only_stored_is_stored_at_each_call(stagings):
    bag, latest = Bag(), None

    @jit
    def f(x, rate):
        nonlocal latest
        bag.last, bag.rate, latest = x * rate, rate, (x + 1, "text")

    for rate in (2.0, 3.0, 2.0):
        f(X * rate, rate)
        assert (bag.last.tolist(), bag.rate) == ((X * rate**2).tolist(), rate)
        assert (latest[0].tolist(), latest[1]) == ((X * rate + 1).tolist(), "text")
    assert len(stagings()) == 1


def test_changes_to_containers_reach_the_caller(stagings):
    def step(state, log, x):
        state["h"], state["steps"] = state["h"] + x, state["steps"] + 1
        log[:] = [log[0], x * 2]

    fast, first = jit(step), X.copy()
    state, log = {"h": Tensor(X), "steps": 0}, [first, X]
    for _ in range(3):
        assert fast(state, log, X) is None
    assert (state["h"].tolist(), state["steps"]) == ([4, 8, 12], 3)
    assert log[0] is first and log[1].tolist() == [2, 4, 6] and len(stagings()) == 1


@pytest.mark.parametrize("order", [(False, True), (True, False)])
def test_a_container_that_is_given_twice_is_one_container(order):
    def step(source, target):
        target["h"] = target["h"] + 1
        return source["h"] * 2

    fast = jit(step)
    for is_aliased in order:
        source = {"h": Tensor(X)}
        target = source if is_aliased else {"h": Tensor(X)}
        assert fast(source, target).tolist() == (2 * (X + is_aliased)).tolist()
        assert target["h"].tolist() == (X + 1).tolist()


UNWATCHED = {
    "clock": ("f = lambda x: x * time.time()", "calls time.time"),
    "date": ("f = lambda x: x * datetime.datetime.now().second", "calls datetime.datetime.now"),
    "file": ("f = lambda x: x * len(open(PATH).name)", r"calls _?io.open"),
    "path": ("f = lambda x: x * len(pathlib.Path(PATH).read_bytes())", "read_bytes"),
    "np.load": ("f = lambda x: x * np.load(PATH)", "calls numpy.*load"),
    "eval": ("K = 2\nf = lambda x: x * eval('K')", "calls builtins.eval"),
    "archive": ("import zipfile\nf = lambda x: x * zipfile.is_zipfile(PATH)", "calls zipfile"),
    "text in memory": (
        "import io\nS = io.StringIO()\nf = lambda x: x * len(S.getvalue())",
        "getvalue",
    ),
    "native object": ("M = memoryview(b'2')\nf = lambda x: x * M[0]", "uses M, a memoryview"),
}


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize(("source", "message"), UNWATCHED.values(), ids=UNWATCHED)
def test_what_cannot_be_watched_is_refused(source, message, program, tmp_path):
    np.save(tmp_path / "x.npy", X)
    fast = jit(program(f"PATH = {str(tmp_path / 'x.npy')!r}\n{source}")["f"])
    with pytest.raises(UnsupportedError, match=f"{message}.*as an argument"):
        fast(X)


def test_a_profiler_outlasts_the_watch():
    with cProfile.Profile() as profile:
        jit(lambda x: x * len(os.sep))(X)
        textwrap.dedent("")
    assert any(getattr(entry.code, "co_name", "") == "dedent" for entry in profile.getstats())


def test_a_symbolic_size_cannot_be_kept(program):
    names = program("o = Bag(n=0)\ndef f(x):\n o.n += x.shape[0]\n return x * o.n")
    with pytest.raises(UnsupportedError, match=r"keeps a number in o\.n"):
        jit(names["f"], dims={"x": ("n",)})(X)


def test_a_mapping_gives_one_set_of_weights():
    weights = collections.UserDict(w=np.ones(1, np.float32))
    fast = jit(lambda x: x * F.constant_external("w", TensorType("float32", [1])), weights=weights)
    fast(X)
    weights["w"] = np.float32([3])
    with pytest.raises(WeightError, match="'w' has changed"):
        fast(X[:1])
    assert fast(X).tolist() == [1, 2, 3]


def test_a_shared_body_in_a_changed_state(program):
    names = program("K = 2\ng = lambda x: x * K")
    fast = jit(lambda x: compilation.as_subgraph(names["g"], key="k")(x))
    for names["K"] in (2, 3):
        assert_array_equal(fast(X), X * names["K"])
