"""Graphs as MLIR modules in the `stage` dialect, and back.

`dialect` generates the dialect from the classes of the ops, and loads it. `exporter` writes a
module. `parsing` reads one, by way of `parser_process` and `importer`. Both directions share
`header`, `types`, `attributes` and `sizes`.
"""

from stagec.support.process import delaying_exit, uninterrupted

# An import of `mlir` that was broken off cannot be repeated.
with uninterrupted(), delaying_exit():
    import mlir.dialects.builtin  # noqa: F401  The bindings would import it unseen by a fork.

    from stagec.ir.mlir.exporter import to_bytecode, to_mlir, to_text
    from stagec.ir.mlir.header import declare_snapshot
    from stagec.ir.mlir.parsing import from_mlir

__all__ = ["declare_snapshot", "from_mlir", "to_bytecode", "to_mlir", "to_text"]
