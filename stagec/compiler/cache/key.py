"""The key of a program: a digest of all that its machine code depends on."""

from __future__ import annotations

import hashlib
from dataclasses import fields

from stagec.compiler.cache import compiler
from stagec.ir.graph import Module
from stagec.ir.ops import Foreign
from stagec.runtime.target import Target

#: Every other field of a module is an option of the compiler, and enters the key by its `repr`.
#: The target stands for the device, so GPUs of one arch share their code.
_NO_OPTIONS = ("entry", "signature", "snapshots", "omitted_weights", "allow_subgraphs", "device")


def key_of(module: Module, target: Target) -> str:
    """Modules with one key have the same graphs and nodes, in the same order."""
    numbers = {graph: number for number, graph in enumerate(module.entry.reachable())}
    # A graph's digest does not tell whether two equal callees are one body or two.
    callees = [
        [numbers[callee] for node in graph.nodes for callee in node.op.graphs] for graph in numbers
    ]
    options = {f.name: getattr(module, f.name) for f in fields(module) if f.name not in _NO_OPTIONS}
    # An extension op's code runs at compile time, and may have changed since it was applied.
    used = (node.op for graph in numbers for node in graph.nodes)
    foreign = {op.identity: op.definition for op in used if isinstance(op, Foreign)}
    code = [definition.present_digest() for definition in foreign.values()]
    parts = module.entry.digest, callees, code, options, target, compiler.digest()
    return hashlib.sha256(ascii(parts).encode()).hexdigest()
