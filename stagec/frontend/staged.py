"""`StagedGraph`: a program that has been traced or parsed, and can be inspected and compiled."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stagec import frontend
from stagec.errors import InvalidTypeError, ShapeError
from stagec.frontend.compiled import CompiledFunction
from stagec.frontend.tracing.capture import unknown_dim
from stagec.ir.caching import computed_once
from stagec.ir.dims import by_form
from stagec.ir.dtypes import Array
from stagec.ir.graph import Module
from stagec.ir.quantization import Quantization, as_quantization, check_patterns
from stagec.ir.types import DeviceRef, TensorType, as_device
from stagec.ir.weights import declared_weights
from stagec.runtime.calling.parameters import Parameters
from stagec.runtime.calling.signature import Signature
from stagec.runtime.function import ArrayFunction
from stagec.runtime.weights.checks import block_formats, check_weights
from stagec.runtime.weights.pages import expecting_weights
from stagec.support.files import as_path, write_atomically
from stagec.support.formats import Format, check_output, format_by_name
from stagec.support.process import importing

#: A module holds the data of its unnamed weights if together they take no more bytes than this.
_EMBEDDED_BYTES = 64 * 1024


class _TextWithSnapshots(str):
    """A module names large unnamed weights by digest. This keeps them for `parse` to find."""

    snapshots: Mapping[str, Array]


class StagedGraph:
    """What `stage` and `parse` return. `str()` of it is the text of its MLIR module."""

    @by_form
    def __init__(self, program: Module, signature: Signature) -> None:
        #: The program in stagec's own graph IR.
        self._program = program
        self._signature = signature
        self._parameters = Parameters([p.type for p in program.entry.parameters], signature.paths)
        self._check_dims()
        self._weights = {
            name: type
            for name, type in declared_weights(program.entry).items()
            if name not in program.snapshots
        }

    @computed_once
    def module(self) -> Any:
        """The program as a verified `mlir.ir.Module` of the `stage` dialect.

        It is a copy: to compile an edit of it, give it to `parse`. It holds the data of the
        captured arrays if that is at most 64 KiB in all.
        """
        with importing:
            from stagec.ir.mlir import to_mlir

        data_bytes = sum(array.nbytes for array in self._program.snapshots.values())
        return to_mlir(self._program, embed_snapshots=data_bytes <= _EMBEDDED_BYTES)

    @computed_once
    def graph(self) -> Any:
        """The program as a `ModelGraph`. Its edits leave this object as it is."""
        return frontend.make_model_graph(self)

    @property
    def weights(self) -> dict[str, TensorType]:
        """The type of each weight that must be bound, by its full name."""
        device = self._program.device
        return {name: TensorType(t.dtype, t.shape, device) for name, t in self._weights.items()}

    def to(self, device: DeviceRef) -> StagedGraph:
        """The same program, as if its specs had been on `device`."""
        return StagedGraph(replace(self._program, device=as_device(device)), self._signature)

    @by_form
    def compile(
        self,
        weights: Mapping[str, object] | None = None,
        *,
        quantize: str | Quantization | None = None,
        tf32: bool = False,
    ) -> CompiledFunction:
        """Checks `weights`, compiles the program, and binds a copy of them.

        The arguments are those of `compilation.compile`.
        """
        if not isinstance(tf32, bool):
            raise InvalidTypeError(f"tf32 is True or False, not {tf32!r}")
        quantization = as_quantization(quantize)
        if quantization is not None:
            check_patterns(quantization, self._weights)
        checked: Mapping[str, Array] | None = None if self._weights else {}
        if weights is not None:
            checked = check_weights(self._weights, weights, self._program.omitted_weights)
        formats = block_formats(checked)
        module = replace(self._program, quantization=quantization, tf32=tf32, block_weights=formats)
        # Unless they are quantized, the weights' memory can be prepared while the compiler runs.
        keeps_sizes = checked is not None and quantization is None and not formats
        sizes = [int(type.nbytes) for type in self._weights.values()] if keeps_sizes else []
        with expecting_weights(sizes):
            with importing:
                from stagec.compiler.cache.lookup import compile_function

            program = compile_function(module, self._signature, self._parameters, self._weights)
            return CompiledFunction(ArrayFunction(program, checked))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the module with the data of every captured array, for `parse` in any process.

        A name that ends in `.mlirbc` gets bytecode, and one that names no other format gets text.
        The file holds no named weight.
        """
        with importing:
            from stagec.ir.mlir import to_bytecode, to_mlir, to_text

        file = as_path(path)
        check_output(file, Format.MLIR_TEXT, Format.MLIR_BYTECODE)
        module = to_mlir(self._program, embed_snapshots=True, for_sharing=True)
        is_bytecode = format_by_name(file) is Format.MLIR_BYTECODE
        write_atomically(file, to_bytecode(module) if is_bytecode else to_text(module).encode())

    def __str__(self) -> str:
        with importing:
            from stagec.ir.mlir import to_text

        if not self._program.snapshots:
            return to_text(self.module)
        text = _TextWithSnapshots(to_text(self.module))
        text.snapshots = self._program.snapshots
        return text

    def __repr__(self) -> str:
        types = ", ".join(map(str, self._parameters.types))
        return f"<StagedGraph {self._program.entry.name}({types})>"

    def _check_dims(self) -> None:
        """Refuses a dim that no call could give a value to."""
        for graph in self._program.entry.reachable():
            for node in graph.nodes:
                sizes = node.op.symbolic_sizes
                for name in self._parameters.unknown_dims(*sizes) if sizes else ():
                    raise ShapeError(unknown_dim(name).message, node.location)
