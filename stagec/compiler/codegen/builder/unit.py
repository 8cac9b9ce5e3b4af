"""An MLIR module, whose functions are each built once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mlir import ir

from stagec.compiler.codegen.builder.core import Builder, Parameters, Routine
from stagec.compiler.codegen.builder.values import Val
from stagec.runtime.target import Target


class Unit:
    """An MLIR module in the making. Its context and a location must be active."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.module = ir.Module.create()
        #: The block that holds the functions.
        self.body = self.module.body
        self._types: dict[str, Any] = {}
        self._attributes: dict[str, Any] = {}
        self._routines: dict[str, Routine] = {}

    def type(self, text: str) -> Any:
        if text not in self._types:
            self._types[text] = ir.Type.parse(text)
        return self._types[text]

    def attribute(self, text: str) -> Any:
        if text not in self._attributes:
            self._attributes[text] = ir.Attribute.parse(text)
        return self._attributes[text]

    def new_builder(self) -> Builder:
        return Builder(self)

    def routine(
        self,
        name: str,
        parameters: Parameters,
        body: Callable[..., Val | None],
        exported: bool = False,
    ) -> Routine:
        """The function `name`, defined on first request by `body(builder, *parameters)`."""
        if name not in self._routines:
            self._routines[name] = self.new_builder().define(name, parameters, body, exported)
        return self._routines[name]

    def external(self, name: str, parameters: str) -> Routine:
        """A function of the C library, whose result is not used. The types are in MLIR's syntax."""
        if name not in self._routines:
            self.body.append(ir.Operation.parse(f"llvm.func @{name}({parameters})"))
            self._routines[name] = Routine(name, None)
        return self._routines[name]
