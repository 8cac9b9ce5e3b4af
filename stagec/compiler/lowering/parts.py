"""Cuts finished functions off a module, so that LLVM can compile them while others are built."""

from __future__ import annotations

from typing import Any

from mlir import ir
from mlir.passmanager import PassManager

#: Other parts may call a function with these attributes, but the process does not see it.
_SHARED = {"linkage": "#llvm.linkage<external>", "visibility_": "1 : i64"}
_PRIVATE = "#llvm.linkage<internal>"


def split_off(module: Any, declared: int) -> Any:
    """A copy of an `mlir.ir.Module` of `llvm.func`s, which keeps only their declarations itself.

    The first `declared` are declarations already. The copy has only those that it uses, since the
    work for all the parts would otherwise grow with the square of their number.
    """
    shared = {name: ir.Attribute.parse(text) for name, text in _SHARED.items()}
    private = ir.Attribute.parse(_PRIVATE)
    functions = module.body.operations
    latest = (functions[position] for position in range(declared, len(functions)))
    definitions = [function for function in latest if len(function.regions[0].blocks)]
    for function in definitions:
        if function.attributes["linkage"] == private:
            for name, attribute in shared.items():
                function.attributes[name] = attribute
    part = module.operation.clone(ip=False)
    PassManager.parse("builtin.module(symbol-dce)", module.context).run(part)
    for function in definitions:
        attributes = {name: function.attributes[name] for name in function.attributes}
        attributes["sym_visibility"] = ir.StringAttr.get("private")
        function.erase()
        module.body.append(
            ir.Operation.create("llvm.func", attributes=attributes, regions=1, ip=False)
        )
    return part
