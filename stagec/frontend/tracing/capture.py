"""The state of a trace: one `Capture` for the program, and a `Scope` for each of its graphs.

Tensors are built on this module, so it knows them only as objects.
"""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar, NamedTuple

import numpy as np

from stagec.errors import CaptureError, Location, ShapeError, user_location
from stagec.ir import dims
from stagec.ir.caching import computed_once
from stagec.ir.dims import Dim, Shape, Size
from stagec.ir.dtypes import Array
from stagec.ir.graph import Graph, Value
from stagec.ir.limits import check_nesting
from stagec.ir.ops import SNAPSHOT_PREFIX, Constant, DimValue, Weight
from stagec.ir.scopes import closed, free_numbers
from stagec.ir.types import BufferType, DeviceRef, TensorType
from stagec.runtime.arrays.host import dense
from stagec.runtime.arrays.memory import allocating
from stagec.runtime.arrays.placement import Memory, on_host

#: An array of more bytes than this becomes an unnamed weight rather than a constant in the code.
LARGEST_CONSTANT = 1024


class Capture:
    """What all the graphs of one staged program have in common."""

    def __init__(
        self, name: str, sizes: Mapping[str, Size], device: DeviceRef, allow_subgraphs: bool
    ) -> None:
        #: The dim that each name stands for, with the bounds that the specs give it.
        self.sizes = sizes
        self.device = device
        self.allow_subgraphs = allow_subgraphs
        self.root = Scope(name, self, None, sizes.keys())
        #: The scope that each late size was made in. No two have the same name while tracing.
        self.late_sizes: dict[str, Scope] = {}
        self.numbers = free_numbers(sizes.values())
        self.unnamed_weights: dict[str, Array] = {}
        #: The full names of the weights that the layers were made without.
        self.omitted_weights: set[str] = set()
        #: The traced bodies that later sites may reuse, by key.
        self.bodies: dict[Hashable, Any] = {}
        #: What each shared function read at its latest site, which may spare the next one a walk.
        self.site_states: dict[Hashable, Any] = {}
        #: The calls of functions of F that later ones may replay, by their arguments.
        self.recordings: dict[Hashable, Any] = {}
        #: The parameters that stand for Python numbers, which `jit` can also pass as they are.
        self.number_parameters: set[Value] = set()
        #: The tensors that a loop has refused to write, since they are no buffers.
        self.refused_writes: set[Any] = set()
        #: The NumPy arrays on the left of a `+=` with a traced tensor, and those lines.
        self.unwritten_arrays: list[tuple[Array, Location | None]] = []
        #: For each value of a view that an inner scope has captured: that view, as it was then.
        self.captured_views: dict[Value, Any] = {}
        #: Keeps the snapshots alive, so that `Snapshot.of` finds them again.
        self._snapshots: dict[int, Snapshot] = {}
        self._weight_values: dict[int, Value] = {}
        self._graphs: dict[tuple[str, str], Graph] = {}
        self._names = {name}
        self._suffixes: Counter[str] = Counter()

    def resolve(self, size: Size) -> Size:
        """`size` over this capture's dims."""
        symbols = dims.symbols(size)
        for name in symbols.keys() - self.sizes.keys():
            scope = current_scope()
            if scope is None or not scope.knows([name]):
                raise unknown_dim(name)
            del symbols[name]
        if all(dims.lone_atom(self.sizes[name]) == atom for name, atom in symbols.items()):
            return size
        return dims.substitute(size, self.sizes)

    def snapshot(self, memory: Memory) -> Array:
        """A read-only copy of what `memory` holds now. Unchanged memory is copied only once."""
        snapshot = Snapshot.of(memory)
        self._snapshots[id(snapshot)] = snapshot
        return snapshot.array

    def unnamed_weight(self, frozen: Array) -> Value:
        """The entry graph's value for an array that never changes."""
        if id(frozen) not in self._weight_values:
            name = f"{SNAPSHOT_PREFIX}{len(self.unnamed_weights)}"
            weight = Weight(name, TensorType(frozen.dtype, frozen.shape), False)
            self.unnamed_weights[name] = frozen
            node = self.root.graph.add(weight, (), user_location())
            self._weight_values[id(frozen)] = node.output
        return self._weight_values[id(frozen)]

    def intern(self, graph: Graph) -> Graph:
        """An earlier graph with the same name and trace, or else `graph` under an unused name."""
        name = graph.name
        known = self._graphs.setdefault((name, graph.digest), graph)
        if known is graph:
            while graph.name in self._names:
                self._suffixes[name] += 1
                graph.name = f"{name}_{self._suffixes[name]}"
            self._names.add(graph.name)
        return known

    def close(
        self, graphs: Sequence[Graph], carried: Sequence[Dim] = ()
    ) -> tuple[list[Graph], list[Dim]]:
        """The finished graphs of one op, `closed` and interned, and the sizes that it must pass."""
        graphs, outer = closed(graphs, carried) if self.has_late_sizes else (graphs, [])
        return list(map(self.intern, graphs)), outer

    @property
    def has_late_sizes(self) -> bool:
        return bool(self.late_sizes) or any(map(dims.is_late_name, self.sizes))


def unknown_dim(name: str) -> ShapeError | CaptureError:
    """The error for a dim that cannot get a value."""
    if dims.is_late_name(name):
        return CaptureError(
            f"the size {name!r} depends on data, and was used outside the function, branch or loop "
            "that made it; return a tensor from there, and take the size from its shape"
        )
    return ShapeError(
        f"no argument's shape gives a value to the dim {name!r}; "
        "stage an argument with an axis of that size, or use a fixed size"
    )


class OpenSite(NamedTuple):
    """A call of `as_subgraph(function, prefix=prefix)` that is being traced."""

    function: object
    prefix: str


class Write(NamedTuple):
    """The latest write of a scope to a tensor that is no buffer."""

    #: For a tensor of an enclosing scope: its value, scope and count of writes until then.
    before: tuple[Value | None, Scope, int] | None
    #: Whether any of the scope's writes to it was `x[key] = value`, rather than `x += y`.
    by_subscript: bool
    location: Location | None


class Scope:
    """A graph that is being traced. A value of an enclosing scope enters it as a parameter."""

    def __init__(
        self,
        name: str,
        capture: Capture,
        parent: Scope | None,
        dim_names: Set[str],
        sites: tuple[OpenSite, ...] = (),
        is_conditional: bool = False,
    ) -> None:
        self.graph = Graph(name)
        self.capture, self.parent = capture, parent
        self.depth: int = 0 if parent is None else parent.depth + 1
        check_nesting(self.depth)
        #: The dims that the graph's own arguments carry.
        self.dim_names = dim_names
        #: The sites of shared bodies that enclose the graph, outermost first.
        self.sites = sites
        #: Whether the graph lies in a branch or a loop, so that the call decides if it runs.
        self.is_conditional = is_conditional
        #: For each parameter, the parent's value that is passed to it.
        self.operands: dict[Value, Value] = {}
        #: For each value of an enclosing scope that was used here: that scope, and the parameter.
        self.captured: dict[Value, tuple[Scope, Value]] = {}
        self._parameters: dict[Value, Value] = {}
        #: The innermost loop that the graph lies in.
        self.loop: Scope | None = parent and parent.loop
        #: The tensors that were written here, other than buffers.
        self.writes: dict[Any, Write] = {}
        #: The sizes that were read from data here, by what they were read from.
        self.read_sizes: dict[Hashable, Size] = {}
        #: Why the values of this scope cannot be read, if `invalid` has made it.
        self.why_invalid: str | None = None
        #: The concrete tensors that were made here, by `id`.
        self._concrete: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._nodes_seen = self._stores_seen = 0

    @property
    def prefix(self) -> str:
        """The prefixes of the enclosing sites, joined."""
        return "".join([site.prefix for site in self.sites])

    def conditional(self, name: str, is_loop: bool = False) -> Scope:
        """A new scope for a branch or a loop in this one."""
        scope = Scope(name, self.capture, self, self.dim_names, self.sites, is_conditional=True)
        scope.loop = scope if is_loop else self.loop
        return scope

    def invalid(self, reason: str) -> Scope:
        """A scope for tensors that have missed a write. Using one of them raises with `reason`."""
        scope = Scope(self.graph.name, self.capture, None, self.dim_names)
        scope.why_invalid = reason
        return scope

    def new_size(self, low: float = 0, high: float = math.inf) -> Dim:
        """A late size for a node of this graph to make."""
        size = dims.late_dim(next(self.capture.numbers), low, high)
        self.adopt([size])
        return size

    def adopt(self, sizes: Iterable[Dim]) -> None:
        """Notes that nodes of this graph make these late sizes."""
        self.capture.late_sizes.update((str(size.name), self) for size in sizes)

    def knows(self, names: Iterable[str]) -> bool:
        """Whether this graph can name all of these sizes."""
        owners = self.capture.late_sizes
        return all(
            name in self.capture.sizes or (name in owners and self.is_within(owners[name]))
            for name in names
        )

    def note_concrete(self, tensor: object) -> None:
        """Notes a concrete tensor that is made while this graph is traced."""
        self._concrete[id(tensor)] = tensor

    def maker_of(self, tensor: object) -> Scope | None:
        """The scope that made a concrete tensor: this one, an enclosing one, or none of them."""
        if id(tensor) in self._concrete:
            return self
        return self.parent and self.parent.maker_of(tensor)

    def count_stores(self) -> int:
        """How many nodes have written a buffer so far, here and in the enclosing scopes."""
        nodes = self.graph.nodes
        self._stores_seen += sum(bool(n.op.written_operands) for n in nodes[self._nodes_seen :])
        self._nodes_seen = len(nodes)
        return self._stores_seen + (self.parent.count_stores() if self.parent else 0)

    def add_argument(self, operand: Value, shape: Shape | None = None) -> Value:
        """The parameter for an argument. A buffer has only one, however often it is passed.

        `shape` is that of a tensor in any turn of a loop.
        """
        if isinstance(operand.type, BufferType):
            return self.parameter_for(operand)
        type = operand.type if shape in (None, operand.shape) else TensorType(operand.dtype, shape)
        parameter = self.graph.add_parameter(type)
        self.operands[parameter] = operand
        return parameter

    def parameter_for(self, operand: Value) -> Value:
        """The parameter through which a value of the parent enters."""
        if operand not in self._parameters:
            parameter = self._parameters[operand] = self.graph.add_parameter(operand.type)
            self.operands[parameter] = operand
        return self._parameters[operand]

    def is_within(self, other: Scope) -> bool:
        """Whether `other` is this scope or encloses it."""
        return other is self or (self.parent is not None and self.parent.is_within(other))

    def lift(self, value: Value, owner: Scope) -> Value:
        """This graph's value for a value of `owner`."""
        if owner is self:
            return value
        if self.parent is None:
            raise escaped(value, owner)
        if value not in self.captured:
            self.captured[value] = owner, self.parameter_for(self.parent.lift(value, owner))
        return self.captured[value][1]

    def lift_array(self, frozen: Array) -> Value:
        """This graph's value for an array that never changes."""
        if frozen.nbytes <= LARGEST_CONSTANT:
            return self.graph.add(Constant.of(frozen), (), user_location()).output
        return self.lift(self.capture.unnamed_weight(frozen), self.capture.root)

    def lift_size(self, size: Size) -> Value:
        """`size` as a scalar, made here if it is late, else by the nearest graph with its dims."""
        size = self.capture.resolve(size)
        owner, names = self, () if dims.is_late(size) else dims.symbols(size)
        while owner.parent is not None and not owner.dim_names >= set(names):
            owner = owner.parent
        return self.lift(owner.graph.add(DimValue(size), (), user_location()).output, owner)


class Snapshot:
    """The elements that an array held when this was made.

    A program uses them in the array's place, and a guard compares the array with them.
    """

    #: The latest snapshot of each place in memory, which is reused while that is unchanged.
    _latest: ClassVar = weakref.WeakValueDictionary[Hashable, "Snapshot"]()

    def __init__(self, array: Array) -> None:
        self.layout = array.dtype, array.shape
        with allocating(array.nbytes, "a copy of a captured array"):
            self.data = array.tobytes()

    @classmethod
    def of(cls, memory: Memory) -> Snapshot:
        array = on_host(memory)
        address = memory.ctypes.data if isinstance(memory, np.ndarray) else memory.address
        place = address, memory.shape, memory.strides, memory.dtype
        snapshot = cls._latest.get(place)
        if snapshot is None or not snapshot.matches(array):
            snapshot = cls._latest[place] = cls(array)
        return snapshot

    @computed_once
    def array(self) -> Array:
        """The elements as a read-only array that kernels can use."""
        dtype, shape = self.layout
        array = dense(np.frombuffer(self.data, dtype).reshape(shape))
        array.flags.writeable = False
        return array

    def matches(self, array: Array) -> bool:
        """Whether `array` has the same bits."""
        if (array.dtype, array.shape) != self.layout:
            return False
        if array.nbytes < 4096 or not array.flags.c_contiguous:
            return array.tobytes() == self.data
        return self.data.startswith(array.reshape(-1).view(np.uint8).data)  # It copies nothing.

    def __eq__(self, other: object) -> bool:
        return type(other) is Snapshot and (self.layout, self.data) == (other.layout, other.data)

    def __hash__(self) -> int:
        return hash((self.layout, self.data[:256]))


def escaped(value: Value, owner: Scope) -> CaptureError:
    """The error for a traced value that is used where its graph is not being traced."""
    if owner.why_invalid is not None:
        return CaptureError(f"this tensor has missed a write: {owner.why_invalid}")
    origin = f", made at {value.node.location}," if value.node and value.node.location else ""
    return CaptureError(
        f"a traced {value.type}{origin} was used outside the capture of {owner.graph.name!r} that "
        "it belongs to; return it from that function instead of keeping it, or pass it as an "
        "argument"
    )


_current: ContextVar[Scope | None] = ContextVar("stagec.scope", default=None)

#: The scope that this thread is tracing, if any.
current_scope = _current.get


@contextmanager
def tracing(scope: Scope | None) -> Iterator[None]:
    """Records this thread's ops in `scope`. With None, they make concrete tensors."""
    outer = _current.get()
    try:
        _current.set(scope)  # An interrupt may come right after this.
        yield
    finally:
        _current.set(outer)
