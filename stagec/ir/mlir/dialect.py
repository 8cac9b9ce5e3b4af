"""The names that a `stage` module uses, and MLIR contexts that have the dialect loaded."""

from __future__ import annotations

import threading
from typing import Any

from mlir import ir

# `mlir.dialects.irdl` has the same function, but importing it defines every IRDL op's class.
from mlir._mlir_libs._mlirDialectsIRDL import load_dialects

from stagec.ir import ops
from stagec.ir.mlir.irdl import DIALECT_OPS, dialect_source

FORMAT_VERSION = 1

# The attributes of a module.
VERSION = "stage.version"
DEVICE = "stage.device"
SIGNATURE = "stage.signature"
DIMS = "stage.dims"
SNAPSHOTS = "stage.snapshots"
OMITTED_WEIGHTS = "stage.omitted_weights"

# The attributes of a `func.call`.
PREFIX = "stage.prefix"
TIES = "stage.ties"
ROLE = "stage.role"

# Ops that make no node: they fit values to what the other ops demand.
CAPTURE = "stage.capture"
RETYPE = "stage.retype"
PREDICATE = "stage.predicate"
BUNDLE = "builtin.unrealized_conversion_cast"

#: A context keeps every attribute that was ever made in it, so it is replaced after this many
#: modules, or sooner if they hold this many bytes of data.
_MODULES_OF_A_CONTEXT = 64
_BYTES_OF_A_CONTEXT = 4 << 20


#: The class behind each op of the dialect.
OP_CLASSES = {f"stage.{name}": cls for name, cls in DIALECT_OPS.items()}

#: The class behind each role of a `func.call`.
CALL_CLASSES = {name: cls for name, cls in ops.CLASSES.items() if issubclass(cls, ops.Call)}


def new_context() -> Any:
    """A context with the dialects that a `stage` module uses."""
    context = ir.Context(load_on_create_dialects=[])
    context.enable_multithreading(False)  # MLIR's threads would not survive a fork.
    for name in ("func", "scf"):
        context.get_dialect_descriptor(name)  # Loads it without its Python module.
    load_dialects(ir.Module.parse(dialect_source(), context))
    return context


class _Contexts(threading.local):
    """Gives each thread a context to itself, because a context here takes no locks."""

    context: Any = None
    modules = 0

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
