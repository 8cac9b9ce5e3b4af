"""Gives the inputs of a model their types, and finds out which of their dims are equal.

Runtimes ignore the names of dims, so exporters give one name to sizes that differ, and several
names to one size. Each axis therefore begins with a dim of its own. After a trace, the dims that
the ops need to be equal are unified, since sizes that are written alike fuse better.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from stagec.compiler.passes.checks import place_size_checks
from stagec.compiler.passes.rewrite import Replacement, Rewriter, rewrite
from stagec.errors import InvalidArgumentError, ShapeError, UnsupportedError
from stagec.graph.core.names import free_name
from stagec.graph.edits.bodies import substituted, with_sizes
from stagec.ir import dims, ops
from stagec.ir.dims import Dim, Shape, Size
from stagec.ir.graph import Graph, Node
from stagec.ir.types import ShapedType, SizeLike, TensorType, as_shape, as_size
from stagec.onnx.importer.cases import current_case, is_one
from stagec.onnx.importer.errors import InvalidModelError, naming_in_errors
from stagec.onnx.importer.schemas import dtype_of
from stagec.onnx.protos import text_of
from stagec.runtime.calling.parameters import Parameters

#: What exporters write for a dim that has no name.
_PLACEHOLDER_NAMES = ("", "?", "*", "-1", "none", "null", "unknown")


def declared_inputs(graph: Any) -> dict[str, Any]:
    """The `TypeProto` of each input."""
    inputs = {text_of(entry.name): entry.type for entry in graph.input}
    if len(inputs) < len(graph.input) or "" in inputs:
        raise InvalidModelError("the inputs of a graph need names, and distinct ones")
    return inputs


class InputTypes(NamedTuple):
    """The types of the inputs, while their dims are being unified."""

    types: dict[str, ShapedType]
    #: For each dim whose name the model gives to several axes, that name.
    declared_names: dict[str, str]

    def unified_by_name(self) -> InputTypes:
        """With one dim for each name of the model."""
        return self.with_sizes(self._merges(_symbols(self.types)))._replace(declared_names={})

    def with_sizes(self, sizes: Mapping[str, Size]) -> InputTypes:
        return self._replace(types={name: with_sizes(x, sizes) for name, x in self.types.items()})

    def with_fixed_ones(self) -> InputTypes:
        """With the number 1 for each dim that has this value in the current case."""
        symbols = dims.symbols(*(size for type in self.types.values() for size in type.shape))
        ask = partial(current_case().ask, is_one, usual=False)
        return self.with_sizes({name: 1 for name, x in symbols.items() if ask(dims.from_atom(x))})

    def required_equalities(self, entry: Graph) -> dict[str, Size]:
        """For each dim that the ops need to equal others, the size to put in its place."""
        types, replaced = self.types, dict[str, Size]()

        def replace(step: dict[str, Size]) -> None:
            nonlocal types, replaced
            fewer = {key: with_sizes(type, step) for key, type in types.items()}
            with suppress(ShapeError):  # Raised if the shapes no longer tell every dim.
                Parameters(list(fewer.values()), list(fewer))
                replaced = {old: dims.substitute(x, step) for old, x in replaced.items()} | step
                types = fewer

        equalities = [(x.left, x.right) for x in place_size_checks(entry)[1] if x.relation == "=="]
        for sides in equalities:
            if step := self._solution(*(dims.substitute(size, replaced) for size in sides)):
                replace(step)
        for sizes in (*_equal_to_one_number(equalities), *_indexed_by_position(entry)):
            merges = self._merges(dims.symbols(*(dims.substitute(x, replaced) for x in sizes)))
            if step := {name: x for name, x in merges.items() if _are_equal(Dim(name), x)}:
                replace(step)
        return replaced

    def _solution(self, left: Size, right: Size) -> dict[str, Size]:
        """The sizes to put for dims, so that both sides are the same."""
        difference = dims.subtract(left, right)
        merges = self._merges(dims.symbols(difference))
        if dims.substitute(difference, merges) == 0:
            return merges
        choices = {
            a.name: b
            for a, b in ((left, right), (right, left))
            if isinstance(a, Dim) and a.name and _can_replace(a, b)
        }
        least_preferred = self._by_preference(choices)[-1:]
        return {name: choices[name] for name in least_preferred}

    def _merges(self, names: Iterable[str]) -> dict[str, Size]:
        """Of these dims, maps those that have one name in the model to the preferred of them."""
        survivors: dict[str, str] = {}
        merges: dict[str, Size] = {}
        for name in self._by_preference(self.declared_names.keys() & names):
            survivor = survivors.setdefault(self.declared_names[name], name)
            if survivor != name:
                merges[name] = Dim(survivor)
        return merges

    def _by_preference(self, names: Collection[str]) -> list[str]:
        """The dims in the order of the inputs, but with the names that we made up last."""
        ordered = [name for name in _symbols(self.types) if name in names] if names else []
        return sorted(ordered, key=lambda name: name.rstrip("0123456789").endswith("_dim"))


def _are_equal(left: Size, right: Size) -> bool:
    return bool(current_case().ask(operator.eq, left, right, usual=True))


def _equal_to_one_number(equalities: Iterable[tuple[Size, Size]]) -> Iterable[list[Size]]:
    """For each fixed size, the dims that have to equal it, and so each other."""
    groups: dict[int, list[Size]] = {}
    for left, right in equalities:
        for dim, number in ((left, right), (right, left)):
            if isinstance(number, int) and isinstance(dim, Dim) and dim.name:
                groups.setdefault(number, []).append(dim)
    return groups.values()


def _indexed_by_position(graph: Graph) -> Iterator[Shape]:
    """For each lookup whose indices are not data: the size of its axis, and the indices' shape.

    Exporters read an attention mask by such a lookup. The mask is meant to be as long as the
    tokens, though no check of sizes says so.
    """
    from_data = set(graph.parameters)
    for node in graph.nodes:
        if not from_data.isdisjoint(node.inputs):
            from_data.update(node.outputs)
        if isinstance(node.op, ops.Indexed):
            for allowed in node.op.index_ranges(*(value.type for value in node.inputs)):
                if (indices := node.inputs[allowed.operand]) not in from_data:
                    yield allowed.extent, *indices.shape


def _symbols(types: Mapping[str, ShapedType]) -> Collection[str]:
    return dims.symbols(*(size for type in types.values() for size in type.shape))


def input_types(
    declared: Mapping[str, Any],
    shapes: Mapping[str, Sequence[SizeLike]],
    sizes: Mapping[str, SizeLike],
    ranks: Mapping[str, int],
) -> InputTypes:
    """The declared types, with the `shapes=` and the `dims=` that the user has given to `load`.

    An input that has no declared rank gets the one in `ranks`, or else is a scalar.
    """
    axes = (dim for type in declared.values() for dim in type.tensor_type.shape.dim)
    taken, seen = {text_of(dim.dim_param) for dim in axes}, set[str]()
    declared_names: dict[str, str] = {}

    def own_size(input_name: str, axis: int, written: int | str) -> int | str:
        """A dim keeps its name on the first axis that has it. Others are named by their input."""
        if isinstance(written, int) or written in sizes:
            return written
        own = free_name(f"{input_name}_dim{axis}", taken)
        if written.lower() in _PLACEHOLDER_NAMES:
            return own
        if written not in seen:
            seen.add(written)
            return written
        declared_names.update({written: written, own: written})
        return own

    types: dict[str, ShapedType] = {}
    for name, proto in declared.items():
        with naming_in_errors(f"the input {name!r}"):
            rank = ranks.get(name, 0)
            types[name] = _input_type(proto, shapes.get(name), rank, partial(own_size, name))
    for role, given, known in (("input", shapes, declared), ("dim", sizes, _symbols(types))):
        for name in given.keys() - set(known):
            raise InvalidArgumentError(f"the model has no {role} {name!r}, only {list(known)}")
    values = {name: as_size(size) for name, size in sizes.items()}
    fixed = {name: with_sizes(type, values) for name, type in types.items()}
    return InputTypes(fixed, declared_names)


def declared_size(dim: Any) -> int | str:
    """The size of an axis, or else its name, which may be empty."""
    is_fixed = dim.HasField("dim_value") and dim.dim_value >= 0
    return int(dim.dim_value) if is_fixed else text_of(dim.dim_param)


def _input_type(
    proto: Any,
    wanted: Sequence[SizeLike] | None,
    rank: int,
    own_size: Callable[[int, int | str], int | str],
) -> TensorType:
    if not proto.HasField("tensor_type"):
        raise UnsupportedError(f"it is a {proto.WhichOneof('value')}, and only tensors can be")
    dtype, has_rank = dtype_of(proto.tensor_type.elem_type), proto.tensor_type.HasField("shape")
    shape = list(map(declared_size, proto.tensor_type.shape.dim))
    if wanted is None:
        written = shape if has_rank else [""] * rank
        return TensorType(dtype, [own_size(axis, size) for axis, size in enumerate(written)])
    given = as_shape(wanted)
    clashes = any(isinstance(a, int) and a != b for a, b in zip(shape, given, strict=False))
    if has_rank and (clashes or len(given) != len(shape)):
        raise ShapeError(f"the model gives it the shape {shape}, which {list(given)} does not fit")
    return TensorType(dtype, given)


def _can_replace(dim: Dim, size: Size) -> bool:
    """Whether `dim` has no bounds to lose, and `size` only adds and multiplies other dims."""
    if isinstance(size, int) or (dim.min, dim.max) != (0, None):
        return False
    terms = dims.terms_of(size).items()
    is_sum = all(n > 0 and all(atom.kind == "symbol" for atom in term) for term, n in terms)
    return is_sum and dim.name not in dims.symbols(size)


def with_fewer_dims(entry: Graph, sizes: Mapping[str, Size]) -> Graph | None:
    """`entry` with `sizes` for some dims. This is far quicker than tracing the model again.

    Gives None if a new trace may give a better graph: it may share bodies that now look alike,
    decide a branch, or use a size that has become fixed.
    """
    if any(node.op.graphs for node in entry.nodes):
        return None
    try:
        copy = substituted(entry, {}, sizes)
    except ShapeError:
        return None
    if _count_fixed_sizes(copy) != _count_fixed_sizes(entry):
        return None
    return rewrite(copy, _drop_idle_node, folds=False, shares=False)


def _count_fixed_sizes(graph: Graph) -> int:
    shapes = (value.shape for node in graph.nodes for value in node.outputs)
    return sum(isinstance(size, int) for shape in shapes for size in shape)


def _drop_idle_node(rewriter: Rewriter, node: Node) -> Replacement:
    """Drops a view that only turned one of the dims into another, or a check that they agree."""
    if isinstance(node.op, ops.CheckSizes) and dims.always_equal(node.op.left, node.op.right):
        return ()
    if isinstance(node.op, ops.Broadcast | ops.Reshape) and node.inputs[0].type == node.output.type:
        return rewriter.term(node.inputs[0])
    return None
