"""Which elements of its operands an op reads for one element of its output.

Fusion decides by these indices, and the kernel generators choose their loops by them.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from stagec.ir import dims, ops
from stagec.ir.dims import Shape, Size
from stagec.ir.graph import Node, Value
from stagec.ir.indices import Index, broadcast_index, flatten_index, replace_axis
from stagec.ir.op import View


class Variables:
    """Makes loop variables. Their names cannot be those of a user's dims."""

    def __init__(self, letter: str) -> None:
        self._names = (f"\0{letter}{number}" for number in itertools.count())

    def below(self, extent: Size) -> Size:
        """A new variable from 0 to `extent - 1`; plain 0 where that is its only value."""
        highest = max(dims.bounds(extent)[1] - 1, 0)
        return dims.from_atom(dims.Atom("symbol", (), (0, highest), next(self._names), extent))

    def over(self, shape: Shape) -> Index:
        return tuple(map(self.below, shape))


def variables_in(index: Index) -> frozenset[str]:
    """The names of the loop variables that `index` depends on."""
    return frozenset(name for name in dims.symbols(*index) if name.startswith("\0"))


def division_depth(*sizes: Size) -> int:
    """How deeply `sizes` nest quotients and remainders of loop variables."""
    atoms = {atom for size in sizes for monomial in dims.terms_of(size) for atom in monomial}
    nested = [1 + division_depth(*atom.operands) for atom in atoms if variables_in(atom.operands)]
    return max(nested, default=0)


def cost_of(node: Node) -> int:
    """Roughly, the vector instructions that `node` takes for one vector of its output."""
    if isinstance(node.op, ops.Pointwise):
        return node.op.cost
    return 0 if isinstance(node.op, View | ops.BufferLoad | ops.Constant) else 1


class Domain:
    """The loop variables of one kernel, which run over the shape that it writes."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.variables = Variables("d")
        self.index = self.variables.over(shape)
        self._unknowns: dict[tuple[object, Size], Size] = {}

    def operand_indices(self, node: Node, index: Index) -> list[Index]:
        """The element of each operand that `node` reads for its element `index`."""
        op, shapes = node.op, [value.shape for value in node.inputs]
        match op:
            case View():
                return [op.source_index(index, shapes[0])]
            case ops.Pointwise() | ops.Cast() | ops.BufferLoad():
                return [broadcast_index(index, shape) for shape in shapes]
            case ops.Pad(before):
                return [tuple(map(dims.subtract, index, before)), ()]
            case ops.Concat(axis):
                return [
                    replace_axis(index, axis, index[axis] - start) for start in part_starts(node)
                ]
            case ops.Gather(axis):
                picked = picked_index(axis, index, shapes[0], len(shapes) - 1)
                extents = shapes[0][axis : axis + len(shapes) - 1]
                chosen = [self._unknown((node, picked, i), n) for i, n in enumerate(extents)]
                source = (*index[:axis], *chosen, *index[axis + len(picked) :])
                return [source, *(broadcast_index(picked, shape) for shape in shapes[1:])]
            case ops.DynamicSlice(axes):
                starts = [broadcast_index(index, shape) for shape in shapes[1:]]
                for axis, at in zip(axes, starts, strict=True):
                    start = self._unknown((node, axis, at), shapes[0][axis])
                    index = replace_axis(index, axis, index[axis] + start)
                return [index, *starts]
            case ops.Reduce(_, axes):
                for axis in axes:
                    index = replace_axis(index, axis, self._reducing(index, axis, shapes[0][axis]))
                return [index]
            case ops.BufferStore():
                return [(), index, *(broadcast_index(index, shape) for shape in shapes[2:])]
        return [self.variables.over(shape) for shape in shapes]

    def covers(self, index: Index, shape: Shape) -> bool:
        """Whether each entry of `index` runs over its whole axis, and never reads an empty one."""
        for entry, size in zip(index, shape, strict=True):
            atom = dims.lone_atom(entry)
            is_variable = atom is not None and atom.kind == "symbol" and atom.limit == size
            # An axis of at most one element has no variable. Only the domain's own loops skip it.
            is_unit = entry == 0 and dims.bounds(size)[1] <= 1 and size in (1, *self.shape)
            if not is_variable and not is_unit:
                return False
        return True

    def _unknown(self, identity: object, extent: Size) -> Size:
        """The variable for an index that only the run knows. Equal identities get the same one."""
        if (identity, extent) not in self._unknowns:
            self._unknowns[identity, extent] = self.variables.below(extent)
        return self._unknowns[identity, extent]

    def _reducing(self, index: Index, axis: int, extent: Size) -> Size:
        """The variable of a reduced axis: one of the domain's where it fits, as in softmax."""
        for variable, size in zip(self.index, self.shape, strict=True):
            if size == extent and variable not in index:
                return variable
        return self._unknown(axis, extent)


def behind_views(value: Value, index: Index) -> tuple[Value, Index]:
    """The value that `value` is a view of, and the element of that which is `value[index]`."""
    while isinstance(value.op, View | ops.BufferLoad):
        (source,) = value.operands
        if isinstance(value.op, View):
            index = value.op.source_index(index, source.shape)
        value = source
    return value, index


def part_starts(concat: Node) -> Iterator[Size]:
    """Where each operand of a concat begins along the joined axis."""
    assert isinstance(concat.op, ops.Concat)
    sizes = [value.shape[concat.op.axis] for value in concat.inputs[:-1]]
    return itertools.accumulate(sizes, dims.add, initial=0)


def picked_index(axis: int, index: Index, source: Shape, index_count: int) -> Index:
    """The entries of a gather's output index that select among its index tensors."""
    return index[axis : axis + len(index) - len(source) + index_count]


def written_by(root: Node) -> Value:
    """What a kernel with this last node writes: its result, or the value that goes to a buffer."""
    return root.inputs[1] if isinstance(root.op, ops.BufferWrite) else root.output


def writes_nothing(root: Node) -> bool:
    """Whether a kernel with this last node is certain to write no element."""
    return all(0 in value.shape for value in root.outputs or root.inputs[1:2])


def alias_offset(node: Node) -> Size | None:
    """The element at which the output starts, if it is one run of the operand's memory."""
    if isinstance(node.op, ops.Reshape | ops.BufferLoad | ops.Stored):
        return 0
    if not isinstance(node.op, ops.Slice | ops.Permute):
        return None
    shape, source = node.output.shape, node.inputs[0].shape
    index = Variables("a").over(shape)
    position = flatten_index(node.op.source_index(index, source), source)
    start = flatten_index(node.op.source_index((0,) * len(shape), source), source)
    return start if position - flatten_index(index, shape) == start else None


def stride_of(size: Size, variable: Size) -> Size | None:
    """How much `size` grows with each step of `variable`; None if it does not grow evenly."""
    atom = dims.lone_atom(variable)
    if atom is None:
        return 0
    stride = {}
    for monomial, factor in dims.terms_of(size).items():
        others = tuple(other for other in monomial if other != atom)
        is_power = len(monomial) - len(others) > 1
        if is_power or atom.name in dims.symbols(*map(dims.from_atom, others)):
            return None
        if others != monomial:
            stride[others] = factor
    return dims.from_terms(stride)
