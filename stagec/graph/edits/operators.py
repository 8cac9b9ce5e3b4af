"""Builds one operator from an op code, values and settings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from stagec import functional
from stagec.errors import InvalidTypeError, user_location
from stagec.graph.core.conversion import MASK_PORT
from stagec.graph.core.store import NodeRecord, Store, ValueRecord
from stagec.graph.edits.replacing import record_function
from stagec.graph.errors import InvalidArgumentError, as_refusal
from stagec.graph.opcodes import OpCode
from stagec.graph.settings import read_settings
from stagec.ir import dims, ops
from stagec.ir.dims import Shape
from stagec.ir.op import Op

_SLIDING = {"stride": (1, 1), "dilation": (1, 1), "before": (0, 0), "after": (0, 0)}

#: Each op that a function of `F` makes, with the defaults that hold whatever its operands.
_DEFAULTS: dict[type[Op], dict[str, Any]] = {
    ops.ArgExtremum: {},
    ops.ArgSort: {"descending": False},
    ops.Attention: {"scale": None, "causal": False},
    ops.Broadcast: {},
    ops.Cast: {},
    ops.Concat: {"axis": 0},
    ops.Conv2d: {**_SLIDING, "groups": 1},
    ops.DimValue: {},
    ops.DynamicSlice: {},
    ops.Extension: {"using": ()},
    ops.Extremum: {},
    ops.Gather: {"axis": 0},
    ops.Gelu: {"approximate": "none"},
    ops.Iota: {},
    ops.LayerNorm: {"eps": 1e-5, "axis_count": 1},
    ops.LogSoftmax: {"axis": -1},
    ops.MatMul: {},
    ops.MayRound: {},
    ops.Mean: {},
    ops.Pad: {},
    ops.Permute: {},
    ops.Pool2d: _SLIDING,
    ops.Reduce: {"reducer": "sum"},
    ops.Relu: {},
    ops.Reshape: {},
    ops.RmsNorm: {"eps": 1e-6, "axis_count": 1},
    ops.Scan: {"reducer": "sum"},
    ops.Scatter: {"axis": 0, "combiner": "replace"},
    ops.Sigmoid: {},
    ops.Silu: {},
    ops.Slice: {},
    ops.Softmax: {"axis": -1},
    ops.Windows: {},
}
_CLASSES = {cls.mnemonic: cls for cls in _DEFAULTS} | dict.fromkeys(ops.FUNCTIONS, ops.Elementwise)
_WITHOUT_INPUTS = (ops.Iota, ops.DimValue, ops.Extension)

#: The ops whose function in `F` has their name and settings, and promotes their operands.
_PROMOTING = (ops.Elementwise, ops.MatMul, ops.Gelu, ops.Sigmoid, ops.Silu, ops.Softmax)


def add_operator(
    store: Store, code: OpCode, inputs: Sequence[ValueRecord | None], given: Mapping[str, object]
) -> NodeRecord:
    """Adds the operator, after any cast that its function in `F` would put before it."""
    cls = _CLASSES.get(code.value)
    if cls is None:
        hint = "add_input()" if code is OpCode.Input else "insert(), from the functions of F"
        raise InvalidArgumentError(f"add_node() cannot build {code.name}; use {hint}")
    settings = read_settings(cls, code, given, store.program.sizes)
    ports = _ports(store, cls, code, inputs)
    op = _build(cls, code, ports, settings)
    with as_refusal(f"{code.name} refuses its arguments"):
        try:
            return store.add_operator(op, ports, user_location())
        except InvalidTypeError:
            if promoted := _promoted(store, code, op, list(filter(None, ports))):
                return promoted
            raise


def _ports(
    store: Store, cls: type[Op], code: OpCode, inputs: Sequence[ValueRecord | None]
) -> list[ValueRecord | None]:
    """`inputs` without omitted ones at the end, and with the constants that the op implies."""
    ports = list(inputs)
    while ports and ports[-1] is None:
        ports.pop()
    first = ports[0] if ports else None
    if first is not None and cls is ops.Pad and len(ports) == 1:
        ports.append(store.add_constant(ops.Constant.scalar(0, first.type.dtype)))
    if first is not None and cls is ops.LayerNorm and len(ports) == 3 and ports[1] is None:
        ports[1] = store.add_constant(ops.Constant.scalar(1, first.type.dtype))
    if cls is ops.RmsNorm and len(ports) > 2:
        raise InvalidArgumentError(f"RmsNorm takes at most 2 inputs, not {len(ports)}")
    for port, value in enumerate(ports or [None] * (cls not in _WITHOUT_INPUTS)):
        if value is None and (cls, port) != (ops.Attention, MASK_PORT):
            raise InvalidArgumentError(f"{code.name} needs a value on input port {port}")
    return ports


def _build(
    cls: type[Op], code: OpCode, ports: Sequence[ValueRecord | None], settings: dict[str, Any]
) -> Op:
    if cls is ops.Elementwise:
        return ops.Elementwise(code.value)
    shape = ports[0].type.shape if ports and ports[0] is not None else ()
    fields = _DEFAULTS[cls] | _dependent_defaults(cls, shape, settings) | settings
    if cls is ops.Attention:
        fields["has_mask"] = len(ports) > MASK_PORT and ports[MASK_PORT] is not None
        fields["has_length"] = len(ports) > MASK_PORT + 1
    for name in getattr(cls, "__match_args__", ()):
        if name not in fields:
            raise InvalidArgumentError(f"{code.name} needs the setting {name!r}")
    if cls is ops.Extremum and fields["reducer"] not in ("max", "min"):
        raise InvalidArgumentError("the reducer of Extremum is 'max' or 'min'")
    if "axis" in fields:
        fields["axis"] = _from_start(fields["axis"], shape)
    if "axes" in fields:
        fields["axes"] = tuple(_from_start(axis, shape) for axis in fields["axes"])
    if issubclass(cls, ops.Reduce | ops.Mean):
        fields["axes"] = tuple(sorted(fields["axes"]))
    if cls is ops.Reshape:
        fields["shape"] = _completed(fields["shape"], shape)
    return cls(**fields)


def _dependent_defaults(cls: type[Op], shape: Shape, settings: Mapping[str, Any]) -> dict[str, Any]:
    rank = len(shape)
    if issubclass(cls, ops.Reduce | ops.Mean):
        return {"axes": tuple(range(rank))}
    if cls is ops.Slice:
        return {"starts": (0,) * rank, "steps": (1,) * rank}
    if cls is ops.Pad:
        return dict.fromkeys(("before", "after"), (0,) * rank)
    if cls is ops.ArgSort:
        return {"count": shape[-1] if shape else 0}
    if cls is ops.Pool2d:
        return {"stride": settings.get("window", ())}
    if cls is ops.Windows:
        return dict.fromkeys(("strides", "dilations"), (1,) * len(settings.get("axes", ())))
    return {}


def _from_start(axis: int, shape: Shape) -> int:
    return axis + len(shape) if -len(shape) <= axis < 0 else axis


def _completed(wanted: Shape, shape: Shape) -> Shape:
    """`wanted`, with one -1 replaced by the size that keeps the number of elements."""
    others = [size for size in wanted if size != -1]
    if len(others) != len(wanted) - 1 or 0 in others:
        return wanted
    missing = dims.floor_divide(dims.product(shape), dims.product(others))
    return tuple(missing if size == -1 else size for size in wanted)


def _promoted(
    store: Store, code: OpCode, op: Op, values: Sequence[ValueRecord]
) -> NodeRecord | None:
    """The op as `F` builds it for operands whose dtypes it does not take as they are."""
    arity = op.facts.arity if isinstance(op, ops.Elementwise) else 1 + isinstance(op, ops.MatMul)
    if not isinstance(op, _PROMOTING) or len(values) != arity or not hasattr(functional, op.name):
        return None
    settings = {} if isinstance(op, ops.Elementwise) else op.attributes
    function = partial(getattr(functional, op.name), **settings)
    (result,) = record_function(store, function, values, literals=False)
    is_new = result not in values and result.node is not None and result.node.code is code
    return result.node if is_new else None
