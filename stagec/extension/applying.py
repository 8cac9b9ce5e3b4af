"""Applies extension ops to tensors, inside a capture or outside."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, overload

from stagec.errors import InvalidTypeError, InvalidValueError, StagecError, UnsupportedError
from stagec.extension.definition import OpDefinition
from stagec.extension.inference import as_declared, output_types
from stagec.extension.op import ExtensionOp, OutputMeta
from stagec.frontend.lazy.operations import realize
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.capture import current_scope
from stagec.frontend.tracing.emit import as_tensor, emit, emit_all
from stagec.ir import dims, ops
from stagec.ir.families import WAYS, Way, blaming
from stagec.ir.rules import Rules


@dims.by_form
def apply(
    op: ExtensionOp, inputs: Sequence[object], *, using: Way | Sequence[Way] = ()
) -> list[Tensor]:
    """Applies `op` to a list of tensors, in a capture or outside one, and returns its outputs.

    The op stays one node until it is compiled for a target. Its fields are copied now.

    `using` names the way in which it runs, or several in order of preference. By default those are
    "elemental", "cpu_kernel" or "gpu_kernel", "expand", and except on a GPU, "host_reference". On a
    GPU, a host reference waits for the device, and copies the operands to the host and back.
    """
    definition = define(op)
    ways = tuple(using) if isinstance(using, list | tuple) else (using,)
    for way in ways:
        if not isinstance(way, str) or way not in WAYS:
            raise InvalidValueError(f"using names some of {', '.join(WAYS)}, not {way!r}")
        _require(definition, way)
    outputs = list(emit_all(ops.Extension.of(definition, using=ways), *_tensors(inputs)))
    if current_scope() is None and definition.reads_containers:
        realize(outputs)  # Otherwise a later change to those containers would reach them.
    return outputs


@overload
def apply_expanded(op: ExtensionOp, inputs: Sequence[object], /) -> list[Tensor]: ...


@overload
def apply_expanded(
    inputs: Sequence[object],
    output_metas: Sequence[OutputMeta],
    build: Callable[..., Sequence[Tensor]],
) -> list[Tensor]: ...


@dims.by_form
def apply_expanded(inputs: Any, output_metas: Any, build: Any = None) -> list[Tensor]:
    """Adds the ordinary ops of `build(*inputs)`, whose outputs must match `output_metas`.

    `apply_expanded(op, inputs)` does so with the op's `expand` and `infer_output_meta`. Either way,
    the graph holds no extension op, and so needs no family later.
    """
    if isinstance(inputs, ExtensionOp) and build is None:
        return _expand(define(inputs), _tensors(output_metas))
    if not callable(build):
        raise InvalidTypeError(
            "apply_expanded takes an op and its inputs, or inputs, output_metas and a function"
        )
    tensors = _tensors(inputs)
    types = output_types(output_metas, [tensor.type for tensor in tensors])
    returned = dims.by_value(build)(*tensors)
    try:
        return as_declared(returned, types)
    except StagecError as error:
        raise type(error)(f"the function of apply_expanded: {error.message}") from None


def _expand(definition: OpDefinition, tensors: Sequence[Tensor]) -> list[Tensor]:
    _require(definition, "expand")
    rules = Rules()
    types = definition.infer(rules, [tensor.type for tensor in tensors])
    for check in rules.checks:
        emit_all(ops.CheckSizes.of(check))
    with blaming(definition.family, "expand"):
        return as_declared(dims.by_value(definition.op.expand)(*tensors), types)


def define(op: object) -> OpDefinition:
    """The definition of `op`, after a check that it is one."""
    if not isinstance(op, ExtensionOp):
        raise InvalidTypeError(f"an instance of an ExtensionOp is needed, not {op!r:.80}")
    return OpDefinition(op)


def _require(definition: OpDefinition, method: str) -> None:
    if not definition.gives(method):
        raise UnsupportedError(f"{definition.family!r} has no method {method}")


def _tensors(inputs: object) -> list[Tensor]:
    if not isinstance(inputs, list | tuple):
        raise InvalidTypeError(f"the inputs are a list of tensors, not a {type(inputs).__name__}")
    tensors = map(as_tensor, inputs)
    return [emit(ops.BufferLoad(), x) if x.is_buffer else x for x in tensors]
