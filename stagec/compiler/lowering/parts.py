"""Cuts finished functions off a module, so that LLVM can compile them while others are built."""

from __future__ import annotations

from typing import Any

from mlir import ir

#: Other parts may call a function with these attributes, but the process does not see it.
_SHARED = {"linkage": "#llvm.linkage<external>", "visibility_": "1 : i64"}
_PRIVATE = "#llvm.linkage<internal>"


def split_off(module: Any) -> Any:
    """A copy of an `mlir.ir.Module` of `llvm.func`s, which keeps only their declarations itself."""
    shared = {name: ir.Attribute.parse(text) for name, text in _SHARED.items()}
    private = ir.Attribute.parse(_PRIVATE)
    definitions = [function for function in module.body if len(function.regions[0].blocks)]
    for function in definitions:
        if function.attributes["linkage"] == private:
            for name, attribute in shared.items():
                function.attributes[name] = attribute
    part = module.operation.clone(ip=False)
    for function in definitions:
        attributes = {name: function.attributes[name] for name in function.attributes}
        function.erase()
        module.body.append(
            ir.Operation.create("llvm.func", attributes=attributes, regions=1, ip=False)
        )
    return part
