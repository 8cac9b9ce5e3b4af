"""What makes two ops equal: the family, the payload's bits, and the code."""

import abc
import enum
import functools
import math
import os
import re
import types
from dataclasses import InitVar, dataclass, field
from typing import NamedTuple

import numpy as np
import pytest

from stagec import Dim, DType, StagecError, Tensor, TensorType, compilation
from stagec import functional as F
from stagec.extension import ExtensionOp, apply, identity
from stagec.functional import relu
from stagec.ir import payloads
from tests.extension.ops import CALLS, Best, Fft, Fir, Snake, Times, Unary, times
from tests.processes import ROOT, run_python

X = np.arange(1, 4, dtype=np.float32)


def op_digest(op):
    return identity.digest_of(identity.op_state(op))


class Mode(enum.Enum):
    UP = 1
    DOWN = 2


class Pair(NamedTuple):
    left: object
    right: object


@dataclass(frozen=True, slots=True)
class Window:
    size: int


@dataclass(frozen=True)
class Holder(Unary):
    value: object
    family_id = 'tests."holder" \\ é.v1'

    def host_reference(self, x):
        return [x]


VALUES = [
    *(None, True, 1, 1.0, "1", b"1", 1j, 0.0, -0.0, np.nan, -np.nan, np.inf, -1, -2, 2**70),
    *(np.float32(1), np.float64(1), np.array(1.0), np.ones(1), np.ones((1, 1)), np.ones(0, "i1")),
    *(np.arange(2000), np.where(np.arange(2000) == 999, 0, np.arange(2000)), np.eye(2, 3).T),
    *(np.ones(2, DType.bfloat16.dtype), DType.int8, np.dtype("int8"), np.int8, '"\\\n\0\ud800'),
    *((1,), [1], (1.0,), {1: 2}, {"list": []}, frozenset([1, "a"]), Mode.UP, Mode.DOWN),
    *(Pair(1, 2), (1, 2), Window(1), Pair(Window(2), [Mode.UP])),
]


def test_payloads_differ_by_type_and_bits_and_survive_the_round_trip():
    texts = [payloads.encode(Holder(value), "f") for value in VALUES]
    assert len(set(texts)) == len(VALUES)
    staged = compilation.stage(lambda x: [apply(Holder(value), [x]) for value in VALUES])(X)
    parsed = compilation.parse(str(staged))._program.entry
    assert parsed.digest == staged._program.entry.digest
    for node, value, text in zip(parsed.nodes, VALUES, texts, strict=True):
        assert type(node.op.definition.op.value) is type(value)
        assert payloads.encode(node.op.definition.op, "f") == text


@pytest.mark.parametrize("value", [object(), len, {1}, Dim("n"), Tensor.ones([1]), np.array(["a"])])
def test_other_payloads_are_refused(value):
    with pytest.raises(TypeError, match=r"holder.*value\[0\]\.left is a"):
        apply(Holder((Pair(value, 1),)), [X])


@pytest.mark.parametrize(
    "payload", ["[", "{}", '{"value":{"record":"os:system","fields":{}}}', '{"value":{"x":1}}']
)
def test_a_damaged_payload_is_refused(payload):
    with pytest.raises(ValueError, match="cannot be built from the payload"):
        payloads.decode(Holder, "f", payload)


def test_a_payload_is_a_snapshot_from_which_attributes_are_derived_again():
    @dataclass
    class Shift(Unary):
        table: np.ndarray
        scale: int = field(default=1, compare=False)
        family_id = "tests.shift.v1"

        def __post_init__(self):
            self.scaled = self.table * self.scale

        def host_reference(self, x):
            return [x + self.scaled]

    op = Shift(np.ones(3, np.float32), 2)
    (y,) = apply(op, [X])
    op.table[:] = 9
    assert y.tolist() == [3, 4, 5]
    assert payloads.encode(Shift(X), "f").count("array") == 1
    op.scaled = X
    assert apply(op, [X])[0].tolist() == [2, 4, 6]
    op.secret = len
    with pytest.raises(TypeError, match=r"shift\.v1.*secret is a builtin"):
        apply(op, [X])


def test_state_that_the_fields_do_not_tell_is_in_the_payload():
    @dataclass
    class Settings:
        terms: list
        gain: InitVar[float] = 1.0

        def __post_init__(self, gain):
            self.terms.append(gain)
            self.total = sum(self.terms)

    class Slotted(Unary):
        __slots__ = ("settings",)
        family_id = "tests.slotted.v1"

        def __init__(self, settings):
            self.settings = settings

        def expand(self, x):
            return [x * self.settings.total + len(self.settings.terms)]

    op = Slotted(Settings([2.0], 3.0))
    assert apply(op, [X])[0].tolist() == [7, 12, 17]
    run = compilation.compile(lambda x, op: apply(op, [x])[0])(X, op)
    assert op == Slotted(Settings([2.0], 3.0)) != Slotted(Settings([2], 3.0))
    assert run(X, op).tolist() == [7, 12, 17]
    op.settings.function = lambda: 1
    with pytest.raises(TypeError, match=r"settings\.function is a function"):
        apply(op, [X])


def test_equal_ops_are_computed_once_and_hit_the_cache():
    def compiled(factors):
        return compilation.compile(lambda x: [times(x, factor) for factor in factors])(X)

    CALLS.clear()
    results = compiled([0.0, float("0"), -0.0, -1, -2])(X)
    assert [str(y.tolist()[0]) for y in results] == ["0.0", "0.0", "-0.0", "-1.0", "-2.0"]
    assert len(CALLS) == 4
    assert compiled([0.0, 0.0, -0.0, -1, -2]).stats.cache_hit
    assert not compiled([0.0, 0.0, -0.0, -1, -3]).stats.cache_hit


def test_ops_are_merged_whatever_their_rules_keep():
    inferred, calls = [], []

    class Watched(Unary):
        family_id = "tests.watched.v1"

        def infer_output_meta(self, dtypes, shapes):
            inferred.append(shapes)
            return super().infer_output_meta(dtypes, shapes)

        def host_reference(self, x):
            calls.append(x)
            return [x]

    run = compilation.compile(lambda x: apply(Watched(), [x])[0] + apply(Watched(), [x])[0])(X)
    assert (run(X).tolist(), len(calls)) == ([2, 4, 6], 1)


def test_an_edit_reaches_lazy_ops_with_several_outputs():
    gain = 2

    class Twins(Unary):
        family_id = "tests.twins.v1"
        output_count = 2

        def infer_output_meta(self, dtypes, shapes):
            return [(dtypes[0], shapes[0])] * 2

        def expand(self, x):
            return [x, x * gain]

    assert apply(Twins(), [X])[1].tolist() == [2, 4, 6]
    gain = 3
    assert apply(Twins(), [X])[1].tolist() == [3, 6, 9]


def test_bodies_are_shared_by_payload():
    def model(x):
        for op in (Times(2.0), Times(2.0), Times(3.0)):
            (x,) = compilation.as_subgraph(lambda x, op: apply(op, [x]))(x, op)
        return x

    staged = compilation.stage(model)(X)
    assert str(staged).count("func.func") == 3
    assert staged.compile()(X).tolist() == [12, 24, 36]


def test_a_family_belongs_to_one_class():
    class Rival(Unary):
        family_id = Times.family_id

        def host_reference(self, x):
            return [x]

    class Heir(Times):
        pass

    for op in (Rival(), Heir(2.0)):
        with pytest.raises(
            ValueError, match=r"two different classes.*tests\.times\.v1.*ops\.Times"
        ):
            apply(op, [X])
    assert times(X).tolist() == [2, 4, 6]


def test_defining_a_class_again_replaces_it():
    def define(step):
        class Step(Unary):
            family_id = "tests.step.v1"

            def host_reference(self, x):
                return [x + step]

        return Step()

    old = define(1)
    run = compilation.compile(lambda x: apply(old, [x])[0])(X)
    (pending,) = apply(old, [X])
    assert apply(define(2), [X])[0].tolist() == [3, 4, 5]
    assert run(X).tolist() == [2, 3, 4]
    with pytest.raises(ValueError, match="defined anew"):
        pending.tolist()


def test_an_old_class_never_gets_the_host_reference_of_a_new_one():
    def define(function):
        class Mapped(Unary):
            family_id = "tests.mapped.v1"

            def host_reference(self, x):
                return [function(x)]

        return Mapped()

    (old,) = apply(define(np.negative), [X])
    (new,) = apply(define(np.square), [X])
    with pytest.raises(ValueError, match="defined anew"):
        (new + old).tolist()
    assert new.tolist() == [1, 4, 9]
    with pytest.raises(ValueError, match="defined anew"):
        old.tolist()


SOURCE = """
import functools, numpy as np
LIMITS = {"top": [1.0]}
TABLE = np.array([2.0])
@functools.cache
def helper(x=3.0): return x
class Base(Unary):
    gain = 5.0
    unused = 0.0
    def shape(self, x): return x * self.gain + 6.0
class Op(Base):
    def elemental(self, b, x):
        return [self.shape(x) + LIMITS["top"][0] + TABLE[0] + helper() + library.offset() + 4.0]
"""


class Plain(Unary, abc.ABC):
    def expand(self, x):
        from stagec import functional

        assert x.ndim == 1
        scale = getattr(math, "sqrt")(np.sum(np.tanh(np.ones(2, np.float32))))  # noqa: B009
        return [functional.gelu(relu(x)) * Tensor([scale]) * len(range(int(DType.int8.bits)))]


def digest_of(source):
    library = types.ModuleType("library")
    exec("def offset(): return 7.0" if "#" not in source else "offset = lambda: 8.0", vars(library))
    scope = {"Unary": Unary, "library": library}
    exec(source, scope)
    return op_digest(scope["Op"]())


def test_the_digest_follows_all_that_the_code_reaches_and_nothing_else():
    original = digest_of(SOURCE)
    assert digest_of("\n\n" + SOURCE.replace("0.0", "9.0")) == original
    edits = [SOURCE.replace(f"{number}.0", "9.0") for number in range(1, 7)] + [SOURCE + "#"]
    assert len({original, *map(digest_of, edits)}) == 1 + len(edits)
    for op in (Fft(), Fir(), Snake(), Best(), Holder(VALUES), Plain()):
        assert op_digest(op) == op_digest(op) is not None


@pytest.mark.parametrize(
    "read",
    [
        lambda: os.environ["GAIN"],
        lambda: np.load("gain.npy"),
        lambda: np.random.rand(),
        lambda: open("gain"),  # noqa: SIM115
        np.frompyfunc(abs, 1, 1),
        functools.partial(next, iter([1])),
    ],
)
def test_state_that_cannot_be_seen_misses_the_cache(read):
    class Doubtful(Unary):
        def elemental(self, b, x):
            return [x * read()]

    assert op_digest(Doubtful()) is None


def test_ops_that_miss_the_cache_are_merged_all_the_same(monkeypatch):
    class Repeat(Unary):
        family_id = "tests.repeat.v1"

        def infer_output_meta(self, dtypes, shapes):
            return [(dtypes[0], [int(os.environ["REPEATS"])])]

        def expand(self, x):
            return [F.broadcast_to(x[1], [int(os.environ["REPEATS"])])]

    for count in (2, 3):
        monkeypatch.setenv("REPEATS", str(count))
        (y,) = apply(Repeat(), [X])
        assert (y.shape, y.tolist()) == ((count,), [2] * count)
    body = compilation.as_subgraph(lambda x: apply(Repeat(), [x])[0], key=None)
    staged = compilation.stage(lambda x: body(body(x)))(X)
    assert str(staged).count("func.func") == 2
    assert not any(staged.compile().stats.cache_hit for _ in range(2))


HIDDEN = [
    "def __post_init__(self): self.gain = NUMBER\n    def expand(self, x): return [self.gain]",
    "flagNUMBER = 0\n    def expand(self, x): return [hasattr(self, 'flag1')]",
    "def expand(self, x): return [WINDOW.gain]\nWINDOW = Op()\nWINDOW.gain = NUMBER",
    "def expand(self, x): return [library.gain]\nlibrary.__getattr__ = lambda name: NUMBER",
    "def expand(self, x):\n        from .math import gain",
]


@pytest.mark.parametrize("members", HIDDEN)
def test_an_edit_in_a_hidden_place_is_seen(members):
    source = f"import dataclasses\n@dataclasses.dataclass\nclass Op(Unary):\n    {members}"
    first, second = (digest_of(source.replace("NUMBER", number)) for number in "12")
    assert first is None if "import" in members else first != second


def test_an_edit_between_applying_and_compiling_poisons_no_cache():
    gain = [2.0]

    class Gain(Unary):
        family_id = "tests.gain.v1"

        def elemental(self, b, x):
            return [x * gain[0]]

    (pending,) = apply(Gain(), [X])
    gain[0] = 3.0
    pending.to_numpy()
    gain[0] = 2.0
    assert apply(Gain(), [X])[0].tolist() == [2, 4, 6]


@pytest.mark.sweep
def test_an_edit_misses_the_cache_on_disk():
    code = """
        import numpy as np
        from stagec import compilation
        from stagec.extension import apply
        from tests.extension.ops import Unary, fir, snake

        class Edited(Unary):
            family_id = "tests.edited.v1"
            def elemental(self, b, x):
                return [x * GAIN]

        x = np.ones((1, 1), np.float32)
        run = compilation.compile(lambda x: [*apply(Edited(), [x]), snake(fir(x, x[0]))])(x)
        print(run.stats.cache_hit, run(x)[0].item())
    """
    printed = [run_python(code.replace("GAIN", gain)) for gain in ("2", "2", "3")]
    assert printed == ["False 2.0", "True 2.0", "False 3.0"]


def op_with(number, **members):
    return type("Made", (Unary,), {"family_id": f"tests.made{number}.v1", **members})()


def same(self, x):
    return [x]


REFUSALS = [
    ({"family_id": None}, "needs a family_id"),
    ({"family_id": "unversioned"}, "a name and a version"),
    ({"expand": None}, "has no way to run"),
    ({"output_count": 0}, "output_count of .* from 1 up, not 0"),
    ({"input_count": 2}, "made.*expects 2 inputs, but got 1"),
    ({"output_count": 3}, "made.*gave 1 outputs, but the op declares 3"),
    ({"infer_output_meta": ExtensionOp.infer_output_meta}, "infer_output_meta of .*must define"),
    ({"infer_output_meta": lambda *_: ("float32", [3])}, "made.*pairs is needed"),
    ({"infer_output_meta": lambda *_: [("float32", ["m"])]}, "made.*the dim 'm'"),
    ({"infer_output_meta": lambda *_: [("float32", [-1])]}, "made.*negative"),
    ({"infer_output_meta": lambda *_: 1 / 0}, "made.*ZeroDivisionError"),
    ({"expand": lambda self, x: x}, "expand of .*a list of tensors"),
    ({"expand": lambda self, x: [x, x]}, "made.*2 outputs, but declares 1"),
    ({"expand": lambda self, x: [x > 0]}, re.escape("bool[3], but float32[3]")),
    ({"expand": lambda self, x: [x[1:]]}, re.escape("float32[2], but float32[3]")),
    ({"expand": lambda self, x: apply(self, [x])}, "never stops"),
]


@pytest.mark.parametrize("number", range(len(REFUSALS)))
def test_a_faulty_op_is_named(number):
    members, pattern = REFUSALS[number]
    op = op_with(number, **{"expand": same, **members})
    with pytest.raises(StagecError, match=pattern):
        compilation.compile(lambda x: apply(op, [x]))(TensorType("float32", [3]))


def test_wrong_arguments_are_refused():
    with pytest.raises(TypeError, match="an instance of an ExtensionOp"):
        apply(Times, [X])
    with pytest.raises(TypeError, match="a list of tensors"):
        apply(Times(2.0), X)
    with pytest.raises(ValueError, match="using names"):
        times(X, using="fast")
    with pytest.raises(NotImplementedError, match="has no method expand"):
        times(X, using="expand")


def test_the_package_uses_public_names_only():
    sources = (ROOT / "examples" / "stagec-signal").glob("stagec_signal/*.py")
    imported = {
        m
        for file in sources
        for m in re.findall(r"(?:from|import) (stagec\b\S*)", file.read_text())
    }
    assert imported == {"stagec", "stagec.extension"}


def test_the_digest_covers_a_method_that_only_super_names():
    def scaling(factor):
        class Base(Unary):
            def scaled(self, x):
                return x * factor

        @dataclass(frozen=True)
        class Derived(Base):
            family_id = "tests.derived.v1"

            def expand(self, x):
                return [super().scaled(x)]

        return op_digest(Derived())

    assert scaling(2) == scaling(2) != scaling(3)
