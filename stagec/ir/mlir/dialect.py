"""The `stage` dialect: its definition in IRDL, and MLIR contexts that have it loaded.

Each process generates the definition from the classes of the ops, so MLIR knows a new op as soon as
its class exists. `make dialect` writes a copy for stock MLIR tools to dialects/stage.irdl.mlir.
"""

from __future__ import annotations

import inspect
import textwrap
import threading
from functools import cache
from typing import Any, Literal, get_args, get_origin

import numpy as np
from mlir import ir

# `mlir.dialects.irdl` has the same function, but importing it defines every IRDL op's class.
from mlir._mlir_libs._mlirDialectsIRDL import load_dialects

from stagec.ir import ops
from stagec.ir.dtypes import DType
from stagec.ir.op import Op
from stagec.ir.types import TensorType

FORMAT_VERSION = 1

# The glue ops. They compute nothing, and only fit values to what `func`, `scf` and IRDL demand.
CAPTURE = "stage.capture"
RETYPE = "stage.retype"
PREDICATE = "stage.predicate"
BUNDLE = "builtin.unrealized_conversion_cast"

_PREAMBLE = """\
// The `stage` dialect: the tensor programs that stagec captures and optimizes.
// `make dialect` generates this file from the classes in stagec/ir/ops. Do not edit it.
//
//   mlir-opt --irdl-file=dialects/stage.irdl.mlir program.mlir
//
// Calls, branches and loops are func.call, scf.if and scf.while. docs/dialect.md has the format.
//
// Each use of one constraint must match the same type, so operands that may differ have one each.
// For the same reason a variadic has one type: operands of several travel in a bundle, a tuple
// made by builtin.unrealized_conversion_cast. A size is an integer, or a string such as "2*n + 1".
//
// `irdl.any` stands where there are two possible kinds, because MLIR 22 cannot load an
// `irdl.any_of` of `irdl.base`. IRDL cannot declare an optional attribute either. stagec checks
// both when it imports a module, along with element types and shapes.
"""

_GLUE = """\
// At the start of a region of scf.if or scf.while: the next parameter of the region's graph.
irdl.operation @capture {
  %outer = irdl.any  // A tensor or a memref.
  %parameter = irdl.any  // A tensor or a memref.
  irdl.operands(outer: %outer)
  irdl.results(parameter: %parameter)
}

// The same value, with the sizes that a call or a yield states. They are compared at run time.
irdl.operation @retype {
  %x = irdl.any  // A tensor or a memref.
  %result = irdl.any  // A tensor or a memref.
  irdl.operands(x: %x)
  irdl.results(result: %result)
}

// A bool scalar as the condition of scf.if or scf.condition.
irdl.operation @predicate {
  %x = irdl.is tensor<i1>
  %result = irdl.is i1
  irdl.operands(x: %x)
  irdl.results(result: %result)
}"""

_TENSOR = 'irdl.base "!builtin.tensor"'
_BUFFER = 'irdl.base "!builtin.memref"'
_VARIADIC = "irdl.any  // Tensors of one type, or a bundle."

#: The builtin attribute that stands for a field of each type.
_BUILTIN_ATTRIBUTES: dict[Any, str] = {
    int: "integer",
    float: "float",
    str: "string",
    np.ndarray: "dense_int_or_fp_elements",
    tuple: "array",
    DType: "type",
}
#: The names of the operands of an elementwise function, by their number.
_ELEMENTWISE_OPERANDS = {1: ("x",), 2: ("x", "y"), 3: ("condition", "x", "y")}

#: The class of each op that the dialect defines. Those that run graphs are ops of `func` and `scf`.
OP_CLASSES = {name: cls for name, cls in ops.CLASSES.items() if not issubclass(cls, ops.Nested)}
#: The class behind each role of a `func.call`.
CALL_CLASSES = {name: cls for name, cls in ops.CLASSES.items() if issubclass(cls, ops.Call)}
#: The kind of each attribute that stagec adds to a `func.call`.
CALL_ATTRIBUTES = {"stage.prefix": str, "stage.ties": tuple[ops.Tie, ...], "stage.role": str}


def attribute_kinds(cls: type[Op]) -> dict[str, Any]:
    """The annotation of each field that is an attribute in the dialect.

    An elementwise op's function is the op's name instead, and a `TensorType` its result's type.
    """
    if cls is ops.Elementwise:
        return {}
    if cls is ops.Constant:
        return {"data": np.ndarray}
    return {name: kind for name, kind in cls.field_kinds().items() if kind is not TensorType}


def fixed_operands(name: str, cls: type[Op]) -> tuple[str, ...]:
    """The names of the operands that an op always has. Any others form one variadic."""
    if cls is ops.Elementwise:
        return _ELEMENTWISE_OPERANDS[ops.FUNCTIONS[name].arity]
    return cls.operand_names()[0]


@cache
def dialect_source() -> str:
    """The text that MLIR loads the dialect from."""
    operations = [_operation(name, cls) for name, cls in OP_CLASSES.items()]
    return "\n".join(["irdl.dialect @stage {", *operations, _GLUE, "}"])


def dialect_file() -> str:
    """The contents of dialects/stage.irdl.mlir: the same definitions, each with its docstring."""
    operations = [_comment(cls) + _operation(name, cls) for name, cls in OP_CLASSES.items()]
    body = textwrap.indent("\n\n".join([*operations, _GLUE]), "  ")
    return f"{_PREAMBLE}\nirdl.dialect @stage {{\n{body}\n}}\n"


def _comment(cls: type[Op]) -> str:
    if cls is ops.Elementwise:
        return "// The elementwise function of this name.\n"
    return "".join(f"// {line}".rstrip() + "\n" for line in (inspect.getdoc(cls) or "").split("\n"))


def _operation(name: str, cls: type[Op]) -> str:
    lines = [*_operands(name, cls), *_attributes(cls), *_results(name, cls)]
    return "\n  ".join([f"irdl.operation @{name} {{", *lines]) + "\n}"


def _operands(name: str, cls: type[Op]) -> list[str]:
    lines, declared = [], []
    for position, operand in enumerate(fixed_operands(name, cls)):
        lines.append(f"%{operand} = {_BUFFER if cls.accepts_buffer(position) else _TENSOR}")
        declared.append(f"{operand}: %{operand}")
    if cls is not ops.Elementwise and (others := cls.operand_names()[1]):
        group = "_and_".join(others)
        lines.append(f"%{group} = {_VARIADIC}")
        declared.append(f"{group}: variadic %{group}")
    return [*lines, f"irdl.operands({', '.join(declared)})"] if declared else []


def _attributes(cls: type[Op]) -> list[str]:
    lines, declared = [], []
    for name, kind in attribute_kinds(cls).items():
        if name in cls.optional_attributes:
            lines.append(f'// The attribute "{name}" is optional.')
        else:
            variable = f"%attr.{name}"  # An operand may have the same name.
            lines += _constraint(variable, kind)
            declared.append(f'"{name}" = {variable}')
    return [*lines, f"irdl.attributes {{{', '.join(declared)}}}"] if declared else lines


def _constraint(variable: str, kind: Any) -> list[str]:
    """The lines that define `variable` as the constraint on an attribute of this kind."""
    if kind is bool:
        choices = ["true", "false"]
    elif get_origin(kind) is Literal:
        choices = [f'"{choice}"' for choice in get_args(kind)]
    elif builtin := _BUILTIN_ATTRIBUTES.get(get_origin(kind) or kind):
        return [f'{variable} = irdl.base "#builtin.{builtin}"']
    else:
        return [f"{variable} = irdl.any"]
    cases = {f"{variable}.{number}": choice for number, choice in enumerate(choices)}
    lines = [f"{case} = irdl.is {choice}" for case, choice in cases.items()]
    return [*lines, f"{variable} = irdl.any_of({', '.join(cases)})"]


def _results(name: str, cls: type[Op]) -> list[str]:
    if _keeps_type(name, cls):
        return [f"irdl.results(result: %{fixed_operands(name, cls)[0]})"]
    returned = str(cls.infer.__annotations__.get("return"))
    if returned == "tuple[()]":
        return []
    if "Sequence[" in returned:
        return [f"%outputs = {_VARIADIC}", "irdl.results(outputs: variadic %outputs)"]
    constraint = "irdl.is tensor<i64>" if cls is ops.DimValue else _TENSOR
    return [f"%result = {constraint}", "irdl.results(result: %result)"]


def _keeps_type(name: str, cls: type[Op]) -> bool:
    if cls is not ops.Elementwise:
        return cls.keeps_type
    function = ops.FUNCTIONS[name]
    return function.arity == 1 and not function.is_predicate


def new_context() -> Any:
    """A context with the dialects that a `stage` module uses."""
    context = ir.Context(load_on_create_dialects=[])
    context.enable_multithreading(False)  # MLIR's threads would not survive a fork.
    for name in ("func", "scf"):
        context.get_dialect_descriptor(name)  # Loads it without its Python module.
    load_dialects(ir.Module.parse(dialect_source(), context))
    return context


#: A context keeps every attribute that was ever made in it, so it is replaced after this many
#: modules, or sooner if they hold this many bytes of data.
_MODULES_OF_A_CONTEXT = 64
_BYTES_OF_A_CONTEXT = 4 << 20


class _Contexts(threading.local):
    """Gives each thread a context to itself, because a context here takes no locks."""

    context: Any = None

    def take(self, data_bytes: int) -> Any:
        """A context for one more module, which holds `data_bytes` of constants."""
        if self.context is None:
            self.context, self.modules, self.data_bytes = new_context(), 0, 0
        context = self.context
        self.modules += 1
        self.data_bytes += data_bytes
        if self.modules >= _MODULES_OF_A_CONTEXT or self.data_bytes >= _BYTES_OF_A_CONTEXT:
            self.context = None
        return context


contexts = _Contexts()
