"""The base class of ops, and the facts that each op states about itself.

Whatever is true of an op on every target stands in its class. The MLIR dialect, `OpCode`,
`add_node` and `vmap` all read it from there, so none of them keeps a list of ops.
"""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Self, dataclass_transform

from stagec.ir.caching import computed_once
from stagec.ir.dims import Dim, Shape
from stagec.ir.dtypes import Array
from stagec.ir.graph import Graph
from stagec.ir.indices import Index
from stagec.ir.types import ShapedType, TensorType

#: `Size` and `Shape` as types that can be inspected. Those two aliases are only strings.
SIZE = int | Dim
SHAPE = tuple[SIZE, ...]


class Category(enum.Enum):
    """The broad kind of work that an op does."""

    ELEMENTWISE = enum.auto()
    #: It multiplies matrices, as convolution and attention also do.
    CONTRACTION = enum.auto()
    #: It combines or orders the elements along some axes.
    REDUCTION = enum.auto()
    #: It selects, moves or converts elements, or counts positions.
    LAYOUT = enum.auto()
    #: It reads or writes a buffer.
    BUFFER = enum.auto()
    #: It is a call, a branch or a loop.
    CONTROL = enum.auto()
    OTHER = enum.auto()


class Batching(enum.Enum):
    """How `vmap` applies an op to many examples, which lie along a new first axis."""

    #: The operands broadcast together, and each element is computed by itself.
    ELEMENTWISE = enum.auto()
    #: The op works on the last axes of its first operand, to which any others broadcast.
    LAST_AXES = enum.auto()
    #: The op works along its attribute `axis` or `axes`, which then counts the new axis too.
    NAMED_AXES = enum.auto()
    #: The first axis of the first operand counts images, and the examples become more of them.
    IMAGES = enum.auto()
    #: The ops of the decomposition are batched in the op's place.
    DECOMPOSED = enum.auto()
    #: `stagec.compiler.transforms.vmap` has a rule for this very class.
    CUSTOM = enum.auto()
    #: The op has no operand to batch, or appears only after `vmap` has run.
    NONE = enum.auto()


@dataclass_transform(frozen_default=True, eq_default=False)
class Op:
    """An operation with its attributes, which a subclass declares as dataclass fields.

    An op states what it means. How a target computes it is up to `stagec.compiler.codegen`.
    """

    #: The op's name in the `stage` dialect. A class without one is only a base for others.
    mnemonic: ClassVar[str]
    #: The type rule. `infer(rules, *operand_types)` gives the output's type, or a sequence of
    #: types. Its signature also declares the op's operands and results to the dialect.
    infer: ClassVar[Callable[..., TensorType | Sequence[TensorType]]]
    #: `evaluate(*arrays)` computes the output in NumPy, for constant folding and for tests.
    evaluate: ClassVar[Callable[..., Array]]

    category: ClassVar[Category] = Category.OTHER
    batching: ClassVar[Batching] = Batching.NONE
    #: Whether the output always has the type of the first operand. MLIR then verifies that.
    keeps_type: ClassVar[bool] = False
    #: Whether the op may end a run with an error, as one with run-time indices does.
    may_fail: ClassVar[bool] = False
    #: Whether stagec only adds the op by itself, so that users cannot ask for it by `add_node`.
    is_internal: ClassVar[bool] = False
    #: Whether the op fills a whole tensor in an order of its own, so that nothing fuses after it.
    is_sequential: ClassVar[bool] = False
    #: Whether an attribute may be large, so that no cache should keep the op alive.
    holds_data: ClassVar[bool] = False
    #: The attributes that a module leaves out at their default. One that is added to a released
    #: op goes here, so that saved modules still open.
    optional_attributes: ClassVar[tuple[str, ...]] = ()

    # The next four facts, with `defaults` and `normalized`, tell `add_node` how to build the op.

    #: Whether a function of `F` has the op's name and attributes, and promotes its operands.
    promotes: ClassVar[bool] = False
    #: The number that stands in for an operand that is left out, by the operand's position.
    operand_defaults: ClassVar[Mapping[int, float]] = {}
    #: The bool attributes that say whether an optional operand is given, each with its position.
    operand_flags: ClassVar[Mapping[str, int]] = {}
    #: A limit on the number of operands that is tighter than that of `infer`.
    max_operands: ClassVar[int | None] = None

    _fields: ClassVar[tuple[str, ...]] = ()
    _defaults: ClassVar[Mapping[str, object]] = {}

    def __init_subclass__(cls) -> None:
        if inspect.get_annotations(cls):
            dataclasses.dataclass(init=False, eq=False, repr=False)(cls)
        cls._fields = getattr(cls, "__match_args__", ())
        fields = getattr(cls, "__dataclass_fields__", {})
        defaults = {name: fields[name].default for name in cls._fields}
        cls._defaults = {k: v for k, v in defaults.items() if v is not dataclasses.MISSING}

    # All ops share these two, since having `dataclass` write them would slow `import stagec`.
    # A type checker would take it that they accept any arguments.
    if not TYPE_CHECKING:

        def __init__(self, /, *args: object, **kwargs: object) -> None:
            fields, rest = self._fields, self._fields[len(args) :]
            if kwargs or len(args) != len(fields):
                named = self._defaults | kwargs
                args += tuple([named[name] for name in rest if name in named])
                if len(args) != len(fields) or kwargs.keys() - rest:
                    raise TypeError(f"{type(self).__name__} takes the attributes {fields}")
            self.__dict__.update(zip(fields, args))  # noqa: B905  The keyword is slow.

        def __setattr__(self, name: str, value: object) -> None:
            raise dataclasses.FrozenInstanceError(f"an op's {name!r} cannot be changed")

    @classmethod
    @cache
    def field_kinds(cls) -> dict[str, Any]:
        """The evaluated annotation of each field."""
        # The first compile needs this for every op, and `typing.get_type_hints` is far slower.
        kinds: dict[str, Any] = {}
        for base in reversed(cls.__mro__):
            if inspect.get_annotations(base).keys() & cls._fields:
                aliases = {"Size": SIZE, "Shape": SHAPE}
                kinds |= inspect.get_annotations(base, locals=aliases, eval_str=True)
        return {name: kinds[name] for name in cls._fields}

    @classmethod
    @cache
    def operand_names(cls) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """What `infer` calls the operands that the op always has, and what it calls the rest."""
        _self, _rules, *operands = inspect.signature(cls.infer).parameters.values()
        names = tuple(operand.name for operand in operands)
        required = sum(x.kind != x.VAR_POSITIONAL and x.default is x.empty for x in operands)
        return names[:required], names[required:]

    @classmethod
    def defaults(cls, shape: Shape, given: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults that the fields cannot state themselves.

        They may depend on the `shape` of the first operand, and on the attributes that are `given`.
        """
        return {}

    def normalized(self, shape: Shape) -> Self:
        """This op without the shorthands that users may write, for a first operand of `shape`.

        For every op, a negative `axis` or entry of `axes` counts from the end.
        """

        def from_start(axis: int) -> int:
            return axis + len(shape) if -len(shape) <= axis < 0 else axis

        return self.map_axes(from_start)

    @classmethod
    def accepts_buffer(cls, position: int) -> bool:
        """Whether the operand at `position` may be a buffer."""
        return False

    @property
    def written_operands(self) -> Sequence[int]:
        """The positions of the buffers that the op may write."""
        return ()

    @property
    def graphs(self) -> tuple[Graph, ...]:
        """The graphs that the op runs."""
        return ()

    @property
    def made_sizes(self) -> tuple[Dim, ...]:
        """The late sizes that get their values when the op runs."""
        return ()

    @property
    def name(self) -> str:
        """The op's name in messages, and in the dialect."""
        return self.mnemonic

    @property
    def attributes(self) -> dict[str, Any]:
        """The fields, by name."""
        return {name: getattr(self, name) for name in self._fields}

    @property
    def stated_attributes(self) -> dict[str, Any]:
        """The fields, without those `optional_attributes` that are at their default."""
        attributes = self.attributes
        for name in self.optional_attributes:
            if attributes[name] == getattr(type(self), name):
                del attributes[name]
        return attributes

    @property
    def symbolic_sizes(self) -> list[Dim]:
        """The symbolic sizes in the attributes."""
        entries: list[object] = []
        for value in self.attributes.values():
            entries += value if type(value) is tuple else [value]
        return [entry for entry in entries if isinstance(entry, Dim)]

    @computed_once
    def key(self) -> str:
        """Text that is equal for ops that compute the same, in every process."""
        fields = [_key_of(getattr(self, name)) for name in self._fields]
        return f"{self.name}({','.join(fields)})"

    def replace(self, **attributes: Any) -> Self:
        """This op with some attributes changed."""
        return type(self)(**{**self.attributes, **attributes})

    def map_attributes(self, kind: type, change: Callable[[Any], Any]) -> Self:
        """This op with `change` applied to each `kind` in its attributes, such as `Dim`."""

        def visit(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(visit, value))
            return change(value) if isinstance(value, kind) else value

        return self.replace(**{name: visit(value) for name, value in self.attributes.items()})

    def map_axes(self, change: Callable[[int], int]) -> Self:
        """This op with `change` applied to its attribute `axis`, and to each entry of `axes`."""
        attributes = self.attributes
        if "axis" in attributes:
            attributes["axis"] = change(attributes["axis"])
        if "axes" in attributes:
            attributes["axes"] = tuple(map(change, attributes["axes"]))
        return self.replace(**attributes)

    def with_graphs(self, successors: Mapping[Graph, Graph]) -> Self:
        """This op with each of its graphs replaced as `successors` says."""
        if not self.graphs or all(successors[graph] is graph for graph in self.graphs):
            return self
        return self.map_attributes(Graph, successors.__getitem__)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Op) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        fields = [f"{name}={value!r}" for name, value in self.attributes.items()]
        return f"{type(self).__name__}({', '.join(fields)})"


class View(Op):
    """An op whose every element is one element of its only operand."""

    category = Category.LAYOUT
    #: Whether the op only rearranges: each element of the operand appears exactly once.
    is_rearrangement: ClassVar[bool] = False

    def source_index(self, index: Index, source: Shape) -> Index:
        """Where the output's element `index` lies in an operand of shape `source`."""
        raise NotImplementedError

    def result_index(self, index: Index, source: Shape) -> Index:
        """The inverse of `source_index`, for a rearrangement."""
        raise NotImplementedError


class Pointwise(Op):
    """A primitive that computes each element from the elements that broadcasting pairs with it."""

    category = Category.ELEMENTWISE
    batching = Batching.ELEMENTWISE

    @property
    def cost(self) -> int:
        """Roughly, the vector instructions for one vector of the output."""
        raise NotImplementedError


class Composite(Op):
    """An op that is defined by others, and stays one node until the compiler expands it."""

    batching = Batching.DECOMPOSED
    #: `decompose(*terms)` builds the op from simpler ones, and gives the `Term` of its output.
    decompose: ClassVar[Callable[..., Any]]


def _key_of(value: object) -> str:
    if isinstance(value, tuple):
        return f"({','.join([repr(x) if type(x) is int else _key_of(x) for x in value])})"
    if isinstance(value, (Dim, ShapedType)):
        return value._key
    if isinstance(value, Graph):
        return value.digest
    if isinstance(value, bytes):
        return value.hex() if len(value) <= 16 else hashlib.sha256(value).hexdigest()
    return repr(value)
