"""A fusion group: the nodes of one kernel, and the rules for what may join them."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

from stagec.compiler.passes.accesses import (
    Domain,
    cost_of,
    division_depth,
    stride_of,
    variables_in,
    written_by,
)
from stagec.compiler.passes.patterns import behind, is_contraction, nodes_behind, widens
from stagec.ir import dims, ops
from stagec.ir.graph import Node, Value
from stagec.ir.indices import Index, flatten_index
from stagec.ir.op import View

# These bound a kernel's compile time, and the depth to which its generator recurses.
_MOST_NODES = 256
_MOST_DEPTH = 64
_MOST_EVALUATIONS = 4
_MOST_DIVISION_DEPTH = 2
#: The instructions for each element that a kernel may spend on computing values again.
_REPEAT_BUDGET = 12
#: A row this long is reduced by a kernel of its own if few rows would leave threads idle.
_LONG_ROW = 1 << 17
_FEW_ROWS = 8
#: A tensor of up to so many elements, or with a side of up to so many, is transposed without tiles.
_CACHED, _NEARBY = 1 << 13, 4


class _Access(NamedTuple):
    """How a kernel reaches a value at one index."""

    depth: int = 0
    #: Each element is read once, for just one element of the kernel's result.
    one_to_one: bool = True
    #: Elements are read more than once, as under a broadcast.
    repeated: bool = False
    #: The read is skipped at some indices, as under a concat.
    conditional: bool = False
    #: The reader is a matmul that would rather take the value from memory.
    in_place: bool = False
    #: The reader is attention, and the value is on the way to its keys or values.
    streamed: bool = False
    #: Each chain of pads and concats on the way. Each masks the read anew, so it has its own code.
    guards: frozenset[tuple[Node, ...]] = frozenset({()})

    def merge(self, other: _Access) -> _Access:
        return _Access(
            max(self.depth, other.depth),
            self.one_to_one and other.one_to_one,
            self.repeated or other.repeated,
            self.conditional or other.conditional,
            self.in_place or other.in_place,
            self.streamed and other.streamed,
            self.guards | other.guards,
        )


class Group:
    """The nodes that run as one kernel, at the position of the last one: the root."""

    def __init__(self, root: Node, position: int, is_recipe: bool) -> None:
        #: A recipe runs once, and a second copy of a weight would raise the peak of memory.
        self._is_recipe = is_recipe
        self.root, self.position = root, position
        self.members: list[Node] = []
        self.domain = Domain(written_by(root).shape)
        self.accesses: dict[Value, dict[Index, _Access]] = {}
        self._has_own_loops = root.op.is_sequential
        #: The variables that the reductions depend on, once there is one.
        self._row_variables: frozenset[str] | None = None
        self._repeated_cost = 0
        self._include(root, {self.domain.index: _Access()})
        if isinstance(root.op, ops.RoundGroups):
            self._row_variables = variables_in(self._rounded_row)

    def admits(self, node: Node) -> bool:
        """Whether `node`, which this group reads, can be computed inside it, and gains by that."""
        accesses = self.accesses[node.output]
        summary = _merged(accesses)
        if not node.inputs:
            return True
        if summary.depth >= _MOST_DEPTH or len(self.members) >= _MOST_NODES:
            return False
        if isinstance(node.op, ops.Reshape) and self._nests_divisions(node):
            return False
        if isinstance(node.op, ops.PartialReduce):
            return False
        if isinstance(node.op, ops.Permute) and summary.guards != {()} and self._transposes(node):
            return self._is_recipe
        if isinstance(node.op, View | ops.BufferLoad):
            return True
        if is_contraction(node.op):
            return self.could_be_epilogue_of(node.output)
        if isinstance(node.op, ops.Reduce):
            is_read_once = len(accesses) == 1 and not summary.conditional
            return is_read_once and self._fits_rows(node, *accesses)
        evaluations = sum(len(access.guards) for access in accesses.values())
        if node.op.is_sequential or evaluations > _MOST_EVALUATIONS:
            return False
        if isinstance(node.op, ops.Concat) and summary.conditional and not self._is_cut(summary):
            return False
        if summary.in_place:
            return isinstance(node.op, ops.Cast | ops.Pad | ops.DynamicSlice)
        if summary.streamed and _unpacks(node):
            return True
        return self._repeated_cost + self._extra_cost(node) <= _REPEAT_BUDGET

    def could_be_epilogue_of(self, value: Value) -> bool:
        """Whether the loops of a contraction that gives `value` could drive this kernel."""
        accesses = self.accesses[value]
        return self._is_plain and len(accesses) == 1 and _merged(accesses).one_to_one

    @property
    def only_casts(self) -> bool:
        return all(isinstance(node.op, ops.Cast) for node in self.members)

    def reads_in_place(self, value: Value) -> bool:
        return _merged(self.accesses[value]).in_place

    def add(self, node: Node) -> None:
        if node.inputs and not isinstance(node.op, ops.Reduce):
            self._repeated_cost += self._extra_cost(node)
        self._include(node, self.accesses[node.output])

    def in_order(self) -> list[Node]:
        """The members, each after its operands."""
        return nodes_behind(self.root, set(self.members).__contains__)

    def _extra_cost(self, node: Node) -> int:
        """What the kernel would spend, for each element, on computing `node` more than once."""
        accesses = self.accesses[node.output]
        if node.output.type.size == 1:
            return 0
        # What is the same for a whole row is computed once, outside the loop over the row.
        outer = variables_in(self.domain.index) - variables_in(self.domain.index[-1:])
        used = {variables_in(index) for index in accesses}
        if used == {self._row_variables} or (used == {outer} and not self._has_own_loops):
            return 0
        repeats = len(accesses) - 1 + _merged(accesses).repeated
        return cost_of(node) * repeats

    @property
    def _is_plain(self) -> bool:
        """Whether the kernel has only elementwise and layout ops so far."""
        return not self._has_own_loops and self._row_variables is None

    @property
    def _rounded_row(self) -> Index:
        """The row that a kernel which rounds activations works on."""
        (index,) = self.accesses[self.root.inputs[0]]
        return index[:-1]

    def _transposes(self, permute: Node) -> bool:
        """Whether a plain kernel would read across memory, which under a guard takes no tiles."""
        (source,), shape = permute.inputs, self.domain.shape
        last = max((axis for axis, size in enumerate(shape) if size != 1), default=None)
        if not self._is_plain or last is None or dims.bounds(source.type.size)[1] <= _CACHED:
            return False
        indices = (
            self.domain.operand_indices(permute, x)[0] for x in self.accesses[permute.output]
        )
        offsets = (dims.expand_remainders(flatten_index(x, source.shape)) for x in indices)
        sizes = [shape[last], *(stride_of(offset, self.domain.index[last]) for offset in offsets)]
        return all(size is not None and dims.bounds(size)[1] > _NEARBY for size in sizes)

    def _is_cut(self, access: _Access) -> bool:
        """Whether one concat alone guards `access`, in loops that are cut into its parts."""
        kinds = {tuple(type(node.op) for node in chain) for chain in access.guards}
        return self._is_plain and kinds == {(ops.Concat,)}

    def _nests_divisions(self, reshape: Node) -> bool:
        """Whether it nests divisions so deep that the size of index expressions would explode."""
        return any(
            division_depth(*self.domain.operand_indices(reshape, index)[0]) > _MOST_DIVISION_DEPTH
            for index in self.accesses[reshape.output]
        )

    def _fits_rows(self, reduction: Node, index: Index) -> bool:
        """Whether the kernel's loops can be ordered so that it reduces each row just once."""
        if isinstance(self.root.op, ops.RoundGroups):  # It goes row by row, as a norm does.
            assert isinstance(reduction.op, ops.Reduce)
            shape = self.root.inputs[0].shape
            is_along_rows = reduction.op.axes == (len(shape) - 1,)
            is_whole = reduction.inputs[0].shape == shape
            return is_along_rows and is_whole and index == (*self._rounded_row, 0)
        variables, everything = variables_in(index), variables_in(self.domain.index)
        if self._has_own_loops or not self.domain.covers(index, reduction.output.shape):
            return False
        if not variables <= everything or self._row_variables not in (None, variables):
            return False
        rows, elements = reduction.output.type.size, dims.product(self.domain.shape)
        is_long = dims.bounds(rows)[1] < _FEW_ROWS and dims.bounds(elements)[0] > _LONG_ROW
        return variables == everything or not is_long

    def _include(self, node: Node, accesses: dict[Index, _Access]) -> None:
        self.members.append(node)
        self._has_own_loops |= is_contraction(node.op) or node.op.is_sequential
        if isinstance(node.op, ops.Reduce):
            self._row_variables = variables_in(next(iter(accesses)))
        for index, access in accesses.items():
            indices = self.domain.operand_indices(node, index)
            for position, (value, at) in enumerate(zip(node.inputs, indices, strict=True)):
                known = self.accesses.setdefault(value, {})
                passed = _through(node, position, access)
                known[at] = known[at].merge(passed) if at in known else passed


def _unpacks(node: Node) -> bool:
    """Whether `node` picks, widens or scales a cache, which is never worth a copy of that."""
    if node.op == ops.Elementwise("multiply"):
        sources = (behind(value, View, ops.Gather).node for value in node.inputs)
        return any(source is not None and widens(source) for source in sources)
    return widens(node) or isinstance(node.op, ops.Gather | ops.DynamicSlice)


def _merged(accesses: dict[Index, _Access]) -> _Access:
    return reduce(_Access.merge, accesses.values())


def _through(node: Node, position: int, access: _Access) -> _Access:
    """The access to an operand of `node` that `access` to its output leads to."""
    op, access = node.op, access._replace(depth=access.depth + 1)
    indirect = access._replace(one_to_one=False)
    match op:
        case View() if op.is_rearrangement:
            return access
        case ops.Pointwise() | ops.Cast() if node.inputs[position].shape == node.output.shape:
            return access
        case ops.BufferStore() if position == 1:
            return access
        case ops.Pointwise() | ops.Broadcast() | ops.Windows():
            grows = node.inputs[position].type.size != node.output.type.size
            return indirect._replace(repeated=True) if grows else indirect
        case ops.Pad() | ops.Concat():
            guards = frozenset((*chain, node) for chain in access.guards)
            return indirect._replace(conditional=True, guards=guards)
        case ops.Gather() | ops.DynamicSlice():
            return indirect._replace(conditional=True)
        case ops.Reduce():
            return _Access(access.depth, one_to_one=False)
        case ops.MatMul() | ops.Packed():
            return _Access(access.depth, one_to_one=False, repeated=True, in_place=position == 0)
        case ops.StreamedAttention():
            streamed = position in (1, 2)
            return _Access(access.depth, one_to_one=False, repeated=True, streamed=streamed)
    return indirect
