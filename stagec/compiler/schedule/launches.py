"""What the runtime is told about a program's launches and checks, on either target.

Host code refers to each by a number. A launch is described by its arithmetic and memory traffic,
which profiles show. One that is the host reference of an extension op is a call back into Python.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from functools import cache

from msgspec import structs

from stagec.compiler.passes.accesses import written_by
from stagec.compiler.passes.patterns import behind, is_contraction
from stagec.ir import dims, ops
from stagec.ir.dims import Dim, Size
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import View
from stagec.ir.ops.int4 import NIBBLES
from stagec.runtime.program import (
    FILLED_KEYS,
    Fallible,
    FilledKeys,
    HostCall,
    IndexCheck,
    Launch,
    SizeCheck,
)


class LinkageTables:
    """Collects `Linkage.checks` and `Linkage.launches`. Each `add` gives the entry's number."""

    def __init__(self, checks: Iterable[Fallible] = (), launches: Iterable[Launch] = ()) -> None:
        self.checks, self.launches = list(checks), list(launches)
        self.work_of = cache(_describe_work)

    def add_launch(self, caller: Graph, site: Node, kernel: Graph) -> int:
        name, work = site.origin or kernel.name, self.work_of(kernel)
        launch = structs.replace(work, kernel=name, body=caller.name, location=site.location)
        self.launches.append(launch)
        return len(self.launches) - 1

    def add_check(self, check: Fallible) -> int:
        self.checks.append(check)
        return len(self.checks) - 1

    def add_size_check(self, node: Node, op: ops.CheckSizes) -> int:
        return self.add_check(SizeCheck(op.check, node.location))

    def axis_checks(self, site: Node) -> Callable[[Size], int]:
        """Numbers the checks that the kernel at `site` makes itself, one for each size of axis."""
        return cache(lambda size: self.add_check(IndexCheck(size, 1, True, True, site.location)))

    def add_index_check(self, node: Node, op: ops.CheckIndices) -> int:
        is_signed = node.inputs[0].dtype.is_signed
        check = IndexCheck(op.extent, op.span, op.is_length, is_signed, node.location)
        return self.add_check(check)


def host_call_of(site: Node) -> HostCall | None:
    """The call that a node makes in place of a launch, if its kernel is a host reference."""
    root = site.op.body.nodes[-1] if isinstance(site.op, ops.Kernel) else None
    if root is None or not (isinstance(root.op, ops.Extension) and root.op.runs_on_host):
        return None
    operands, results = (tuple(x.type for x in values) for values in (root.inputs, root.outputs))
    return HostCall(root.op.family, root.op.payload, operands, results, site.location)


def host_operands(site: Node) -> tuple[Value, ...]:
    """The operands and results of a host call. The site lists a repeated operand only once."""
    (kernel,) = site.op.graphs
    given = dict(zip(kernel.parameters, site.inputs, strict=True))
    return (*(given[value] for value in kernel.nodes[-1].inputs), *site.outputs)


def is_extension(kernel: Graph) -> bool:
    """Whether an extension op is the whole kernel."""
    return bool(kernel.nodes) and isinstance(kernel.nodes[-1].op, ops.Extension)


def kernel_identity(site: Node, kernel: Graph) -> Hashable:
    """Equal for the sites that can share code. Extension ops cannot, as errors name their line."""
    return (kernel, site.location) if is_extension(kernel) else kernel


def _describe_work(kernel: Graph) -> Launch:
    """What a profile says about a launch of `kernel`, from wherever it comes."""
    flops = sum(map(_flops, kernel.nodes))
    return Launch(kernel.name, "", None, flops, _bytes(kernel), _filled(kernel))


def _keys(attention: Node) -> Size:
    """The keys that a row reads. The run decides that if there is a `kv_length`."""
    assert isinstance(attention.op, ops.StreamedAttention)
    return Dim(FILLED_KEYS) if attention.op.has_length else attention.inputs[1].shape[-1]


def _flops(node: Node) -> Size:
    """Counts ops as the user wrote them: `exp` is one, and Winograd's savings are ignored."""
    match node.op:
        case ops.WinogradConv() | ops.IntegerWinogradConv():
            return 2 * 9 * node.inputs[0].shape[-1] * node.output.type.size
        case ops.DepthwiseConv():
            return 2 * dims.product(node.inputs[1].shape[:-1]) * node.output.type.size
        case ops.PhasedConv():
            return 2 * dims.product(node.inputs[0].shape[:-1]) * _unpadded(node)
        case ops.GroupedMatMul(_, group_size) as op:
            groups = node.inputs[0].shape[-1] // op.rounding.group_words
            return 2 * groups * group_size * node.output.type.size
        case ops.BlockMatMul() as op:
            return 2 * op.depth(node.inputs[0].shape[-1]) * node.output.type.size
        case ops.BlockLookup():
            return node.output.type.size
        case ops.MatMul() | ops.Packed():
            return 2 * node.inputs[0].shape[-1] * node.output.type.size
        case ops.FusedRecurrence():
            return 2 * node.output.shape[-1] * node.inputs[0].type.size
        case ops.StreamedAttention():
            depth = node.inputs[0].shape[-1] + node.output.shape[-1]
            return dims.product([2, depth, _keys(node), *node.output.shape[:-1]])
        case ops.Pointwise() | ops.Scan() | ops.ScanBlocks():
            return node.output.type.size
        case ops.Reduce():
            return node.inputs[0].type.size
        case ops.Moments():
            return 3 * node.inputs[0].type.size
    return 0


def _bytes(kernel: Graph) -> Size:
    """The bytes that a kernel must touch: each element once, and of a table only those picked."""
    root = kernel.nodes[-1]
    if isinstance(root.op, ops.Extension):
        return sum(x.type.nbytes for x in (*kernel.parameters, *kernel.results))
    written = written_by(root)
    needed: dict[Value, Size] = {written: written.type.size}
    for node in reversed(kernel.nodes):
        for position, value in enumerate(node.inputs):
            count = value.type.size
            if isinstance(node.op, ops.StreamedAttention) and position in (1, 2):
                head_size = value.shape[-2 if position == 1 else -1]  # The keys are transposed.
                count = dims.product([_keys(node), *value.shape[:-2], head_size])
            elif isinstance(node.op, ops.Packed) and position == 1:
                count = _unpadded(node)
            elif isinstance(node.op, ops.BufferWrite) and position == 0:
                count = 0
            elif not (is_contraction(node.op) or isinstance(node.op, ops.Reduce)) and node.outputs:
                selects = isinstance(node.op, View | ops.Indexed | ops.BufferLoad | ops.Cast)
                count = _roughly(dims.minimum, count, needed[node.output]) if selects else count
            needed[value] = _roughly(dims.maximum, needed.get(value, 0), count)
    return written.type.nbytes + sum(needed[x] * x.dtype.itemsize for x in kernel.parameters)


def _unpadded(product: Node) -> Size:
    """The elements of a packed weight, less the columns that only fill up its last panel."""
    *batch, _, depth, _ = product.inputs[1].shape
    if isinstance(product.op, ops.PhasedConv):
        return dims.product([*batch, depth, product.op.joined, product.op.filters])
    if isinstance(product.op, ops.BlockMatMul | ops.BlockLookup):
        is_lookup = isinstance(product.op, ops.BlockLookup)
        columns = product.inputs[0].type.size if is_lookup else product.op.columns
        return dims.product([*batch, depth, columns]) // 2
    if isinstance(product.op, ops.GroupedMatMul):
        panels = product.inputs[1].type
        _, width = product.op.panel_shape(panels)
        return dims.product([*batch, depth, panels.shape[-1] * product.op.columns // width])
    if isinstance(product.op, ops.DotMatMul):
        depth *= product.op.dot.terms
    if isinstance(product.op, ops.IntegerWinogradConv):
        depth = product.inputs[0].shape[3]
    columns_each = NIBBLES if isinstance(product.op, ops.Int4MatMul) else 1
    return dims.product([*batch, depth, dims.ceil_divide(product.output.shape[-1], columns_each)])


def _roughly(choose: Callable[[Size, Size], Size], first: Size, second: Size) -> Size:
    """`choose(first, second)`, or just `second` where a long chain would nest it ever deeper.

    Comparing sizes that have several maxima in them takes long, too.
    """
    atoms = [atom for size in (first, second) for atom in dims.atoms_of(size)]
    is_deep = any(atom.depth > 4 for atom in atoms) or sum(x.kind == "clip" for x in atoms) > 2
    return second if is_deep else choose(first, second)


def _filled(kernel: Graph) -> FilledKeys | None:
    """Where a profile finds how many keys an attention with a `kv_length` reads."""
    for node in kernel.nodes:
        if not (isinstance(node.op, ops.StreamedAttention) and node.op.has_length):
            continue
        lengths = behind(node.inputs[3], View)
        if lengths in kernel.parameters:
            return FilledKeys(kernel.parameters.index(lengths), lengths.dtype, lengths.type.size)
        if isinstance(lengths.op, ops.Constant):
            return FilledKeys(None, lengths.dtype, int(lengths.op.evaluate().max()))
        return FilledKeys(None, lengths.dtype, node.inputs[1].shape[-1])
    return None
