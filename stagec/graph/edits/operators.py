"""Builds the operator that `add_node` asks for, from an op code, values and settings.

All that is particular to an op, such as its defaults, comes from its class.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from stagec import functional
from stagec.errors import InvalidTypeError, user_location
from stagec.graph.core.store import NodeRecord, Store, ValueRecord
from stagec.graph.edits.replacing import record_function
from stagec.graph.errors import InvalidArgumentError, as_refusal
from stagec.graph.opcodes import OpCode
from stagec.graph.settings import read_settings
from stagec.ir import ops
from stagec.ir.op import Category, Op


def add_operator(
    store: Store, code: OpCode, inputs: Sequence[ValueRecord | None], given: Mapping[str, object]
) -> NodeRecord:
    """Adds the operator, after any cast that its function in `F` would put before it."""
    cls = ops.CLASSES.get(code.value)
    if cls is None or cls.is_internal or cls.category in (Category.BUFFER, Category.CONTROL):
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
    """`inputs` without omitted ones at the end, and with the constants that stand in for others."""
    ports = list(inputs)
    while ports and ports[-1] is None:
        ports.pop()
    if cls.max_operands is not None and len(ports) > cls.max_operands:
        raise InvalidArgumentError(
            f"{code.name} takes at most {cls.max_operands} inputs, not {len(ports)}"
        )
    required, _ = cls.operand_names()
    ports += [None] * (len(required) - len(ports))
    for port, value in enumerate(ports):
        if value is not None or port in cls.operand_flags.values():
            continue
        if port not in cls.operand_defaults or ports[0] is None:
            raise InvalidArgumentError(f"{code.name} needs a value on input port {port}")
        default = ops.Constant.scalar(cls.operand_defaults[port], ports[0].type.dtype)
        ports[port] = store.add_constant(default)
    return ports


def _build(
    cls: type[Op], code: OpCode, ports: Sequence[ValueRecord | None], settings: dict[str, Any]
) -> Op:
    if cls is ops.Elementwise:
        return ops.Elementwise(code.value)
    shape = ports[0].type.shape if ports and ports[0] is not None else ()
    fields = cls.defaults(shape, settings) | settings
    for flag, port in cls.operand_flags.items():
        fields[flag] = port < len(ports) and ports[port] is not None
    for name in cls.field_kinds():
        has_default = hasattr(cls, name)
        if name not in fields and not has_default:
            raise InvalidArgumentError(f"{code.name} needs the setting {name!r}")
    return cls(**fields).normalized(shape)


def _promoted(
    store: Store, code: OpCode, op: Op, values: Sequence[ValueRecord]
) -> NodeRecord | None:
    """The op as `F` builds it for operands whose dtypes it does not take as they are."""
    if isinstance(op, ops.Elementwise):
        arity, settings = op.facts.arity, {}
    else:
        arity, settings = len(op.operand_names()[0]), op.stated_attributes
    takes_settings = settings.keys().isdisjoint(op.optional_attributes)
    function = getattr(functional, op.name, None)
    if not (op.promotes and function and takes_settings and len(values) == arity):
        return None
    (result,) = record_function(store, partial(function, **settings), values, literals=False)
    is_new = result not in values and result.node is not None and result.node.code is code
    return result.node if is_new else None
