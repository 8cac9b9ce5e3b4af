"""The interface of an op, and the kinds of op that the compiler tells apart."""

from __future__ import annotations

import dataclasses
import hashlib
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Self, dataclass_transform

from stagec.ir.caching import computed_once
from stagec.ir.dims import Dim, Shape, Size
from stagec.ir.dtypes import Array
from stagec.ir.graph import Graph
from stagec.ir.indices import Index
from stagec.ir.types import ShapedType, TensorType

if TYPE_CHECKING:
    from stagec.ir.ops.terms import Term

_SPELLED_BY_REPR = frozenset({int, str, bool, float})


@dataclass_transform(frozen_default=True, eq_default=False)
class Op:
    """An operation with its attributes. Subclasses declare these as dataclass fields.

    An op holds its meaning: `infer` is its type rule and `evaluate` its value in NumPy, which
    serves constant folding and tests. How a target computes it is up to `stagec.compiler.codegen`.
    """

    #: The op's name in the `stage` dialect.
    mnemonic: ClassVar[str]
    #: Whether an attribute may be large, so that no cache should keep the op alive.
    holds_data: ClassVar[bool] = False

    _fields: ClassVar[tuple[str, ...]] = ()

    #: `infer(rules, *operand_types)` gives the type of the output, or a sequence of them.
    infer: ClassVar[Callable[..., TensorType | Sequence[TensorType]]]
    #: `evaluate(*arrays)` gives the output, for an op whose sizes are static.
    evaluate: ClassVar[Callable[..., Array]]

    def __init_subclass__(cls) -> None:
        if inspect.get_annotations(cls):
            dataclasses.dataclass(frozen=True, eq=False)(cls)
        cls._fields = getattr(cls, "__match_args__", ())

    @property
    def name(self) -> str:
        return self.mnemonic

    @property
    def attributes(self) -> dict[str, Any]:
        """The fields, by name."""
        return {name: getattr(self, name) for name in self._fields}

    @computed_once
    def key(self) -> str:
        """Text that is equal for ops that compute the same, in every process."""
        fields = [_key_of(getattr(self, name)) for name in self._fields]
        return f"{self.name}({','.join(fields)})"

    @property
    def graphs(self) -> tuple[Graph, ...]:
        """The graphs that the op runs."""
        return ()

    @property
    def written_operands(self) -> Sequence[int]:
        """The positions of the buffers that the op may write."""
        return ()

    def accepts_buffer(self, position: int) -> bool:
        return False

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

    def with_graphs(self, successors: Mapping[Graph, Graph]) -> Self:
        """This op, running the successor of each of its graphs."""
        if not self.graphs or all(successors[graph] is graph for graph in self.graphs):
            return self
        fields = self.attributes.values()
        return type(self)(*[successors[x] if type(x) is Graph else x for x in fields])

    @property
    def symbolic_sizes(self) -> list[Dim]:
        """The symbolic sizes in the attributes."""
        values = self.attributes.values()
        entries = (x for value in values for x in (value if type(value) is tuple else (value,)))
        return [entry for entry in entries if isinstance(entry, Dim)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Op) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


@cache
def field_kinds(cls: type) -> dict[str, Any]:
    """The evaluated annotation of each field of an op class."""
    # `Shape` and `Size` are aliases in quotes, and only a type checker imports `Term` here.
    kinds = typing.get_type_hints(cls, localns={"Dim": Dim, "Size": Size, "Term": Any})
    return {name: kinds[name] for name in getattr(cls, "__match_args__", ())}


def _key_of(value: object) -> str:
    if type(value) in _SPELLED_BY_REPR:
        return repr(value)
    if isinstance(value, tuple):
        return f"({','.join([repr(x) if type(x) is int else _key_of(x) for x in value])})"
    if isinstance(value, (Dim, ShapedType)):
        return value._key
    if isinstance(value, Graph):
        return value.digest
    if isinstance(value, bytes):
        return value.hex() if len(value) <= 16 else hashlib.sha256(value).hexdigest()
    return repr(value)


class View(Op):
    """An op whose every element is one element of its only operand."""

    #: Whether the op only rearranges: each element of the operand appears exactly once.
    is_rearrangement: ClassVar[bool] = False

    def source_index(self, index: Index, source: Shape) -> Index:
        """Where the output's element `index` lies in an operand of shape `source`."""
        raise NotImplementedError

    def result_index(self, index: Index, source: Shape) -> Index:
        """The inverse of `source_index`, for a rearrangement."""
        raise NotImplementedError


class Pointwise(Op):
    """An op that computes each element from the elements that broadcasting pairs with it."""

    @property
    def cost(self) -> int:
        """Roughly, the vector instructions for one vector of the output."""
        raise NotImplementedError


class Composite(Op):
    """An op that is defined by others, and stays one node until the compiler expands it."""

    #: `decompose(*terms)` builds the op from simpler ones.
    decompose: ClassVar[Callable[..., Term]]
